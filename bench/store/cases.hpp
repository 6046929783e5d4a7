// The measurements of `gradwire-bench store`. Each is collective, adds its rows to the report, and
// returns the number of wrong values on all ranks.
#pragma once

#include <cstddef>
#include <string>

#include "bench/harness/report.hpp"
#include "bench/replay/replay.hpp"
#include "gradwire/runtime.hpp"

namespace gradwire::bench {

struct StoreBench {
  const Job& job;
  Runtime& runtime;
  Report& report;
  Rules rules;
  Compression compression;
};

struct TableSize {
  int rows = 10'000'000;
  int width = 64;
};

/// A pushpull of one key, beside an allreduce of the same tensor.
std::size_t measure_dense(const StoreBench& bench, std::size_t bytes);

/// A training step with SGD on the servers, beside the step through allreduce.
std::size_t measure_replay(const StoreBench& bench, const ReplayOptions::NamedModel& named,
                           bool overlap);

/// A pull and a push of random rows, on the table and on one with a tenth of its rows.
std::size_t measure_rows(const StoreBench& bench, TableSize size, int ids);

/// The most memory that a rank holds while it builds, saves and loads the table.
std::size_t measure_memory(const StoreBench& bench, TableSize size, const std::string& parent);

/// The same pull and push on an unbounded table that holds so many rows, beside a fixed one.
std::size_t measure_unbounded(const StoreBench& bench, TableSize size, int ids);

/// The memory and the slowest step while an unbounded table grows, and is saved, exported and
/// loaded.
std::size_t measure_growth(const StoreBench& bench, TableSize size, int ids,
                           const std::string& parent);

/// Runs `work`, and starts a row with its time and the most memory that a rank held.
Row measure_phase(const Job& job, const char* case_name, const char* phase, double share_bytes,
                  const std::function<void()>& work);

}  // namespace gradwire::bench
