// The fp16 and bf16 codecs. Values travel as halves, partial sums as float32, and the finished sum
// is rounded once for the way back.
#include <vector>

#include "compression/cpu/codecs.hpp"
#include "compression/cpu/kernels.hpp"

namespace gradwire {
namespace {

/// Writes the finished sum of `terms` as a block of `dtype`, and returns its length.
std::size_t write_sum(std::span<const FloatArray> terms, std::size_t count, Finish finish,
                      BlockForm form, DType dtype, Bytes block) {
  const std::size_t bytes = is_half(dtype) ? half_block_bytes(count) : float_block_bytes(count);
  sum_arrays(terms, count, {write_header(block, {form}, bytes), dtype, finish});
  return bytes;
}

class HalfEncoder final : public Encoder {
 public:
  HalfEncoder(const Gradient& gradient, DType half_type)
      : gradient_(gradient), half_type_(half_type) {}

  std::size_t encode(std::size_t offset, std::size_t count, Bytes block) override {
    const FloatArray run{part_of(gradient_, offset, count).data, gradient_.dtype};
    return write_sum({&run, 1}, count, {1, gradient_.prescale}, BlockForm::kHalves, half_type_,
                     block);
  }

 private:
  Gradient gradient_;
  DType half_type_;
};

class HalfCodec final : public Codec {
 public:
  explicit HalfCodec(DType half_type) : half_type_(half_type) {}

  [[nodiscard]] std::unique_ptr<Encoder> start(const Gradient& gradient) const override {
    return std::make_unique<HalfEncoder>(gradient, half_type_);
  }

  [[nodiscard]] std::size_t max_block_bytes(std::size_t count, int ranks) const override {
    return ranks > 1 ? float_block_bytes(count) : half_block_bytes(count);
  }

  [[nodiscard]] double typical_bits() const override { return 16; }

  [[nodiscard]] std::size_t encode_zeros(std::size_t count, Bytes block) const override {
    const std::size_t bytes = half_block_bytes(count);
    std::memset(write_header(block, {BlockForm::kHalves}, bytes), 0, bytes - kBlockHeaderBytes);
    return bytes;
  }

  [[nodiscard]] std::size_t merge(std::span<const ConstBytes> blocks, std::size_t count,
                                  Bytes merged, float* /*residual*/) const override {
    const std::vector<FloatArray> terms = read_terms(blocks, count);
    if (terms.size() == 1 && terms[0].dtype == half_type_) {
      return write_sum(terms, count, {}, BlockForm::kHalves, half_type_, merged);
    }
    return write_sum(terms, count, {}, BlockForm::kFloats, DType::kFloat32, merged);
  }

  [[nodiscard]] std::size_t conclude(std::span<const ConstBytes> blocks, std::size_t count,
                                     Finish finish, Bytes concluded,
                                     float* /*residual*/) const override {
    return write_sum(read_terms(blocks, count), count, finish, BlockForm::kFinishedHalves,
                     half_type_, concluded);
  }

  void decode(std::span<const ConstBytes> blocks, std::size_t count, Finish finish, DType dtype,
              std::byte* output) const override {
    if (blocks.size() == 1 && read_header(blocks[0]).form == BlockForm::kFinishedHalves) {
      const FloatArray result = read_array(blocks[0], count, half_type_);
      sum_arrays({&result, 1}, count, {output, dtype});
    } else {
      sum_arrays(read_terms(blocks, count), count, {output, dtype, finish, half_type_});
    }
  }

 private:
  static FloatArray read_array(ConstBytes block, std::size_t count, DType dtype) {
    require_block(read_header(block).number == 0 &&
                  block.size() == kBlockHeaderBytes + count * size_of(dtype));
    return {block.data() + kBlockHeaderBytes, dtype};
  }

  [[nodiscard]] std::vector<FloatArray> read_terms(std::span<const ConstBytes> blocks,
                                                   std::size_t count) const {
    std::vector<FloatArray> terms;
    terms.reserve(blocks.size());
    for (const ConstBytes block : blocks) {
      const BlockForm form = read_header(block).form;
      require_block(form == BlockForm::kHalves || form == BlockForm::kFloats);
      terms.push_back(
          read_array(block, count, form == BlockForm::kHalves ? half_type_ : DType::kFloat32));
    }
    return terms;
  }

  DType half_type_;
};

}  // namespace

std::unique_ptr<Codec> make_half_codec(DType half_type) {
  return std::make_unique<HalfCodec>(half_type);
}

}  // namespace gradwire
