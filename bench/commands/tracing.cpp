// What the timeline adds to a model's training step.
#include <fmt/core.h>
#include <unistd.h>

#include <filesystem>

#include "bench/commands/command.hpp"
#include "bench/replay/replay.hpp"

namespace gradwire::bench {
namespace {

class TracingCommand final : public Command {
 public:
  void declare(Flags& flags) override {
    options_.declare(flags);
    flags.text("trace", "keeps the trace in this file", kept_path_);
    flags.compression(compression_);
  }

  void prepare(const Job& /*job*/) override { models_ = options_.load(); }

  std::size_t run(const Job& job, Report& report) override {
    const std::filesystem::path scratch =
        std::filesystem::temp_directory_path() / fmt::format("gradwire-trace-{}.json", getpid());
    Runtime plain({.timeline = ""});
    Runtime traced({.timeline = ""});
    traced.start_timeline(kept_path_.empty() ? scratch.string() : kept_path_);
    if (kept_path_.empty()) std::filesystem::remove(scratch);  // it is open, and is still written
    report.describe(traced.info());
    report.note(fmt::format("compression {}; medians of {} samples", to_string(compression_),
                            options_.rules.samples));
    std::size_t wrong = 0;
    for (const auto& [name, model] : models_) {
      wrong += measure(job, plain, traced, name, model, report);
      for (Runtime* runtime : {&plain, &traced}) runtime->release_compression_state();
    }
    return wrong;
  }

 private:
  std::size_t measure(const Job& job, Runtime& plain, Runtime& traced, const std::string& name,
                      const Model& model, Report& report) const {
    AllreduceExchange without(job, plain, model, compression_);
    AllreduceExchange with(job, traced, model, compression_);
    const auto contender = [&](AllreduceExchange& layers) {
      return Contender{
          .run = [&, send = layers.exchange()] { replay_step(model, send, !options_.no_overlap); },
          .prepare = [&layers] { layers.reset(); }};
    };
    const std::vector<Score> scores =
        run_contest(job, {contender(without), contender(with)}, options_.rules);
    const std::size_t wrong = without.count_wrong() + with.count_wrong();
    report.add({
        {"profile", "profile", "", name, 0, std::max<std::size_t>(name.size(), 8)},
        {"step_ms", "step", "ms", scores[0].seconds * 1e3, 1},
        {"traced_step_ms", "traced", "ms", scores[1].seconds * 1e3, 1},
        {"cost_percent", "cost", "%", (scores[1].seconds / scores[0].seconds - 1) * 100, 1, 6},
        {"cpu_percent", "cpu", "%", scores[0].cores * 100, 1, 6},
        {"traced_cpu_percent", "traced", "%", scores[1].cores * 100, 1, 6},
        {"wrong", "#wrong", "", static_cast<double>(wrong), 0, 6},
    });
    return wrong;
  }

  ReplayOptions options_;
  std::string kept_path_;
  Compression compression_;
  std::vector<ReplayOptions::NamedModel> models_;
};

}  // namespace

std::unique_ptr<Command> make_tracing_command() { return std::make_unique<TracingCommand>(); }

}  // namespace gradwire::bench
