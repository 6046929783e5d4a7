#include "runtime/driver.hpp"

#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <utility>

#include "runtime/backoff.hpp"

namespace gradwire {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr Duration kInterruptEvery = 50ms;
constexpr Duration kLinger = 1ms;
constexpr Duration kFailureFlush = 300ms;

thread_local bool in_callback = false;

// Since Linux 6.12 a thread that asks for a short time slice preempts a busy core when it wakes.
// It gets no larger share for that. Older kernels ignore the request.
void ask_for_prompt_wakeups() {
  struct {
    std::uint32_t size, policy;
    std::uint64_t flags;
    std::int32_t nice;
    std::uint32_t priority;
    std::uint64_t runtime_ns, deadline_ns, period_ns;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof(attributes), 0) != 0) return;
  if (attributes.policy != SCHED_OTHER) return;
  attributes.runtime_ns = 300'000;
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

}  // namespace

Driver::State::State(const Options& options)
    : connection(connect(options)),
      coordinator(*connection.transport, connection.placement, connection.settings,
                  connection.log) {}

Driver::Driver(const Options& options)
    : state_(std::make_unique<State>(options)), while_blocked_(options.while_blocked) {
  exit_hook_ = std::make_shared<mpi_process::ExitHook>([this](int status) {
    while_blocked_ = nullptr;  // the interpreter that supplied it may be gone
    if (status != 0) abort("it exited with status " + std::to_string(status));
    shutdown();
  });
  mpi_process::before_finalize(exit_hook_);
  thread_ = std::make_unique<std::thread>([this] { run_in_background(); });
}

Driver::~Driver() {
  if (mpi_process::in_forked_child()) {
    std::ignore = thread_.release();  // it exists only in the parent
  } else {
    stop_thread();
    if (closed_) return;
    mpi_process::mark_failed();
  }
  std::ignore = state_.release();
}

void Driver::require_running() const {
  if (mpi_process::in_forked_child()) {
    throw StateError("gradwire cannot be used in a forked child of a rank");
  }
  if (failed_) std::rethrow_exception(state_->coordinator.failure());
  if (leaving_) throw StateError("gradwire has been shut down");
}

void Driver::enqueue(std::function<void()> action, bool wake) {
  require_running();
  {
    const std::lock_guard lock(queue_mutex_);
    require_running();  // again, now that shutdown cannot slip in between
    queue_.push_back(std::move(action));
    has_queued_ = true;
    if (wake) wake_wanted_ = true;
  }
  if ((wake && !lingering_) || blocked_callers_ > 0) wake_driver();
}

void Driver::wake_driver() {
  state_->connection.doorbell->ring();
  if (blocked_callers_ == 0) idle_bell_.ring();
}

bool Driver::run_queued(TimePoint now) {
  if (!has_queued_) return false;
  {
    const std::lock_guard lock(queue_mutex_);
    running_.swap(queue_);
    has_queued_ = false;
    if (wake_wanted_.exchange(false) && blocked_callers_ > 0) wake_was_wasted_ = true;
  }
  for (const auto& action : running_) state_->coordinator.run(now, action);
  running_.clear();
  return true;
}

// Makes what the coordinator has just done known to other threads.
void Driver::publish(Lock& lock) {
  Coordinator& coordinator = state_->coordinator;
  if (completions_seen_ == coordinator.completions()) return;
  completions_seen_ = coordinator.completions();
  if (coordinator.failure() && !failed_.exchange(true)) {
    mpi_process::mark_failed();
    flush_failure_notices();
  }
  something_ended_.notify_all();

  const auto callbacks = coordinator.take_callbacks();
  if (callbacks.empty()) return;
  lock.unlock();
  const bool outer = std::exchange(in_callback, true);
  for (const auto& [callback, error] : callbacks) {
    try {
      callback(error);
    } catch (...) {
      connection().log(Severity::kError,
                       "a completion callback threw: " + message_of(std::current_exception()));
    }
  }
  in_callback = outer;
  lock.lock();
}

void Driver::flush_failure_notices() {
  Transport& transport = *state_->connection.transport;
  const TimePoint deadline = Clock::now() + kFailureFlush;
  try {
    while (!transport.flushed() && Clock::now() < deadline) {
      if (!transport.poll([](int, ConstBytes) {})) std::this_thread::sleep_for(100us);
    }
  } catch (const TransportError& error) {
    connection().log(Severity::kDebug, error.what());
  }
}

bool Driver::step(Lock& lock, TimePoint now) {
  bool progressed = run_queued(now);
  // A poll costs system calls, so news leaves first.
  has_polled_ = !progressed || !has_polled_;
  if (!closed_) progressed |= state_->coordinator.step(now, has_polled_);
  publish(lock);
  return progressed;
}

void Driver::with_coordinator(const std::function<void(Coordinator&)>& action) {
  if (mpi_process::in_forked_child()) require_running();
  Lock lock(mutex_);
  Coordinator& coordinator = state_->coordinator;
  const TimePoint now = Clock::now();
  run_queued(now);
  std::exception_ptr error;
  coordinator.run(now, [&] {
    try {
      action(coordinator);
    } catch (...) {
      error = std::current_exception();
    }
  });
  publish(lock);
  lock.unlock();
  wake_driver();
  if (error) std::rethrow_exception(error);
}

