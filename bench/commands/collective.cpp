// The five collectives and send over a range of sizes, with nccl-tests' flags and columns, then
// plain MPI's time on the same buffers.
#include <fmt/core.h>

#include <algorithm>

#include "bench/commands/command.hpp"
#include "bench/harness/contest.hpp"
#include "bench/workload/sweep.hpp"
#include "gradwire/error.hpp"

namespace gradwire::bench {
namespace {

constexpr double kMiB = 1 << 20;

/// The share of the tensor that a rank must send: nccl-tests' ratio of busbw to algbw.
double bus_factor(Collective collective, int ranks) {
  if (has_root(collective)) return 1;
  return (collective == Collective::kAllreduce ? 2.0 : 1.0) * (ranks - 1) / ranks;
}

/// Why gradwire would refuse this task, or nothing.
std::string_view objection(const Task& task) {
  if (task.dtype == DType::kBool && task.op == ReduceOp::kAverage) return "bool has no average";
  if (!task.compression.enabled()) return {};
  if (task.collective != Collective::kAllreduce) return "--compression is for allreduce only";
  if (task.dtype != DType::kFloat32 && !is_half(task.dtype)) {
    return "--compression needs -d float, half or bfloat16";
  }
  if (task.op != ReduceOp::kSum && task.op != ReduceOp::kAverage) {
    return "--compression needs -o sum or avg";
  }
  return {};
}

class CollectiveCommand final : public Command {
 public:
  explicit CollectiveCommand(Collective collective) { base_.collective = collective; }

  void declare(Flags& flags) override {
    flags.bytes("minbytes,b", "the first size; 8 by default", min_bytes_);
    flags.bytes("maxbytes,e", "the last size; 64M by default, or the first if that is more",
                max_bytes_);
    flags.integer("stepfactor,f", "the factor between sizes", factor_, 2);
    flags.bytes("stepbytes,i", "a fixed step between sizes, in place of the factor", step_bytes_);
    rules_.declare(flags);
    flags.integer("batch", "operations in a row in each sample; 0 for 2 ms of them", rules_.batch,
                  0);
    flags.custom("datatype,d", "float, double, half, bfloat16, int8 and so on, or all", "float",
                 [this](const std::string& text) { dtypes_ = parse_dtypes(text); });
    if (reduces(base_.collective)) {
      flags.custom("op,o", "sum, avg, min, max, prod or all", "sum",
                   [this](const std::string& text) { ops_ = parse_reduce_ops(text); });
    } else {
      flags.custom("op,o", "ignored, as in nccl-tests", "",
                   [](const std::string& text) { parse_reduce_ops(text); });
    }
    flags.integer("check,c", "untimed operations whose results are checked", checks_, 0);
    if (has_root(base_.collective)) {
      flags.integer("root,r", "the rank that sends", base_.root, 0);
    }
    if (base_.collective == Collective::kAllreduce) {
      flags.toggle("in-place", "write the result over the input", base_.in_place);
    }
    flags.compression(base_.compression);
    declare_device(flags, on_gpu_);
    flags.toggle("no-mpi", "leave plain MPI out, as when profiling", no_mpi_);
  }

  void prepare(const Job& job) override {
    if (on_gpu_) gpu_.emplace(job);
    if (max_bytes_ == 0) max_bytes_ = std::max<std::size_t>(min_bytes_, 64 << 20);
    if (min_bytes_ == 0) min_bytes_ = std::min<std::size_t>(max_bytes_, 8);
    if (min_bytes_ > max_bytes_) {
      throw InvalidArgument(
          fmt::format("-b is {} bytes, which is more than -e, {}", min_bytes_, max_bytes_));
    }
    if (base_.root >= job.size()) {
      throw InvalidArgument(
          fmt::format("--root is {}, but the last rank is {}", base_.root, job.size() - 1));
    }
    // "all" means all that are supported.
    std::string_view refusal;
    for (Task task = base_; const DType dtype : dtypes_) {
      for (const ReduceOp op : ops_) {
        task.dtype = dtype;
        task.op = op;
        refusal = objection(task);
        if (refusal.empty()) kinds_.push_back(task);
      }
    }
    if (kinds_.empty()) throw InvalidArgument(std::string(refusal));
  }

  std::size_t run(const Job& job, Report& report) override {
    Runtime runtime;
    if (gpu_) has_nccl_ = gpu_->introduce_to(runtime);
    report.describe(runtime.info());
    if (gpu_)
      report.note(has_nccl_ ? "on GPUs, by NCCL; the peer is bare ncclAllReduce"
                            : "on GPUs, staged; there is no peer");
    report.note(fmt::format(
        "{}, compression {}; medians of {} samples; speedup is plain, dense {}'s time over ours",
        in_place() ? "in place" : "out of place", to_string(base_.compression), rules_.samples,
        peer()));
    std::size_t wrong = 0;
    for (Task task : kinds_) {
      const std::size_t unit_bytes = size_of(task.dtype) * pieces(task.collective, job.size());
      for (const std::size_t count :
           sweep_counts(min_bytes_, max_bytes_, factor_, step_bytes_, unit_bytes)) {
        task.count = count;
        task.name = fmt::format("{}/{}/{}", to_string(task.dtype), to_string(task.op), count);
        wrong += measure(job, runtime, task, report);
        runtime.release_compression_state();
      }
    }
    return wrong;
  }

