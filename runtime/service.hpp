// The seam between the coordinator and what it runs: a group's collectives, or a store.
//
// A service is a single-threaded state machine that never blocks. Its instances on the ranks share
// a channel number, and reach each other through it. An exception that leaves a service is fatal
// to the job.
#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/rank_set.hpp"
#include "common/time.hpp"
#include "common/wire.hpp"
#include "gradwire/runtime.hpp"
#include "runtime/completion.hpp"
#include "scheduler/window.hpp"

namespace gradwire {

class Timeline;
namespace gpu {
class Port;
}

using Channel = std::uint64_t;

/// How closely a service needs watching when a step has found nothing to do.
struct PollHint {
  enum Mode : std::uint8_t {
    kIdle,       // nothing is expected: sleep for `nap`
    kWaiting,    // an answer may come at any moment: spin briefly, then back off towards `nap`
    kStreaming,  // the link is draining at a known rate: sleep for `nap` at once
  };
  Mode mode = kIdle;
  Duration nap = std::chrono::milliseconds(20);

  void merge(PollHint other) {
    mode = std::max(mode, other.mode);
    nap = std::min(nap, other.nap);
  }
};

/// Nothing wakes the coordinator when a GPU gets somewhere, so it naps no longer than this.
inline constexpr Duration kNapOnDevice = std::chrono::microseconds(100);

/// The coordinator, as a service sees it. Ranks are those of the whole job.
class ServiceHost {
 public:
  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual JobShape shape() const = 0;
  [[nodiscard]] virtual bool shares_host(int peer) const = 0;
  [[nodiscard]] virtual PaceSettings pace_settings() const = 0;
  [[nodiscard]] virtual Policy policy() const = 0;

  /// All that crosses this rank's link in bulk goes through it.
  virtual Window& window() = 0;
  /// One way, as last measured. The version changes whenever a delay does.
  [[nodiscard]] virtual Duration delay_to(int peer) const = 0;
  [[nodiscard]] virtual Duration longest_delay() const = 0;
  [[nodiscard]] virtual std::uint64_t delays_version() const = 0;

  /// Has a service that is at rest stepped again.
  virtual void rouse(Channel channel) = 0;

  /// The time at which the current step began.
  [[nodiscard]] virtual TimePoint now() const = 0;
  /// When a store or a subgroup last heard from another rank: a sign that the job is at work.
  [[nodiscard]] virtual TimePoint last_news() const { return {}; }

  /// Starts a message for `channel`; append its body, then post it.
  [[nodiscard]] static WireWriter message(Channel channel, std::size_t expected_bytes = 128) {
    WireWriter writer(expected_bytes + sizeof(Channel));
    writer.fixed(channel);  // eight bytes, which keeps the body aligned for any element type
    return writer;
  }
  /// Sends a message of any length to any rank, this one included. Delivery is reliable, and in
  /// order between two ranks. A rank drops messages for a channel that it has not opened.
  virtual void post(int peer, WireWriter message) = 0;

  /// Call it first of all for a new operation: if the job fails, that then ends wherever it has got
  /// to. It throws nothing, though the job may have failed when it returns.
  virtual void begin(const std::shared_ptr<Completion>& completion) = 0;
  /// Ends an operation, with an error or with null.
  virtual void finish(Completion& completion, std::exception_ptr error) = 0;

  /// For the counters of compression and operations. The transport counts the bytes sent.
  virtual Stats& stats() = 0;

  /// The one member that any thread may use.
  virtual gpu::Port& gpu() = 0;

  /// Null unless a trace is being written.
  virtual Timeline* timeline() { return nullptr; }

 protected:
  ~ServiceHost() = default;
};

class Service {
 public:
  virtual ~Service() = default;

  /// `body` lasts only for the call.
  virtual void on_message(int source, ConstBytes body) = 0;

  /// Does a bounded amount of work, and returns whether there was any.
  virtual bool step() = 0;
  [[nodiscard]] virtual PollHint poll_hint() const = 0;

  /// Whether it needs no step until a message comes, or it calls ServiceHost::rouse.
  [[nodiscard]] virtual bool is_at_rest() const { return false; }

  /// Since when the service has been kept waiting by other ranks, if it is. Stall warnings and the
  /// timeout count from here. Asked a few times a second.
  [[nodiscard]] virtual std::optional<TimePoint> waiting_since() const = 0;
  /// Called shortly before describe_wait, which may need to ask other ranks.
  virtual void investigate() {}
  /// What is waiting and for which ranks, such as "'w' waits for rank 2".
  [[nodiscard]] virtual std::string describe_wait() const = 0;

  /// This rank has called Runtime::join, or that call has returned.
  virtual void on_join(bool /*joined*/) {}

  /// This rank will submit nothing more. The service goes on serving the others. May be repeated.
  virtual void leave() = 0;
  /// Whether every rank has left and no work remains, so that the service can be destroyed.
  [[nodiscard]] virtual bool finished() const = 0;

  /// The job has failed: end every pending operation with `error`. No step follows.
  virtual void fail(const std::exception_ptr& error) = 0;
};

}  // namespace gradwire
