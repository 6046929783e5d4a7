// A private duplicate of an MPI communicator, with the few blocking collectives that start-up and
// shutdown need. Each of them has a deadline.
#pragma once

#include <mpi.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/time.hpp"

namespace gradwire {

class Communicator {
 public:
  /// Collective. `handle` is as MPI_Comm_c2f gives it; without one, MPI_COMM_WORLD.
  /// A `timeout` of zero means none.
  Communicator(std::optional<int> handle, Duration timeout);
  ~Communicator() { release(); }
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  [[nodiscard]] MPI_Comm get() const { return comm_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  void set_timeout(Duration timeout) { timeout_ = timeout; }

  /// Frees the duplicate now, for an owner that may outlive MPI.
  void release();

  /// Every rank's `text`.
  std::vector<std::string> gather(const std::string& text);
  /// The lowest rank that can share memory with this one.
  int host_leader();
  /// The time that a small message takes one way, roughly. The same on every rank.
  Duration measure_latency();

  /// Memory for a collective to work on. MPI cannot cancel one, so it outlives a timeout.
  template <class T>
  T& lend(T value) {
    return *static_cast<T*>(lent_.emplace_back(std::make_shared<T>(std::move(value))).get());
  }

  /// Waits for `request`. At the deadline it throws TimeoutError, and the job has failed.
  void wait(MPI_Request& request, std::string_view doing);
  /// The same for any condition that polling MPI brings about.
  void wait_until(const std::function<bool()>& done, std::string_view doing);

 private:
  std::vector<std::shared_ptr<void>> lent_;
  MPI_Comm& comm_ = lend<MPI_Comm>(MPI_COMM_NULL);
  Duration timeout_;
  bool timed_out_ = false;
  int rank_ = 0;
  int size_ = 0;
};

}  // namespace gradwire
