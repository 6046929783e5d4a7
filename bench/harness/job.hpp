// The benchmark's own view of the job, through plain MPI: it lines the ranks up and pools their
// figures without touching the runtime that is being measured.
#pragma once

#include <cstddef>
#include <span>

namespace gradwire::bench {

/// Owns MPI from start to end, so that a command may create any number of runtimes.
class Job {
 public:
  Job();
  ~Job();
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int hosts() const { return hosts_; }
  /// True on one rank of each host.
  [[nodiscard]] bool leads_host() const { return local_rank_ == 0; }
  [[nodiscard]] int local_rank() const { return local_rank_; }
  /// The resident memory of this process before any runtime or tensor existed.
  [[nodiscard]] std::size_t resident_bytes_at_start() const { return resident_bytes_at_start_; }

  // Collective.
  void barrier() const;
  [[nodiscard]] double sum(double value) const;
  [[nodiscard]] double max(double value) const;
  void max_each(std::span<double> values) const;
  void sum_each(std::span<float> values) const;

  /// Ends every rank at once.
  [[noreturn]] void abort(int status) const;

 private:
  int rank_ = 0;
  int size_ = 1;
  int hosts_ = 1;
  int local_rank_ = 0;
  std::size_t resident_bytes_at_start_ = 0;
};

}  // namespace gradwire::bench
