// What a codec costs without any network: encoding, adding and decoding, beside memcpy.
#include "compression/codec.hpp"
#include "compression/format/integers.hpp"

#include <algorithm>
#include <cstring>

#include "bench/commands/command.hpp"
#include "bench/device/codec_trial.hpp"
#include "bench/harness/contest.hpp"
#include "bench/workload/elements.hpp"
#include "bench/workload/reference_codec.hpp"
#include "bench/workload/sweep.hpp"
#include "gradwire/error.hpp"

namespace gradwire::bench {
namespace {

/// One tensor that goes through a codec in runs, as it does in a sliced allreduce.
class CodecTrial {
 public:
  CodecTrial(const Compression& compression, const TensorView& gradient, std::size_t run_elements)
      : compression_(compression),
        codec_(make_codec(compression)),
        gradient_(gradient),
        count_(gradient.count()),
        run_elements_(std::min(round_up(run_elements, kScaleGroup), count_)),
        room_bytes_(round_up(codec_->max_block_bytes(run_elements_, 2), kCacheLineBytes)),
        blocks_(divide_up(count_, run_elements_)),
        residual_(allocate_bytes(count_ * sizeof(float))),
        encoded_(allocate_bytes(blocks_.size() * room_bytes_)),
        concluded_(allocate_bytes(room_bytes_)),
        output_(allocate_bytes(count_ * size_of(gradient.dtype))) {}

  /// A residual that grew from sample to sample would let ever more values pass a threshold.
  void clear_residual() { std::memset(residual_.get(), 0, count_ * sizeof(float)); }

  void copy() { std::memcpy(output_.get(), gradient_.data, count_ * size_of(gradient_.dtype)); }

  void encode() {
    const std::unique_ptr<Encoder> encoder = codec_->start(
        {static_cast<const std::byte*>(gradient_.data), gradient_.dtype, count_, 1,
         Feedback::in_place(
             compression_.keeps_residual() ? reinterpret_cast<float*>(residual_.get()) : nullptr)});
    std::byte* next = encoded_.get();
    for (std::size_t run = 0; run < blocks_.size(); ++run) {
      blocks_[run] = {next, encoder->encode(run * run_elements_, length(run), {next, room_bytes_})};
      next += round_up(blocks_[run].size(), kCacheLineBytes);
    }
  }

  /// Adds each run to another, as the owner of a run does for two hosts.
  void conclude() {
    for (std::size_t run = 0; run < blocks_.size(); ++run) {
      const std::size_t other = length(run) == run_elements_ ? (run + 1) % whole_runs() : run;
      const std::array pair = {blocks_[run], blocks_[other]};
      std::ignore =
          codec_->conclude(pair, length(run), {2}, {concluded_.get(), room_bytes_}, nullptr);
    }
  }

  void decode() {
    for (std::size_t run = 0; run < blocks_.size(); ++run) {
      codec_->decode({&blocks_[run], 1}, length(run), {}, gradient_.dtype,
                     output_.get() + run * run_elements_ * size_of(gradient_.dtype));
    }
  }

  [[nodiscard]] double bits_per_element() const {
    std::size_t bytes = 0;
    for (const ConstBytes block : blocks_) bytes += block.size();
    return 8 * static_cast<double>(bytes) / static_cast<double>(count_);
  }

  /// Takes two steps from a zero residual, so that a wrong residual shows too.
  std::size_t count_wrong() {
    clear_residual();
    encode();
    encode();
    decode();
    const std::vector<float> expected = values_sent(compression_, gradient_, 2);
    std::size_t wrong = 0;
    for (std::size_t i = 0; i < count_; ++i) {
      const double actual = load_element(gradient_.dtype, output_.get(), i);
      if (actual != round_to(gradient_.dtype, expected[i])) ++wrong;
    }
    return wrong;
  }

 private:
  [[nodiscard]] std::size_t whole_runs() const { return count_ / run_elements_; }
  [[nodiscard]] std::size_t length(std::size_t run) const {
    return std::min(run_elements_, count_ - run * run_elements_);
  }

  Compression compression_;
  std::unique_ptr<Codec> codec_;
  TensorView gradient_;
  std::size_t count_;
  std::size_t run_elements_;
  std::size_t room_bytes_;
  std::vector<ConstBytes> blocks_;
  Memory residual_;
  Memory encoded_;
  Memory concluded_;
  Memory output_;
};

class CodecCommand final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.bytes("minbytes,b", "the smallest tensor (default: the largest)", min_bytes_);
    flags.bytes("maxbytes,e", "the largest tensor (default: 64M, or the smallest)", max_bytes_);
    flags.integer("stepfactor,f", "the factor from one size to the next", factor_, 2);
    flags.custom("datatype,d", "float, half or bfloat16", "float", [this](const std::string& text) {
      const std::vector<DType> dtypes = parse_dtypes(text);
      dtype_ = dtypes[0];
      if (dtypes.size() > 1 || (dtype_ != DType::kFloat32 && !is_half(dtype_))) {
        throw InvalidArgument("codecs take one of float, half and bfloat16");
      }
    });
    flags.custom("compression", "one codec, such as topk:0.01", "each in turn",
                 [this](const std::string& text) {
                   compressions_ = {Compression::parse(text)};
                   if (!compressions_[0].enabled()) throw InvalidArgument("none is not a codec");
                 });
    flags.bytes("run", "how much of the tensor goes into one block", run_bytes_);
    declare_device(flags, on_gpu_);
    flags.integer("check,c", "1 checks the decoded values, 0 does not", check_, 0);
    rules_.declare(flags);
  }

