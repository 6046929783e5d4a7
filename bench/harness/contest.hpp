// Times several ways of doing one thing, taking turns, so that a machine's drift hits all alike.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "bench/harness/flags.hpp"
#include "bench/harness/job.hpp"

namespace gradwire::bench {

struct Contender {
  /// One operation, to its end.
  std::function<void()> run;
  /// Optional and untimed, before each sample.
  std::function<void()> prepare{};
};

struct Rules {
  int samples = 20;
  int warmups = 5;
  /// The operations in a sample. With 0, enough to dwarf the clock and the skew between ranks.
  int batch = 0;

  /// Adds -n and -w.
  void declare(Flags& flags);
};

/// The same on every rank. A sample lasts as long as its slowest rank takes.
struct Score {
  /// The time of one operation: the median sample, the best and the worst.
  double seconds = 0;
  double min_seconds = 0;
  double max_seconds = 0;
  /// The cores that the busiest rank used during its operations.
  double cores = 0;
  /// The bytes that all hosts together put on their links for one operation. Unset on one host.
  std::optional<double> link_bytes;
  /// The most that any rank held during its operations, above Job::resident_bytes_at_start().
  std::optional<double> peak_bytes;
};

/// Collective. Returns a score for each contender.
std::vector<Score> run_contest(const Job& job, const std::vector<Contender>& contenders,
                               const Rules& rules);

/// `values` is not empty.
double median(std::vector<double> values);

}  // namespace gradwire::bench
