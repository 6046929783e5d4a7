// What a small tensor costs when few are pending, and when many are.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "bench/commands/command.hpp"
#include "bench/harness/contest.hpp"

namespace gradwire::bench {
namespace {

/// Tensors of one value each, which are all submitted before any is waited for.
class Crowd {
 public:
  Crowd(const Job& job, Runtime& runtime, int tensors, bool named)
      : job_(job), runtime_(runtime), names_(tensors), inputs_(tensors), outputs_(tensors) {
    for (int i = 0; i < tensors; ++i) {
      if (named) names_[i] = fmt::format("{}/{}", tensors, i);
      inputs_[i] = i + job.rank();
    }
  }

  // Rank 0 goes first, so that all of its tensors are pending however quick the runtime is.
  void run() {
    std::vector<Handle> handles;
    handles.reserve(names_.size());
    if (job_.rank() != 0) job_.barrier();
    for (std::size_t i = 0; i < names_.size(); ++i) {
      handles.push_back(
          runtime_.allreduce_async(one(inputs_, i), {.name = names_[i], .out = one(outputs_, i)}));
    }
    if (job_.rank() == 0) job_.barrier();
    for (const Handle& handle : handles) handle.wait();
  }

  void reset() { std::fill(outputs_.begin(), outputs_.end(), NAN); }

  /// Collective.
  [[nodiscard]] double count_wrong() const {
    const double ranks = job_.size();
    double wrong = 0;
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      wrong += outputs_[i] == ranks * (static_cast<double>(i) + (ranks - 1) / 2) ? 0 : 1;
    }
    return job_.sum(wrong);
  }

 private:
  static TensorView one(std::vector<double>& values, std::size_t index) {
    return {.data = &values[index], .dtype = DType::kFloat64, .shape = {1}};
  }

  const Job& job_;
  Runtime& runtime_;
  std::vector<std::string> names_;
  std::vector<double> inputs_;
  std::vector<double> outputs_;
};

class PendingCommand final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.integer("few", "the tensors of the smaller crowd", few_, 1);
    flags.integer("many", "the tensors of the larger crowd", many_, 1);
    rules_.declare(flags);
  }

  std::size_t run(const Job& job, Report& report) override {
    Runtime runtime;
    report.describe(runtime.info());
    report.note(fmt::format("medians of {} samples", rules_.samples));
    const int calls = std::max(many_ / few_, 1);
    const Rules rules{rules_.samples, rules_.warmups, 1};
    double all_wrong = 0;
    for (const bool named : {true, false}) {
      // By turns, because every crowd scatters the heap and so slows those after it.
      Crowd few(job, runtime, few_, named);
      Crowd many(job, runtime, many_, named);
      const auto timings = run_contest(job, {contender(few, calls), contender(many, 1)}, rules);
      const double few_seconds = timings[0].seconds / calls / few_;
      const double many_seconds = timings[1].seconds / many_;
      const double wrong = few.count_wrong() + many.count_wrong();
      all_wrong += wrong;
      report.add({
          {"tensors", "tensors", "", named ? "named" : "unnamed"},
          {"few", "few", "", static_cast<double>(few_)},
          {"few_us", "each", "us", few_seconds * 1e6, 2},
          {"many", "many", "", static_cast<double>(many_)},
          {"many_us", "each", "us", many_seconds * 1e6, 2},
          {"ratio", "ratio", "", many_seconds / few_seconds, 2},
          {"wrong", "#wrong", "", wrong, 0, 6},
      });
    }
    return static_cast<std::size_t>(all_wrong);
  }

 private:
  static Contender contender(Crowd& crowd, int calls) {
    return {[&crowd, calls] {
              for (int call = 0; call < calls; ++call) crowd.run();
            },
            [&crowd] { crowd.reset(); }};
  }

  int few_ = 1000;
  int many_ = 10000;
  Rules rules_{.samples = 21, .warmups = 3};
};

}  // namespace

std::unique_ptr<Command> make_pending_command() { return std::make_unique<PendingCommand>(); }

}  // namespace gradwire::bench
