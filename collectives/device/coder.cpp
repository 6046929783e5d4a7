#include "collectives/device/coder.hpp"

#include <deque>

#include "collectives/device/launcher.hpp"
#include "compression/cpu/kernels.hpp"
#include "gradwire/limits.hpp"

namespace gradwire::gpu {
namespace {

static_assert(kMaxTopKElementsOnGpu <= kMaxSelectedFrom);

Gradient run_of(const Encoding& encoding) {
  const Gradient& whole = encoding.source->gradient;
  if (whole.data == nullptr) return {.count = encoding.range.count};
  return part_of(whole, encoding.range.offset, encoding.range.count);
}

Terms terms_of(const Summing& sum, std::uint32_t* corrupt) {
  return {.first = sum.first_frame + kFrameLeadBytes,
          .stride_bytes = sum.stride_bytes,
          .room_bytes = sum.frame_bytes - kFrameLeadBytes,
          .blocks = static_cast<std::uint32_t>(sum.blocks),
          .count = sum.count,
          .corrupt = corrupt};
}

DType half_type_of(const Compression& compression) {
  return compression.kind == CodecKind::kFp16 ? DType::kFloat16 : DType::kBFloat16;
}

}  // namespace

Coder::Coder(Context& context, const Compression& compression)
    : context_(context), compression_(compression) {}

bool Coder::has_fixed_lengths() const {
  return compression_.kind != CodecKind::kThreshold && compression_.kind != CodecKind::kTopK;
}

std::size_t Coder::frame_bytes_for(std::size_t count, int ranks) const {
  if (!has_fixed_lengths()) return frame_bytes(float_block_bytes(count));
  if (const unsigned bits = compression_.integer_bits()) {
    return frame_bytes(IntegersLayout(count, bits).bytes);
  }
  if (compression_.kind != CodecKind::kTwoBit) return frame_bytes(half_block_bytes(count));
  return frame_bytes(two_bit_block_bytes(count, static_cast<std::uint64_t>(ranks)));
}

std::byte* Coder::scratch(std::size_t bytes) {
  return scratch_.emplace_back(context_.take(Space::kDevice, bytes)).get();
}

std::uint32_t* Coder::corrupt_flag() {
  if (!corrupt_) {
    corrupt_ = context_.take(Space::kPinned, sizeof(std::uint32_t));
    store_at<std::uint32_t>(corrupt_.get(), 0, 0);
  }
  return reinterpret_cast<std::uint32_t*>(corrupt_.get());
}

void Coder::check() const {
  require_block(!corrupt_ || load_at<std::uint32_t>(corrupt_.get(), 0) == 0);
}

void Coder::encode(Queue queue, std::span<const Encoding> runs) {
  const auto parameter = static_cast<float>(compression_.parameter);
  if (compression_.kind == CodecKind::kThreshold) {
    return encode_sparse(queue, runs, magnitude_bits(parameter));
  }
  if (compression_.kind == CodecKind::kTopK) {
    select(queue, runs);
    return encode_sparse(queue, runs, kLeastNonzeroMagnitude);
  }
  std::vector<EncodeTwoBit> two_bit;
  std::vector<EncodeHalves> halves;
  std::vector<EncodeIntegers> integers;
  for (const Encoding& run : runs) {
    if (const unsigned bits = compression_.integer_bits()) {
      integers.push_back({run_of(run), bits, run.frame + kFrameLeadBytes});
    } else if (compression_.kind == CodecKind::kTwoBit) {
      two_bit.push_back({run_of(run), parameter, run.frame + kFrameLeadBytes});
    } else {
      halves.push_back({run_of(run), half_type_of(compression_), run.frame + kFrameLeadBytes});
    }
  }
  launch_all(context_, queue, integers);
  launch_all(context_, queue, two_bit);
  launch_all(context_, queue, halves);
}

void Coder::select(Queue queue, std::span<const Encoding> runs) {
  std::vector<StartSelection> starts;
  std::vector<CountFirstDigits> first_counts;
  std::vector<CountDigits> counts;
  std::vector<ChooseDigit> choices;
  for (const Encoding& run : runs) {
    Source& source = *run.source;
    const std::size_t k = top_k_count(compression_.parameter, source.gradient.count);
    if (source.selection || source.gradient.data == nullptr || k >= source.gradient.count) continue;
    source.selection = context_.take(Space::kDevice, sizeof(Selection));
    auto* const selection = reinterpret_cast<Selection*>(source.selection.get());
    starts.push_back({source.gradient, selection, k});
    Pass pass{source.gradient, selection};
    pass.candidates = reinterpret_cast<Candidates*>(scratch(pass.tiles() * sizeof(Candidates)));
    first_counts.push_back({pass});
    counts.push_back({pass});
    choices.push_back({selection});
  }
  launch_all(context_, queue, starts);
  launch_all(context_, queue, first_counts);
  launch_all(context_, queue, choices);
  for (unsigned digit = 1; digit < kDigits; ++digit) {
    for (CountDigits& count : counts) count.digit = digit;
    for (ChooseDigit& choice : choices) choice.digit = digit;
    launch_all(context_, queue, counts);
    launch_all(context_, queue, choices);
  }
}

void Coder::encode_sparse(Queue queue, std::span<const Encoding> runs,
                          std::uint32_t least_magnitude) {
  std::size_t tiles = 0;
  for (const Encoding& run : runs) tiles += divide_up(run.range.count, kTile);
  auto* next_tile = reinterpret_cast<Picked::Tile*>(scratch(tiles * sizeof(Picked::Tile)));
  auto* next_count = reinterpret_cast<std::uint32_t*>(scratch(tiles * sizeof(std::uint32_t)));
  auto* next_end = reinterpret_cast<std::uint64_t*>(scratch(tiles * sizeof(std::uint64_t)));

  std::vector<Pick> picks;
  std::vector<PlaceEntries> placings;
  std::vector<WriteEntries> writes;
  for (const Encoding& run : runs) {
    const Picked picked{run.range.count, next_tile, next_count, next_end};
    next_tile += picked.tile_count();
    next_count += picked.tile_count();
    next_end += picked.segments();
    picks.push_back({run_of(run), run.range.offset, least_magnitude,
                     reinterpret_cast<const Selection*>(run.source->selection.get()), picked});
    placings.push_back({picked, run.frame + kFrameLeadBytes, run.length});
    writes.push_back({picked, run.frame + kFrameLeadBytes});
  }
  launch_all(context_, queue, picks);
  launch_all(context_, queue, placings);
  launch_all(context_, queue, writes);
}

// With no `result_type` the sums become blocks.
void Coder::sum_dense(Queue queue, std::span<const Summing> sums, Finish finish,
                      std::optional<DType> result_type) {
  const DType half_type = half_type_of(compression_);
  std::vector<SumPlanes> planes;
  std::vector<SumHalves> halves;
  std::vector<SumIntegers> integers;
  std::vector<RoundSum> rounded;
  const unsigned bits = compression_.integer_bits();
  for (const Summing& sum : sums) {
    const Terms terms = terms_of(sum, corrupt_flag());
    std::byte* const block = result_type ? nullptr : sum.to + kFrameLeadBytes;
    const Result result{result_type ? sum.to : block + kBlockHeaderBytes,
                        result_type.value_or(half_type), finish};
    if (bits > 0 && result_type) {
      integers.push_back({terms, bits, result});
    } else if (bits > 0) {
      rounded.push_back({terms, bits, block, sum.residual});
    } else if (compression_.kind == CodecKind::kTwoBit) {
      planes.push_back(
          {terms, static_cast<float>(compression_.parameter), result, block, sum.blocks});
    } else {
      halves.push_back({terms, half_type, result, block});
    }
  }
  launch_all(context_, queue, integers);
  launch_all(context_, queue, rounded);
  launch_all(context_, queue, planes);
  launch_all(context_, queue, halves);
}

void Coder::conclude(Queue queue, std::span<const Summing> sums, Finish finish) {
  if (has_fixed_lengths()) return sum_dense(queue, sums, finish, std::nullopt);
  // As on the CPU, sparse sums travel back unfinished.
  std::size_t elements = 0;
  for (const Summing& sum : sums) elements += round_up(sum.count, kQuad);
  std::byte* next = scratch(elements * sizeof(float));
  std::vector<Summing> into_scratch;
  std::deque<Source> sources;
  std::vector<Encoding> runs;
  for (const Summing& sum : sums) {
    into_scratch.emplace_back(sum).to = next;
    sources.push_back({{.data = next, .count = sum.count}});
    runs.push_back({&sources.back(), {0, sum.count}, sum.to, sum.length});
    next += round_up(sum.count, kQuad) * sizeof(float);
  }
  decode(queue, into_scratch, {}, DType::kFloat32);
  encode_sparse(queue, runs, kLeastNonzeroMagnitude);
}

void Coder::decode(Queue queue, std::span<const Summing> sums, Finish finish, DType dtype) {
  if (has_fixed_lengths()) return sum_dense(queue, sums, finish, dtype);
  std::vector<SumSparse> kernels;
  for (const Summing& sum : sums) {
    kernels.push_back({terms_of(sum, corrupt_flag()), {sum.to, dtype, finish}});
  }
  launch_all(context_, queue, kernels);
}

}  // namespace gradwire::gpu