 private:
  [[nodiscard]] std::string peer() const { return gpu_ ? "NCCL" : "MPI"; }

  [[nodiscard]] bool in_place() const {
    return base_.in_place || base_.collective == Collective::kBroadcast;
  }

  std::size_t check(Workload& workload, Runtime& runtime) const {
    // A residual shows only from the second operation on.
    if (checks_ > 0 && base_.compression.keeps_residual()) workload.run(runtime);
    std::size_t wrong = 0;
    for (int i = 0; i < checks_; ++i) {
      workload.reset();
      workload.run(runtime);
      wrong += workload.count_wrong();
    }
    return wrong;
  }

  std::size_t measure(const Job& job, Runtime& runtime, const Task& task, Report& report) {
    Workload workload(job, task, gpu_ ? &*gpu_ : nullptr);
    const std::size_t wrong = check(workload, runtime);

    std::vector<Contender> contenders = {{.run = [&] { workload.run(runtime); }}};
    const std::function<void()> plain = !gpu_       ? workload.plain_mpi()
                                        : has_nccl_ ? workload.bare_nccl()
                                                    : nullptr;
    if (plain && !no_mpi_) contenders.push_back({.run = plain});
    Rules rules = rules_;
    if (task.in_place && task.compression.enabled()) {
      // A codec's cost depends on the values, and its own output is no fair input.
      rules.batch = 1;
      for (Contender& contender : contenders) contender.prepare = [&] { workload.reset(); };
    }
    const std::vector<Score> scores = run_contest(job, contenders, rules);
    report.add(tabulate(job, task, scores, workload.buffer_bytes(), wrong));
    return wrong;
  }

  [[nodiscard]] Row tabulate(const Job& job, const Task& task, const std::vector<Score>& scores,
                             std::size_t buffer_bytes, std::size_t wrong) const {
    const Score& ours = scores.front();
    const bool has_mpi = scores.size() > 1;
    const auto of_mpi = [&](double Score::*field) {
      return has_mpi ? std::optional(scores.back().*field) : std::nullopt;
    };
    const auto mpi_seconds = of_mpi(&Score::seconds);
    const auto count = static_cast<double>(task.count);
    const double bytes = count * size_of(task.dtype) * pieces(task.collective, job.size());
    const double algbw = bytes / ours.seconds * 1e-9;
    const auto wrong_values = checks_ > 0 ? std::optional<double>(wrong) : std::nullopt;
    std::optional<double> extra_bytes;
    if (ours.peak_bytes) extra_bytes = *ours.peak_bytes - static_cast<double>(buffer_bytes);
    const bool links = job.hosts() > 1;
    return {
        {"size_bytes", "size", "B", bytes, 0, 11},
        {"count", "count", "elements", count},
        {"type", "type", "", std::string(to_string(task.dtype))},
        {"redop", "redop", "", std::string(reduces(task.collective) ? to_string(task.op) : "none")},
        {"time_us", "time", "us", ours.seconds * 1e6, 2, 11},
        {"algbw_gb_per_s", "algbw", "GB/s", algbw, 3, 7},
        {"busbw_gb_per_s", "busbw", "GB/s", algbw * bus_factor(task.collective, job.size()), 3, 7},
        {"wrong", "#wrong", "", wrong_values, 0, 6},
        {gpu_ ? "nccl_time_us" : "mpi_time_us", peer() + " time", "us", scaled(mpi_seconds, 1e6), 2,
         11},
        {"speedup", "speedup", "", scaled(mpi_seconds, 1 / ours.seconds), 3, 7},
        {"cpu_percent", "cpu", "%", ours.cores * 100, 0, 4},
        {"extra_memory_mib", "memory", "MiB", scaled(extra_bytes, 1 / kMiB), 1, 6},
        {"link_bytes", links ? "links" : "", "B", ours.link_bytes, 0, 10},
        {"mpi_link_bytes", links ? "MPI links" : "", "B",
         has_mpi ? scores.back().link_bytes : std::nullopt, 0, 10},
        {"min_time_us", "", "", ours.min_seconds * 1e6},
        {"max_time_us", "", "", ours.max_seconds * 1e6},
        {"mpi_min_time_us", "", "", scaled(of_mpi(&Score::min_seconds), 1e6)},
        {"mpi_max_time_us", "", "", scaled(of_mpi(&Score::max_seconds), 1e6)},
        {"mpi_cpu_percent", "", "", scaled(of_mpi(&Score::cores), 100)},
    };
  }

  Task base_;
  std::size_t min_bytes_ = 0;
  std::size_t max_bytes_ = 0;
  std::size_t step_bytes_ = 0;
  int factor_ = 2;
  int checks_ = 1;
  bool no_mpi_ = false;
  bool on_gpu_ = false;
  bool has_nccl_ = false;
  std::optional<Gpu> gpu_;
  Rules rules_;
  std::vector<DType> dtypes_ = {DType::kFloat32};
  std::vector<ReduceOp> ops_ = {ReduceOp::kSum};
  /// One task for each type and operator, still without a size.
  std::vector<Task> kinds_;
};

}  // namespace

std::unique_ptr<Command> make_collective_command(Collective collective) {
  return std::make_unique<CollectiveCommand>(collective);
}

}  // namespace gradwire::bench
