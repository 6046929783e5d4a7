// What a Handle and the coordinator share: whether an operation has ended, and how.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <list>
#include <mutex>
#include <utility>
#include <vector>

#include "gradwire/tensor.hpp"

namespace gradwire {

/// The coordinator fills the public fields before it calls finish; others read them after done().
class Completion {
 public:
  using Callback = std::function<void(std::exception_ptr)>;

  struct Call {
    Callback callback;
    std::exception_ptr error{};
  };
  /// A list, so that ending an operation needs no memory.
  using Calls = std::list<Call>;

  TensorView result;
  std::vector<std::int64_t> received_splits;
  /// Of a recv.
  int sender = -1;
  /// Until its work is queued on a GPU: call it, under the coordinator's lock, to say that a caller
  /// waits for that.
  std::function<void()> hurry;
  /// Set, with `result`, once all work is queued on a GPU: it makes a stream wait for that work.
  /// Until done(), read both under the coordinator's lock.
  std::function<void(void* stream)> hold_up;
  /// A stream has been made to wait, so the fields above are final.
  std::atomic<bool> is_waited_on = false;

  /// The coordinator's own: its place among the unfinished.
  std::size_t place = SIZE_MAX;

  [[nodiscard]] bool done() const { return done_.load(std::memory_order_acquire); }
  [[nodiscard]] const std::exception_ptr& error() const { return error_; }

  /// Only the first call counts. Returns the callbacks, for the caller to run outside its locks.
  [[nodiscard]] Calls finish(std::exception_ptr error) {
    const std::lock_guard lock(mutex_);
    if (done()) return {};
    error_ = std::move(error);
    for (Call& call : calls_) call.error = error_;
    done_.store(true, std::memory_order_release);
    return std::exchange(calls_, {});
  }

  void on_done(Callback callback) {
    {
      const std::lock_guard lock(mutex_);
      if (!done()) return calls_.push_back({std::move(callback)});
    }
    callback(error_);
  }

 private:
  std::atomic<bool> done_ = false;
  std::exception_ptr error_;
  std::mutex mutex_;
  Calls calls_;
};

}  // namespace gradwire
