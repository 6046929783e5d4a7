// The threads around the coordinator. A background thread steps it, unless a caller that is
// blocked anyway does, which saves a small operation two wake-ups. Any thread may call any method.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "collectives/transport/mpi_process.hpp"
#include "runtime/connection.hpp"

namespace gradwire {

class Driver {
 public:
  /// Collective: connects to the job, and starts the background thread.
  explicit Driver(const Options& options);
  ~Driver();
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;

  /// Throws the job's failure, or StateError after shutdown and in a forked child.
  void require_running() const;

  /// Queues `action` to run under the coordinator's lock, in the order queued, even if the job
  /// fails first. Throws as require_running. A caller that will wait next need not `wake` anybody.
  void enqueue(std::function<void()> action, bool wake = true);

  /// Runs `action` under the coordinator's lock, after all that is queued. Its exceptions go to the
  /// caller. It works after shutdown too.
  void with_coordinator(const std::function<void(Coordinator&)>& action);

  /// Drives the coordinator until `done`, which is asked under its lock, or until `limit` has
  /// passed. Returns `done`. Whatever it waits for must come true if the job fails.
  bool wait(const std::function<bool()>& done, Duration limit = Duration::max());

  /// Leaves `channel`, and waits until its service has finished. Throws if the job fails.
  void close(Channel channel);

  /// See Runtime.
  void shutdown();
  void abort(const std::string& reason);

  /// Fixed after start-up.
  [[nodiscard]] const Connection& connection() const { return state_->connection; }
  [[nodiscard]] const Topology& topology() const { return state_->coordinator.topology(); }
  [[nodiscard]] gpu::Port& gpu() const { return state_->coordinator.gpu(); }
  [[nodiscard]] double seconds_blocked() const {
    return seconds_blocked_.load(std::memory_order_relaxed);
  }

 private:
  // Leaked after a failure, for the sake of transfers that could not be cancelled.
  struct State {
    explicit State(const Options& options);
    Connection connection;
    Coordinator coordinator;
  };
  using Lock = std::unique_lock<std::mutex>;

  bool step(Lock& lock, TimePoint now);
  bool run_queued(TimePoint now);
  void publish(Lock& lock);
  void flush_failure_notices();
  bool drive(Lock& lock, const std::function<bool()>& done, TimePoint until);
  void run_in_background();
  void wake_driver();
  void stop_thread();

  std::unique_ptr<State> state_;
  std::function<void()> while_blocked_;
  std::shared_ptr<mpi_process::ExitHook> exit_hook_;

  std::mutex mutex_;  // guards the coordinator, and the three members below
  bool caller_is_driving_ = false;
  bool closed_ = false;
  std::uint64_t completions_seen_ = 0;
  bool has_polled_ = true;
  /// For blocked callers other than the one that drives.
  std::condition_variable something_ended_;

  std::mutex queue_mutex_;  // taken after mutex_, if both are
  std::vector<std::function<void()>> queue_;
  std::vector<std::function<void()>> running_;
  std::atomic<bool> has_queued_ = false;
  std::atomic<bool> leaving_ = false;
  std::atomic<bool> failed_ = false;

  /// The background thread sleeps on this when nothing is pending, where peers cannot wake it.
  Doorbell idle_bell_;
  /// Waking it is wasted on a caller that submits and then waits at once. Having seen one, it
  /// lingers: it looks at the queue on a short timer, and submissions do not wake it.
  std::atomic<bool> wake_wanted_ = false;
  std::atomic<bool> wake_was_wasted_ = false;
  std::atomic<bool> lingering_ = false;
  std::atomic<int> blocked_callers_ = 0;
  /// Written under the lock.
  std::atomic<double> seconds_blocked_ = 0;
  std::atomic<bool> stopping_ = false;
  std::unique_ptr<std::thread> thread_;
};

}  // namespace gradwire
