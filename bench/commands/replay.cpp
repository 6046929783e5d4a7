// A model's training step under the priority and fifo schedules, beside the ideal schedule's time.
#include "bench/replay/replay.hpp"

#include <fmt/core.h>

#include <array>
#include <deque>

#include "bench/commands/command.hpp"
#include "common/text.hpp"

namespace gradwire::bench {
namespace {

class ReplayCommand final : public Command {
 public:
  void declare(Flags& flags) override {
    options_.declare(flags);
    flags.number("link-rate",
                 "for the ideal: the MB/s of payload that a link carries each way (119.5 on 1 Gbit "
                 "Ethernet); 0 measures it with plain MPI",
                 link_mb_per_s_);
    flags.custom("schedule", "priority, fifo or both", "both", [this](const std::string& text) {
      constexpr std::array<std::string_view, 3> kChoices = {"priority", "fifo", "both"};
      const std::string choice(kChoices.at(parse_choice("schedule", text, kChoices)));
      if (choice != "both") schedules_ = {choice};
    });
    flags.toggle("clip", "start the forward pass only when the norm of all gradients is known",
                 clips_);
    flags.integer("check,c", "1 to check the results of the last step, 0 not to", checks_, 0);
    flags.compression(compression_);
  }

  void prepare(const Job& /*job*/) override { models_ = options_.load(); }

  std::size_t run(const Job& job, Report& report) override {
    // The schedule is a setting of a whole runtime. While one plays, the other sleeps.
    std::deque<Runtime> runtimes;
    for (const std::string& schedule : schedules_) {
      Options settings{.schedule = schedule};
      if (!runtimes.empty()) settings.timeline = "";  // the trace belongs to the first
      runtimes.emplace_back(settings);
    }
    report.describe(runtimes.front().info());
    report.note(
        fmt::format("{}{}, compression {}; medians of {} samples; the ideal is uncompressed",
                    options_.no_overlap ? "no overlap" : "overlap across steps",
                    clips_ ? ", clipped" : "", to_string(compression_), options_.rules.samples));
    std::size_t wrong = 0;
    for (const auto& [name, model] : models_) {
      wrong += measure(job, runtimes, name, model, report);
      for (Runtime& runtime : runtimes) runtime.release_compression_state();
    }
    return wrong;
  }

 private:
  /// The link time that averaging one element takes.
  [[nodiscard]] double seconds_per_element(const Job& job, std::size_t elements) const {
    if (link_mb_per_s_ > 0) {
      const double parties = job.hosts() > 1 ? job.hosts() : job.size();
      return 2 * (parties - 1) / parties * sizeof(float) / (link_mb_per_s_ * 1e6);
    }
    const std::size_t count = std::min<std::size_t>(elements, 16 << 20);
    const Workload whole(job, {.count = count, .in_place = true});
    const Rules rules{.samples = 3, .warmups = 0};
    return run_contest(job, {{.run = whole.plain_mpi()}}, rules)[0].min_seconds /
           static_cast<double>(count);
  }

  std::size_t measure(const Job& job, std::deque<Runtime>& runtimes, const std::string& name,
                      const Model& model, Report& report) const {
    const bool overlap = !options_.no_overlap;
    const std::size_t elements = total_elements(model);
    const double element_seconds = seconds_per_element(job, elements);
    const double ideal_seconds = ideal_step_seconds(model, element_seconds, overlap);

    std::deque<AllreduceExchange> exchanges;
    std::vector<Contender> contenders;
    for (Runtime& runtime : runtimes) {
      AllreduceExchange& layers = exchanges.emplace_back(job, runtime, model, compression_, clips_);
      contenders.push_back(
          {.run = [&model, overlap, send = layers.exchange(),
                   norm = layers.norm()] { replay_step(model, send, overlap, norm); },
           .prepare = [&layers] { layers.reset(); }});
    }
    const std::vector<Score> scores = run_contest(job, contenders, options_.rules);

    std::size_t all_wrong = 0;
    for (std::size_t i = 0; i < scores.size(); ++i) {
      const Score& score = scores[i];
      const std::size_t wrong = checks_ > 0 ? exchanges[i].count_wrong() : 0;
      all_wrong += wrong;
      report.add({
          {"profile", "profile", "", name, 0, std::max<std::size_t>(name.size(), 8)},
          {"tensors", "tensors", "", static_cast<double>(model.size())},
          {"elements", "elements", "", static_cast<double>(elements), 0, 10},
          {"compute_ms", "compute", "ms", options_.compute_ms, 1},
          {"transfer_ms", "transfer", "ms", element_seconds * elements * 1e3, 1},
          {"schedule", "schedule", "", schedules_[i]},
          {"step_ms", "step", "ms", score.seconds * 1e3, 1},
          {"ideal_ms", "ideal", "ms", ideal_seconds * 1e3, 1},
          {"over_ideal_percent", "over", "%", (score.seconds / ideal_seconds - 1) * 100, 1, 6},
          {"wrong", "#wrong", "", checks_ > 0 ? std::optional<double>(wrong) : std::nullopt, 0, 6},
          {"cpu_percent", "cpu", "%", score.cores * 100, 0, 4},
          {"link_bytes", score.link_bytes ? "links" : "", "B", score.link_bytes, 0, 10},
          {"min_step_ms", "", "", score.min_seconds * 1e3},
          {"max_step_ms", "", "", score.max_seconds * 1e3},
      });
    }
    return all_wrong;
  }

  ReplayOptions options_;
  double link_mb_per_s_ = 0;
  std::vector<std::string> schedules_ = {"priority", "fifo"};
  int checks_ = 1;
  bool clips_ = false;
  Compression compression_;
  std::vector<ReplayOptions::NamedModel> models_;
};

}  // namespace

std::unique_ptr<Command> make_replay_command() { return std::make_unique<ReplayCommand>(); }

}  // namespace gradwire::bench
