// How long a small sum of high priority takes while a large one is under way. Each is an allreduce,
// or a pushpull.
#include <algorithm>

#include "bench/commands/command.hpp"
#include "bench/harness/contest.hpp"
#include "bench/harness/meters.hpp"

namespace gradwire::bench {
namespace {

class UrgentCommand final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.bytes("large", "the size of the tensor that is under way", large_bytes_);
    flags.bytes("urgent", "the size of the one that overtakes it", urgent_bytes_);
    flags.integer("probes", "urgent tensors during each large one, evenly spaced", probes_, 1);
    flags.toggle("large-by-store", "the large tensor is a store's pushpull", large_by_store_);
    flags.toggle("urgent-by-store", "the urgent one is", urgent_by_store_);
    rules_.declare(flags);
    flags.compression(compression_);
  }

  std::size_t run(const Job& job, Report& report) override {
    Runtime runtime;
    report.describe(runtime.info());
    Workload large(job,
                   {.name = "large", .count = floats(large_bytes_), .compression = compression_});
    Workload urgent(job, {.name = "urgent", .count = floats(urgent_bytes_), .priority = 1});
    std::optional<KVStore> store;
    if (large_by_store_ || urgent_by_store_) store.emplace(runtime);
    const auto starter = [&](Workload& workload, bool by_store) -> Start {
      if (!by_store) return [&] { return workload.start(runtime); };
      workload.add_key(store.value());
      return [&] { return workload.start(store.value()); };
    };
    const Start start_large = starter(large, large_by_store_);
    const Start start_urgent = starter(urgent, urgent_by_store_);
    const auto time_alone = [&](const Start& start) {
      return run_contest(job, {{.run = [&] { start().wait(); }}}, rules_)[0].seconds;
    };
    const double urgent_seconds = time_alone(start_urgent);
    const double large_seconds = time_alone(start_large);

    std::vector<double> latencies;
    std::vector<double> disturbed;
    std::size_t wrong = 0;
    for (int sample = 0; sample < rules_.samples; ++sample) {
      large.reset();
      urgent.reset();
      disturbed.push_back(probe(job, start_large, start_urgent, large_seconds, latencies));
      wrong += urgent.count_wrong();
    }
    wrong += large.count_wrong();
    if (store) store->close();

    std::optional<double> typical;
    std::optional<double> worst;
    if (latencies.empty()) {
      report.note("the large tensor always ended before an urgent one began: raise --large");
    } else {
      typical = median(latencies);
      worst = *std::max_element(latencies.begin(), latencies.end());
    }
    report.note("share is the median latency over the large tensor's time alone");
    report.add({
        {"large_bytes", "large", "B", static_cast<double>(large_bytes_), 0, 10},
        {"large_alone_ms", "alone", "ms", large_seconds * 1e3, 2},
        {"large_disturbed_ms", "disturbed", "ms", median(disturbed) * 1e3, 2},
        {"urgent_bytes", "urgent", "B", static_cast<double>(urgent_bytes_)},
        {"urgent_alone_ms", "alone", "ms", urgent_seconds * 1e3, 3},
        {"probes", "probes", "", static_cast<double>(latencies.size())},
        {"latency_ms", "median", "ms", scaled(typical, 1e3), 3},
        {"max_latency_ms", "worst", "ms", scaled(worst, 1e3), 3},
        {"latency_percent", "share", "%", scaled(typical, 100 / large_seconds), 2},
        {"wrong", "#wrong", "", static_cast<double>(wrong)},
    });
    return wrong;
  }

 private:
  using Start = std::function<Handle()>;

  static std::size_t floats(std::size_t bytes) { return (bytes + 3) / sizeof(float); }

  /// Runs the large tensor once and returns its time. Appends the latency, on the slowest rank, of
  /// each urgent tensor that began while the large one was under way on every rank.
  double probe(const Job& job, const Start& start_large, const Start& start_urgent,
               double large_seconds, std::vector<double>& latencies) const {
    std::vector<double> seconds(probes_);
    std::vector<double> too_late(probes_);
    job.barrier();
    const double start = now_seconds();
    const Handle handle = start_large();
    for (int i = 0; i < probes_; ++i) {
      sleep_until(start + large_seconds * (i + 1) / (probes_ + 1));
      too_late[i] = handle.done() ? 1 : 0;
      const double submitted = now_seconds();
      start_urgent().wait();
      seconds[i] = now_seconds() - submitted;
    }
    handle.wait();
    const double elapsed = now_seconds() - start;

    job.max_each(seconds);
    job.max_each(too_late);
    for (int i = 0; i < probes_; ++i) {
      if (too_late[i] == 0) latencies.push_back(seconds[i]);
    }
    return job.max(elapsed);
  }

  std::size_t large_bytes_ = 32 << 20;
  std::size_t urgent_bytes_ = 4 << 10;
  int probes_ = 8;
  bool large_by_store_ = false;
  bool urgent_by_store_ = false;
  Rules rules_{.samples = 5, .warmups = 2};
  Compression compression_;
};

}  // namespace

std::unique_ptr<Command> make_urgent_command() { return std::make_unique<UrgentCommand>(); }

}  // namespace gradwire::bench
