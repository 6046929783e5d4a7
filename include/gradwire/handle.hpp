// The caller's side of an operation that is under way.
#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <vector>

#include "gradwire/tensor.hpp"

namespace gradwire {

class Completion;
class Driver;

/// Copies refer to one operation, and any thread may use them. Dropping a handle does not cancel
/// its operation.
class Handle {
 public:
  Handle(std::shared_ptr<Completion> completion, std::shared_ptr<Driver> driver);

  /// Whether the operation has ended, well or badly. Never blocks.
  [[nodiscard]] bool done() const;

  /// Blocks until the operation ends, then returns its output or throws its error. The runtime's
  /// timeout bounds the wait.
  TensorView wait() const;  // NOLINT(modernize-use-nodiscard): in-place callers need no result

  /// Like wait(), but returns as soon as all of the operation's work is queued on the GPU, having
  /// made the cudaStream_t `stream` wait for that work. Only that stream may then use the output.
  /// An error that comes later is thrown by wait(), and by every later call on the runtime.
  TensorView wait_on(void* stream) const;  // NOLINT(modernize-use-nodiscard): as wait

  /// Blocks for at most `limit`, and returns done(). Does not throw the operation's error.
  [[nodiscard]] bool wait_for(std::chrono::nanoseconds limit) const;

  /// Waits, then gives the rows that each rank contributed to an allgather or an alltoall.
  [[nodiscard]] std::vector<std::int64_t> received_splits() const;

  /// Waits, then gives the position of the rank that a recv got its values from.
  [[nodiscard]] int sender() const;

  /// Calls `callback` once, with the error or null, when the operation ends: at once if it has.
  /// It runs on the thread that drives communication, so it must be short. It may submit
  /// operations, but must not wait for one.
  void on_done(std::function<void(std::exception_ptr)> callback) const;

 private:
  std::shared_ptr<Completion> completion_;
  std::shared_ptr<Driver> driver_;
};

}  // namespace gradwire