bool Driver::drive(Lock& lock, const std::function<bool()>& done, TimePoint until) {
  Doorbell& doorbell = *state_->connection.doorbell;
  TimePoint now = Clock::now();
  Backoff backoff(/*spin=*/300us, now);
  // A thread that read the doorbell as it spins would make each ring fetch it from this core.
  bool is_spinning = true;
  for (; now < until; now = Clock::now()) {
    const std::uint32_t rings = is_spinning ? 0 : doorbell.rings();
    const bool progressed = step(lock, now);
    if (done()) return true;
    if (progressed) backoff.reset();
    const Duration nap = progressed ? 0ns : backoff.nap(state_->coordinator.poll_hint(), now);
    lock.unlock();
    if (nap > 0ns) {
      if (!std::exchange(is_spinning, false)) doorbell.sleep(rings, std::min(nap, until - now));
    } else if (!progressed) {
      is_spinning = true;
      backoff.relax(now);
    }
    lock.lock();
  }
  return done();
}

bool Driver::wait(const std::function<bool()>& done, Duration limit) {
  if (mpi_process::in_forked_child()) require_running();
  if (in_callback) throw StateError("a completion callback must not wait for an operation");
  const TimePoint start = Clock::now();
  const TimePoint deadline = limit < TimePoint::max() - start ? start + limit : TimePoint::max();
  for (TimePoint now = start;;) {
    const TimePoint until = std::min(deadline, now + kInterruptEvery);
    ++blocked_callers_;
    Lock lock(mutex_);
    bool is_done = done();
    while (!is_done && caller_is_driving_ && Clock::now() < until) {
      something_ended_.wait_until(lock, until);
      is_done = done();
    }
    if (!is_done && !caller_is_driving_) {
      caller_is_driving_ = true;
      is_done = drive(lock, done, until);
      caller_is_driving_ = false;
      something_ended_.notify_all();
    }
    const TimePoint end = Clock::now();
    seconds_blocked_.store(seconds_blocked() + to_seconds(end - std::exchange(now, end)),
                           std::memory_order_relaxed);
    const bool pending = state_->coordinator.poll_hint().mode != PollHint::kIdle;
    lock.unlock();
    if (--blocked_callers_ == 0 && (pending || has_queued_)) idle_bell_.ring();
    if (is_done || now >= deadline) return is_done;
    if (while_blocked_) while_blocked_();
  }
}

void Driver::run_in_background() {
  sigset_t signals;
  sigfillset(&signals);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&signals, fault);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);  // Ctrl-C is for the program's own threads
  pthread_setname_np(pthread_self(), "gradwire");
  ask_for_prompt_wakeups();

  Doorbell& doorbell = *state_->connection.doorbell;
  // It spins only briefly, because its core is one that training wants.
  Backoff backoff(/*spin=*/20us, Clock::now());
  while (true) {
    const std::uint32_t idle_rings = idle_bell_.rings();
    const std::uint32_t rings = doorbell.rings();
    if (stopping_) return;
    lingering_ = false;
    PollHint poll_hint;
    TimePoint now;
    if (blocked_callers_ == 0) {
      Lock lock(mutex_);
      now = Clock::now();
      if (step(lock, now)) {
        backoff.reset();
        continue;
      }
      poll_hint = state_->coordinator.poll_hint();
    }
    if (poll_hint.mode == PollHint::kIdle) {
      lingering_ = wake_was_wasted_.exchange(false);
      idle_bell_.sleep(idle_rings, lingering_ ? std::min(poll_hint.nap, kLinger) : poll_hint.nap);
      backoff.reset();
    } else if (const Duration nap = backoff.nap(poll_hint, now); nap > 0ns) {
      doorbell.sleep(rings, nap);
    }
  }
}

void Driver::close(Channel channel) {
  with_coordinator([&](Coordinator& coordinator) { coordinator.leave(channel); });
  const Coordinator& coordinator = state_->coordinator;
  wait([&] { return !coordinator.is_open(channel) || coordinator.failure(); });
  require_running();
}

void Driver::stop_thread() {
  if (stopping_.exchange(true)) return;
  idle_bell_.ring();
  state_->connection.doorbell->ring();
  thread_->join();
}

void Driver::shutdown() {
  if (mpi_process::in_forked_child()) return;
  {
    const std::lock_guard lock(queue_mutex_);
    leaving_ = true;
  }
  with_coordinator([](Coordinator& coordinator) { coordinator.leave(); });
  Coordinator& coordinator = state_->coordinator;
  wait([&] { return coordinator.finished() || coordinator.failure(); });
  stop_thread();

  Lock lock(mutex_);
  if (closed_ || coordinator.failure()) return;
  coordinator.run(Clock::now(), [&] {
    state_->connection.transport->close();
    closed_ = true;
  });
  publish(lock);
}

void Driver::abort(const std::string& reason) {
  if (mpi_process::in_forked_child()) return;
  with_coordinator([&](Coordinator& coordinator) {
    if (!closed_) coordinator.fail(std::make_exception_ptr(PeerError(reason)));
  });
}

}  // namespace gradwire
