// simulate-scale: what negotiation, allreduce and a training step cost on hundreds of simulated
// ranks. docs/simulation.md describes the model.
#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <sstream>

#include "bench/harness/flags.hpp"
#include "bench/harness/report.hpp"
#include "gradwire/error.hpp"
#include "test/scale/timed_job.hpp"

namespace gradwire::test {
namespace {

constexpr int kMostRanks = 4096;
constexpr int kNegotiatedTensors = 100;
constexpr std::size_t kSmallElements = 1024;

std::vector<int> parse_ranks(const std::string& text) {
  std::vector<int> counts;
  std::istringstream list(text + ",");
  for (std::string item; std::getline(list, item, ',');) {
    int& count = counts.emplace_back();
    const char* end = item.data() + item.size();
    if (std::from_chars(item.data(), end, count).ptr != end || count < 2 || count > kMostRanks) {
      throw InvalidArgument(fmt::format("'{}' is not a number from 2 to {}", item, kMostRanks));
    }
  }
  return counts;
}

struct Study {
  std::vector<int> ranks{8, 32, 128, 512};
  int ranks_per_host = 1;
  double gbit = 10;
  double latency_us = 50;
  double gap_us = 10;
  std::size_t bytes = std::size_t{64} << 20;
  std::string profile = "resnet50";
  double elements = bench::kStandardElements;
  bool clips = false;
  int most_ranks_in_step = 128;

  void declare(bench::Flags& flags) {
    flags.custom("ranks", "the sizes of the jobs", "8,32,128,512",
                 [this](const std::string& text) { ranks = parse_ranks(text); });
    flags.integer("ranks-per-host", "they share a link", ranks_per_host, 1);
    flags.number("gbit", "the rate of a host's link, each way", gbit);
    flags.number("latency-us", "one way, between hosts", latency_us);
    flags.number("gap-us", "the least time between two messages of a rank", gap_us);
    flags.bytes("bytes,b", "the size of the large allreduce", bytes);
    flags.text("profile", "vgg19, resnet50, gpt2 or a CSV file", profile);
    flags.number("elements", "the size that the model is scaled to; 0 keeps its own", elements);
    flags.toggle("clip", "the step waits for the norm of all gradients", clips);
    flags.integer("most-ranks-in-step", "larger jobs skip the step, whose fused slices take memory",
                  most_ranks_in_step, 0);
  }

  void check() const {
    if (gbit < 0.01 || latency_us < 0.1 || bytes < sizeof(float) || elements > 1e12) {
      throw InvalidArgument(
          "--gbit must be 0.01 or more, --latency-us 0.1 or more, --bytes 4 or more, and "
          "--elements at most 1e12");
    }
    if (ranks_per_host >= *std::min_element(ranks.begin(), ranks.end())) {
      throw InvalidArgument("--ranks-per-host must leave every job two hosts or more");
    }
  }

  [[nodiscard]] bench::Row measure(int size) const {
    const bench::Profile tensors = bench::load_profile(profile);
    const std::size_t model_size = total_elements(bench::scale_profile(tensors, elements, 1));
    const std::size_t large_elements = bytes / sizeof(float);
    TimedJob job(size, ranks_per_host,
                 {gbit * 1e9 / 8, from_seconds(latency_us / 1e6), from_seconds(gap_us / 1e6)},
                 std::max({large_elements, model_size, kSmallElements}));
    // The first time, the ranks learn the names and the link's rate.
    const auto twice = [](auto run) { return run(), run(); };
    const Cost announced = job.negotiate(kNegotiatedTensors);
    const Cost cached = job.negotiate(kNegotiatedTensors);
    const Cost small = twice([&] { return job.allreduce(kSmallElements); });
    const Cost large = twice([&] { return job.allreduce(large_elements); });
    const double bound = job.seconds_per_element() * static_cast<double>(large_elements);

    // As in the standard replay, the model computes for as long as its gradients need on the link.
    const bench::Model model = bench::scale_profile(
        tensors, elements, job.seconds_per_element() * static_cast<double>(model_size));
    std::optional<double> step_seconds;
    if (size <= most_ranks_in_step) {
      step_seconds = twice([&] { return job.step(model, clips); }).seconds;
    }
    const double ideal = ideal_step_seconds(model, job.seconds_per_element(), /*overlap=*/true);
    return {
        {"ranks", "ranks", "", static_cast<double>(size), 0, 5},
        {"first_negotiation_bytes", "first", "B", announced.negotiation_bytes, 0, 7},
        {"negotiation_bytes", "known", "B", cached.negotiation_bytes, 0, 5},
        {"negotiation_messages", "msgs", "", cached.messages, 0, 4},
        {"negotiation_us", "time", "us", cached.seconds * 1e6, 0, 5},
        {"small_us", "4 KiB", "us", small.seconds * 1e6, 0, 6},
        {"large_ms", "large", "ms", large.seconds * 1e3, 2, 7},
        {"over_bound_percent", "over", "%", (large.seconds / bound - 1) * 100, 1, 6},
        {"large_messages", "msgs", "", large.messages, 0, 6},
        {"step_ms", "step", "ms", bench::scaled(step_seconds, 1e3), 2, 7},
        {"over_ideal_percent", "over", "%",
         step_seconds ? std::optional((*step_seconds / ideal - 1) * 100) : std::nullopt, 1, 6},
    };
  }
};

void run(const std::vector<std::string>& arguments) {
  Study study;
  std::string json_path;
  bool wants_help = false;
  bench::Flags flags;
  study.declare(flags);
  flags.text("json", "a file that receives the results", json_path);
  flags.toggle("help,h", "show this", wants_help);
  flags.parse(arguments);
  if (wants_help) return fmt::print("simulate-scale: times simulated jobs\n\n{}", flags.help());
  study.check();

  bench::Report report(arguments, /*prints=*/true);
  report.note(fmt::format("SIMULATED: {:g} Gbit, latency {:g} us, gap {:g} us, {} rank(s) a host",
                          study.gbit, study.latency_us, study.gap_us, study.ranks_per_host));
  report.note(
      fmt::format("a rank's cost to negotiate {} tensors; allreduce of 4 KiB, and of {} B "
                  "over its bound; a step of {} over the ideal",
                  kNegotiatedTensors, study.bytes, study.profile));
  for (const int size : study.ranks) report.add(study.measure(size));
  if (!json_path.empty() && !(std::ofstream(json_path) << report.json() << std::flush)) {
    throw InvalidArgument(fmt::format("--json: cannot write '{}'", json_path));
  }
}

}  // namespace
}  // namespace gradwire::test

int main(int argc, char** argv) try {
  gradwire::test::run({argv + 1, argv + argc});
} catch (const std::exception& error) {
  std::fprintf(stderr, "simulate-scale: %s\n", error.what());
  return 1;
}
