#include "bench/device/codec_trial.hpp"

#include <cstring>

#include "bench/workload/elements.hpp"
#include "bench/workload/reference_codec.hpp"
#include "collectives/device/coder.hpp"
#include "compression/cuda/terms.hpp"

namespace gradwire::bench {
namespace {

using gpu::Queue;

std::byte* address(const TensorView& tensor) { return static_cast<std::byte*>(tensor.data); }

class GpuTrial {
 public:
  GpuTrial(const Gpu& gpu, const GpuCodecCase& given)
      : gpu_(gpu),
        given_(given),
        count_(given.gradient.count()),
        gradient_(gpu.allocate(given.gradient.dtype, count_)),
        output_(gpu.allocate(given.gradient.dtype, count_)),
        residual_(gpu.allocate(DType::kFloat32, count_)),
        zeros_(gpu.allocate(DType::kFloat32, count_)),
        frame_(gpu.allocate(DType::kUInt8, coder().frame_bytes_for(count_))) {
    gpu.copy(given.gradient, gradient_);
    std::vector<float> zeros(count_);
    gpu.copy(view(zeros), zeros_);
  }

  void clear_residual() const { gpu_.copy(zeros_, residual_); }
  void copy() const { gpu_.copy(gradient_, output_); }

  void encode() const {
    gpu::Source source{{address(gradient_), gradient_.dtype, count_}};
    if (given_.compression.keeps_residual())
      source.gradient.residual = Feedback::in_place(static_cast<float*>(residual_.data));
    const gpu::Encoding run{&source, {0, count_}, address(frame_)};
    gpu::Coder launched = coder();
    launched.encode(Queue::kIn, {&run, 1});
    gpu_.finish(Queue::kIn);
  }

  void decode() const {
    const gpu::Summing sum{address(frame_), 0, frame_.bytes(), 1, count_, address(output_)};
    gpu::Coder launched = coder();
    launched.decode(Queue::kIn, {&sum, 1}, {}, output_.dtype);
    gpu_.finish(Queue::kIn);
    launched.check();
  }

  [[nodiscard]] std::size_t encoded_bytes() const {
    std::array<std::int64_t, 2> words{};
    gpu_.copy({.data = frame_.data, .dtype = DType::kInt64, .shape = {2}}, view(words));
    return gpu::block_bytes(BlockHeader::unpack(static_cast<std::uint64_t>(words[1])), count_);
  }

  /// Takes two steps from a zero residual, so that a wrong residual shows too.
  [[nodiscard]] std::size_t count_wrong() const {
    clear_residual();
    encode();
    encode();
    decode();
    const TensorView got = allocate(output_.dtype, output_.shape);
    gpu_.copy(output_, got);
    const std::vector<float> expected = values_sent(given_.compression, given_.gradient, 2);
    std::size_t wrong = 0;
    for (std::size_t i = 0; i < count_; ++i) {
      if (load_element(got.dtype, got.data, i) != round_to(got.dtype, expected[i])) ++wrong;
    }
    return wrong;
  }

 private:
  [[nodiscard]] gpu::Coder coder() const { return {gpu_.context(), given_.compression}; }

  const Gpu& gpu_;
  const GpuCodecCase& given_;
  std::size_t count_;
  TensorView gradient_;
  TensorView output_;
  TensorView residual_;
  TensorView zeros_;
  TensorView frame_;
};

}  // namespace

std::size_t measure_on_gpu(const Job& job, const Gpu& gpu, const GpuCodecCase& given,
                           Report& report) {
  const GpuTrial trial(gpu, given);
  const std::vector<Score> scores =
      run_contest(job,
                  {{.run = [&] { trial.copy(); }},
                   {.run = [&] { trial.encode(); }, .prepare = [&] { trial.clear_residual(); }},
                   {.run = [&] { trial.decode(); }}},
                  given.rules);
  const auto count = static_cast<double>(given.gradient.count());
  const auto tensor_bytes = static_cast<double>(given.gradient.bytes());
  const auto block_bytes = static_cast<double>(trial.encoded_bytes());
  const double residual_bytes = given.compression.keeps_residual() ? 2 * sizeof(float) * count : 0;
  const auto share = [&](double bytes, const Score& score) {
    return 100 * (bytes / score.seconds) / (2 * tensor_bytes / scores[0].seconds);
  };
  std::optional<double> wrong;
  if (given.check) wrong = job.sum(static_cast<double>(trial.count_wrong()));
  report.add({
      {"compression", "codec", "", to_string(given.compression), 0, 16},
      {"size_bytes", "size", "B", tensor_bytes, 0, 10},
      {"type", "type", "", std::string(to_string(given.gradient.dtype))},
      {"bits_per_element", "encoded", "bit", 8 * block_bytes / count, 3},
      {"copy_us", "copy", "us", scores[0].seconds * 1e6, 1, 9},
      {"encode_us", "encode", "us", scores[1].seconds * 1e6, 1, 9},
      {"encode_percent", "share", "%",
       share(tensor_bytes + residual_bytes + block_bytes, scores[1]), 1, 6},
      {"decode_us", "decode", "us", scores[2].seconds * 1e6, 1, 9},
      {"decode_percent", "share", "%", share(tensor_bytes + block_bytes, scores[2]), 1, 6},
      {"wrong", "#wrong", "", wrong, 0, 6},
  });
  return static_cast<std::size_t>(wrong.value_or(0));
}

}  // namespace gradwire::bench