  void prepare(const Job& job) override {
    if (on_gpu_) gpu_.emplace(job);
    if (max_bytes_ == 0) max_bytes_ = std::max<std::size_t>(min_bytes_, 64 << 20);
    if (min_bytes_ == 0) min_bytes_ = max_bytes_;
    if (min_bytes_ > max_bytes_) throw InvalidArgument("--minbytes is above --maxbytes");
  }

  std::size_t run(const Job& job, Report& report) override {
    report.describe(Runtime().info());
    report.note(gpu_ ? "normally distributed values, as one block on the GPU; each share is of a "
                       "device-to-device copy's bandwidth, counting bytes read and written"
                     : "normally distributed values; each ratio is a time over memcpy's");
    std::size_t wrong = 0;
    for (const std::size_t count :
         sweep_counts(min_bytes_, max_bytes_, factor_, 0, size_of(dtype_))) {
      const Memory memory = allocate_bytes(count * size_of(dtype_));
      const TensorView gradient{memory.get(), dtype_, {static_cast<std::int64_t>(count)}};
      fill_normal(gradient, job.rank());
      for (const Compression& compression : compressions_) {
        wrong +=
            gpu_ ? measure_on_gpu(job, *gpu_, {compression, gradient, rules_, check_ != 0}, report)
                 : measure(job, compression, gradient, report);
      }
    }
    return wrong;
  }

 private:
  std::size_t measure(const Job& job, const Compression& compression, const TensorView& gradient,
                      Report& report) const {
    CodecTrial trial(compression, gradient, divide_up(run_bytes_, size_of(dtype_)));
    trial.clear_residual();
    trial.encode();
    const double bits = trial.bits_per_element();
    const std::vector<Score> scores =
        run_contest(job,
                    {{.run = [&] { trial.copy(); }},
                     {.run = [&] { trial.encode(); }, .prepare = [&] { trial.clear_residual(); }},
                     {.run = [&] { trial.conclude(); }},
                     {.run = [&] { trial.decode(); }}},
                    rules_);
    std::optional<double> wrong;
    if (check_ != 0) wrong = job.sum(static_cast<double>(trial.count_wrong()));

    Row row = {
        {"compression", "codec", "", to_string(compression), 0, 16},
        {"size_bytes", "size", "B", static_cast<double>(gradient.count() * size_of(dtype_)), 0, 10},
        {"type", "type", "", std::string(to_string(dtype_))},
        {"bits_per_element", "encoded", "bit", bits, 3},
        {"memcpy_us", "memcpy", "us", scores[0].seconds * 1e6, 1, 9},
    };
    const Score* score = &scores[1];
    for (const std::string stage : {"encode", "conclude", "decode"}) {
      row.push_back({stage + "_us", stage, "us", score->seconds * 1e6, 1, 9});
      row.push_back({stage + "_ratio", "ratio", "", score++->seconds / scores[0].seconds, 2, 6});
    }
    row.push_back({"wrong", "#wrong", "", wrong, 0, 6});
    report.add(std::move(row));
    return static_cast<std::size_t>(wrong.value_or(0));
  }

  std::size_t min_bytes_ = 0;
  std::size_t max_bytes_ = 0;
  int factor_ = 2;
  DType dtype_ = DType::kFloat32;
  /// One normal value in a hundred has a magnitude of 2.576 or more.
  std::vector<Compression> compressions_ = {{CodecKind::kInt8},
                                            {CodecKind::kInt4},
                                            {CodecKind::kInt2},
                                            {CodecKind::kTwoBit, 0.5},
                                            {CodecKind::kThreshold, 2.576},
                                            {CodecKind::kTopK, 0.01},
                                            {CodecKind::kFp16},
                                            {CodecKind::kBf16}};
  std::size_t run_bytes_ = 1 << 20;
  int check_ = 1;
  bool on_gpu_ = false;
  std::optional<Gpu> gpu_;
  /// One operation a sample, so that each starts from a zero residual.
  Rules rules_{.samples = 11, .warmups = 2, .batch = 1};
};

}  // namespace

std::unique_ptr<Command> make_codec_command() { return std::make_unique<CodecCommand>(); }

}  // namespace gradwire::bench
