// The kernels of the 2-bit and half codecs, whose blocks have a fixed length.
#pragma once

#include "compression/cuda/terms.hpp"

namespace gradwire::gpu {

/// Quantizes a run and updates its residual, in one pass.
struct EncodeTwoBit {
  Gradient run;
  float threshold = 0;
  std::byte* block = nullptr;

  [[nodiscard]] std::size_t tiles() const { return divide_up(run.count, kTile); }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t tile, Team& team) const {
    team.each([&](unsigned thread) {
      const Place place(tile, thread, run.count);
      if (place.first == 0) set_header(block, {BlockForm::kPlanes, 1});
      const std::size_t byte = place.first / kOctet;
      if (byte >= plane_bytes(run.count)) return;
      Corrected values(run, place);
      Octet sent{};
      unsigned low = 0;
      unsigned high = 0;
      GRADWIRE_UNROLL for (unsigned i = 0; i < kOctet; ++i) {
        const TwoBits bits = quantize(values.x[i], threshold);
        low |= static_cast<unsigned>(bits.low) << i;
        high |= static_cast<unsigned>(bits.high) << i;
        sent[i] = bits.sent;
      }
      values.keep_unsent(run, place, sent);
      block[kBlockHeaderBytes + byte] = static_cast<std::byte>(low);
      block[kBlockHeaderBytes + plane_bytes(run.count) + byte] = static_cast<std::byte>(high);
    });
  }
};

/// Adds 2-bit blocks, and writes the result or, if `merged` is set, the block of their sum.
struct SumPlanes {
  Terms terms;
  float threshold = 0;
  Result result;
  std::byte* merged = nullptr;
  std::uint64_t merged_ranks = 0;

  struct Levels {
    std::array<std::int32_t, kOctet> of{};
    /// A bit for each element.
    unsigned not_finite = 0;
  };

  [[nodiscard]] std::size_t tiles() const { return divide_up(terms.count, kTile); }

  GRADWIRE_HOST_DEVICE void add(std::uint32_t term, std::size_t byte, Levels& sum) const {
    const BlockHeader header = terms.header(term);
    if (header.form != BlockForm::kPlanes) return terms.refuse();
    const auto planes = static_cast<unsigned>(plane_count(header.number));
    const std::byte* from = terms.block(term) + kBlockHeaderBytes + byte;
    unsigned below_sign = 0;
    for (unsigned plane = 0; plane < planes; ++plane, from += plane_bytes(terms.count)) {
      const auto bits = static_cast<unsigned>(*from);
      const bool is_sign = plane + 1 == planes;
      const std::uint32_t weight = is_sign ? 0U - (1U << plane) : 1U << plane;
      GRADWIRE_UNROLL for (unsigned i = 0; i < kOctet; ++i) {
        sum.of[i] = static_cast<std::int32_t>(sum.of[i] + (bits >> i & 1) * weight);
      }
      if (is_sign) sum.not_finite |= bits & ~below_sign;
      below_sign |= bits;
    }
  }

  GRADWIRE_HOST_DEVICE void write_planes(const Levels& sum, std::size_t byte) const {
    if (byte == 0) set_header(merged, {BlockForm::kPlanes, merged_ranks});
    const auto planes = static_cast<unsigned>(plane_count(merged_ranks));
    for (unsigned plane = 0; plane < planes; ++plane) {
      unsigned bits = 0;
      GRADWIRE_UNROLL for (unsigned i = 0; i < kOctet; ++i) {
        bits |= (static_cast<std::uint32_t>(sum.of[i]) >> plane & 1) << i;
      }
      bits = plane + 1 == planes ? bits | sum.not_finite : bits & ~sum.not_finite;
      merged[kBlockHeaderBytes + plane * plane_bytes(terms.count) + byte] =
          static_cast<std::byte>(bits);
    }
  }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t tile, Team& team) const {
    team.each([&](unsigned thread) {
      const Place place(tile, thread, terms.count);
      const std::size_t byte = place.first / kOctet;
      if (byte >= plane_bytes(terms.count)) return;
      Levels sum;
      for (std::uint32_t term = 0; term < terms.blocks; ++term) add(term, byte, sum);
      if (merged != nullptr) return write_planes(sum, byte);
      Octet values{};
      GRADWIRE_UNROLL for (unsigned i = 0; i < kOctet; ++i) {
        values[i] = (sum.not_finite >> i & 1) != 0
                        ? std::bit_cast<float>(std::uint32_t{kFloatNanBits})
                        : static_cast<float>(sum.of[i]) * threshold;
      }
      finish_octet(values, result.finish);
      store_octet(values, result.data, result.dtype, place);
    });
  }
};

struct EncodeHalves {
  Gradient run;
  DType half_type = DType::kFloat16;
  std::byte* block = nullptr;

  [[nodiscard]] std::size_t tiles() const { return divide_up(run.count, kTile); }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t tile, Team& team) const {
    team.each([&](unsigned thread) {
      const Place place(tile, thread, run.count);
      if (place.first == 0) set_header(block, {BlockForm::kHalves});
      Octet values = load_octet(run.data, run.dtype, place);
      GRADWIRE_UNROLL for (float& value : values) value *= run.prescale;
      store_octet(values, block + kBlockHeaderBytes, half_type, place);
    });
  }
};

/// Adds half blocks in float32, and rounds once. If `concluded` is set, the result lies within that
/// block, and is of the half type.
struct SumHalves {
  Terms terms;
  DType half_type = DType::kFloat16;
  Result result;
  std::byte* concluded = nullptr;

  [[nodiscard]] std::size_t tiles() const { return divide_up(terms.count, kTile); }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t tile, Team& team) const {
    team.each([&](unsigned thread) {
      const Place place(tile, thread, terms.count);
      if (place.first == 0 && concluded != nullptr) {
        set_header(concluded, {BlockForm::kFinishedHalves});
      }
      Octet sums{};
      GRADWIRE_UNROLL for (float& sum : sums) sum = -0.0F;
      bool is_finished = false;
      for (std::uint32_t term = 0; term < terms.blocks; ++term) {
        const BlockForm form = terms.header(term).form;
        is_finished = form == BlockForm::kFinishedHalves && terms.blocks == 1;
        if (!is_finished && form != BlockForm::kHalves && form != BlockForm::kFloats) {
          return terms.refuse();
        }
        const DType dtype = form == BlockForm::kFloats ? DType::kFloat32 : half_type;
        const Octet values = load_octet(terms.block(term) + kBlockHeaderBytes, dtype, place);
        GRADWIRE_UNROLL for (unsigned i = 0; i < kOctet; ++i) sums[i] += values[i];
      }
      if (!is_finished) finish_octet(sums, result.finish);
      if (!is_finished && result.dtype != half_type) {
        GRADWIRE_UNROLL for (float& sum : sums) sum = widen(narrow(sum, half_type), half_type);
      }
      store_octet(sums, result.data, result.dtype, place);
    });
  }
};

}  // namespace gradwire::gpu
