// A rank's side of its own pushes and pulls: it sends each key's in order, keeps a fast worker from
// filling the shards' memory, and ends each operation.
#pragma once

#include <atomic>
#include <deque>
#include <exception>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "compression/codec.hpp"
#include "runtime/store/service/wire/payloads.hpp"
#include "runtime/store/service/wire/protocol.hpp"
#include "runtime/store/service/wire/roster.hpp"
#include "runtime/store/service/worker/plan.hpp"

namespace gradwire::store {

/// A key may always have this many pushes waiting on the shards.
inline constexpr std::size_t kFreePushesAhead = 2;
/// Further ones, of all keys together, may take this much.
inline constexpr std::size_t kRunAheadBytes = std::size_t{32} << 20;

class DeviceLeg;

/// One access to one key, checked and planned.
struct Transfer {
  std::size_t key = 0;
  Verb verb = Verb::kPush;
  int priority = 0;
  Plan plan{};
  /// Both are contiguous. The output is copied to the completion's result if that lies elsewhere.
  TensorView input{};
  TensorView output{};
  PushKind kind = PushKind::kTerm;
  bool keep_sum = false;
  bool abstains = false;
  /// Whether it is a push under clip_norm. Those of one call share their norm.
  bool is_clipped = false;
  Compression compression{};
  std::shared_ptr<Completion> completion = std::make_shared<Completion>();
  /// Set if the input, which may then have strides, or the result is on a GPU.
  std::shared_ptr<DeviceLeg> device{};
};

class Worker {
 public:
  Worker(ServiceHost& host, Outbox& outbox, Payloads& payloads, StoreMode mode)
      : host_(host), outbox_(outbox), payloads_(payloads), mode_(mode) {}

  /// Adds the key with the next id.
  void add_key(std::shared_ptr<const KeyInfo> info) { keys_.push_back({std::move(info)}); }
  void truncate(std::size_t id);
  /// Brings it to the host first.
  std::optional<TensorView>& residual(std::size_t key);

  /// The accesses of one call.
  void submit(std::vector<Transfer> transfers);

  /// Starts a new epoch.
  void join();
  /// Only the first call counts.
  void leave(WorkerState::State state);
  [[nodiscard]] const WorkerState& worker_state() const { return worker_state_; }
  [[nodiscard]] bool has_left() const { return worker_state_.state != WorkerState::kWorking; }

  /// Each key's pushes in this epoch.
  [[nodiscard]] std::vector<std::uint64_t> push_counts() const;
  /// Ends `completion` once the shards have served all that came before each key's push number
  /// counts[key] + 1. With no counts: once every operation has ended, and with the error of any
  /// failed push that no pull has reported.
  void settle(std::optional<std::vector<std::uint64_t>> counts,
              std::shared_ptr<Completion> completion);
  /// The error of a failed push that no pull has reported, which then none will.
  std::exception_ptr take_unreported_error();

  void on_applied(Ticket ticket);
  void on_failed(WireReader& reader);
  void on_reply(int shard, WireReader& reader);
  /// Points an in-place request of this worker at the caller's tensors.
  void lend_tensors(Request& request);
  /// Announces changes of worker state that are due, and returns whether it ended a settle.
  bool step();
  void fail(const std::exception_ptr& error);

  [[nodiscard]] bool busy() const { return unfinished_ > 0 || settling_.has_value(); }
  /// How many pushes and pulls have ended. The one method that any thread may call.
  [[nodiscard]] std::uint64_t ended() const { return ended_.load(std::memory_order_relaxed); }
  [[nodiscard]] bool waits_for_gpu() const { return !coming_down_.empty() || !going_up_.empty(); }
  struct Wait {
    TimePoint since;
    Verb verb;
    const KeyInfo* key;
  };
  /// For each key on which somebody is waiting, the oldest such access.
  [[nodiscard]] std::vector<Wait> waits() const;

 private:
  struct Live : Transfer {
    Ticket ticket = 0;
    std::uint64_t epoch = 0;
    /// The key's pushes in the epoch, up to and with this access.
    std::uint64_t round = 0;
    PushCall call{};
    TimePoint submitted{};
    TimePoint last_progress = TimePoint::min();
    /// For the timeline: when its first fragment's turn came, when that had been encoded, when its
    /// last fragment left, and how long encoding all of them took.
    TimePoint started = TimePoint::max();
    TimePoint encoded = TimePoint::max();
    TimePoint sent = TimePoint::max();
    Duration encoding{};
    std::size_t unsent = 0;
    std::size_t unapplied = 0;
    std::size_t unanswered = 0;
    /// Those of them for which this rank's shard has the caller's tensors.
    std::size_t lent = 0;
    /// What it takes of kRunAheadBytes.
    std::size_t charge = 0;
    std::unique_ptr<Codec> codec{};
    std::unique_ptr<Encoder> encoder{};
    std::exception_ptr error{};
  };
  struct KeyState {
    std::shared_ptr<const KeyInfo> info;
    /// The first is being sent, if `sending`.
    std::list<Live*> unsent{};
    bool sending = false;
    std::uint64_t pushes = 0;
    std::size_t pushes_ahead = 0;
    std::optional<TensorView> residual{};
    /// Of a push that had ended before its round failed.
    std::exception_ptr error{};
    Ticket error_ticket = 0;
  };
  struct Settling {
    std::optional<std::vector<std::uint64_t>> counts;
    std::shared_ptr<Completion> completion;
  };

  [[nodiscard]] PushCall identify_call(const std::vector<Transfer>& transfers) const;
  void start_next(KeyState& key);
  void send_fragment(Live& live, std::size_t index);
  void write_fragment(Live& live, std::size_t index);
  [[nodiscard]] bool is_in_place(const Live& live, const Fragment& fragment) const;
  ConstBytes encode(Live& live, const Fragment& fragment);
  void on_progress(Live& live);
  void trace(const Live& live) const;
  [[nodiscard]] bool has_failed(const Live& live) const;
  bool step_device_legs();
  void finish(Live& live);
  void announce(const WorkerState& worker_state);
  [[nodiscard]] bool holds_up_settling(const Live& live) const;
  Live& find(Ticket ticket);

  ServiceHost& host_;
  Outbox& outbox_;
  Payloads& payloads_;
  StoreMode mode_;
  std::deque<KeyState> keys_;
  /// Until the shards have finished with it, which may be long after its operation has ended.
  std::map<Ticket, Live> live_;
  std::set<Ticket> unsent_;
  Ticket next_ticket_ = 0;
  std::size_t unfinished_ = 0;
  std::atomic<std::uint64_t> ended_ = 0;
  std::size_t bytes_ahead_ = 0;
  /// The keys whose next push waits for room under kRunAheadBytes.
  std::set<std::size_t> held_back_;
  /// The keys whose next push is still on a GPU, and the accesses whose results are bound for one.
  std::set<std::size_t> coming_down_;
  std::set<Ticket> going_up_;
  WorkerState worker_state_;
  /// Each is announced once all tickets below its own have been sent.
  std::deque<std::pair<Ticket, WorkerState>> announcements_;
  std::optional<Settling> settling_;
  std::vector<std::byte> block_;
};

}  // namespace gradwire::store
