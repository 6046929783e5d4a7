// A group's sends and receives. A vote needs every rank, so these are not negotiated. Each end
// describes its tensor to the other, and the n-th send of a tag meets the n-th receive. So both see
// a mismatch, and the values move only once there is a place for them.
#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "collectives/fabric.hpp"
#include "runtime/lane/nccl_message.hpp"
#include "runtime/outbox.hpp"

namespace gradwire {

/// One send or receive, from the call to its end. A receive's result is its tensor.
struct Message : Completion {
  bool is_sent = false;
  /// A position in the group. A receive from any rank has none until it meets a send.
  std::optional<int> peer;
  int tag = 0;
  int priority = 0;
  /// The caller's, and a dense one on the host, which may be the same. NCCL needs none.
  TensorView tensor;
  TensorView on_host;
  /// For a tensor on a GPU: when it may be touched, and when it has been copied or carried.
  std::shared_ptr<gpu::Readiness> readiness;
  gpu::Event copied;
  /// A caller waits for it to be queued, so gradwire's stream must do the waiting for the tensor.
  bool is_hurried = false;
  /// Whether this end can use NCCL. If the other can too, they do.
  bool offers_nccl = false;
  std::optional<NcclMessage> by_nccl;

  std::uint64_t id = 0;
  /// Set when it meets the other end.
  std::optional<std::uint64_t> peers_id;
  std::size_t bytes_moved = 0;
  TimePoint submitted_at{};
  TimePoint last_progress{};
};

class PointToPoint final : public Service {
 public:
  /// Each message starts with this byte, which tells it from the others on `channel`.
  static constexpr std::uint8_t kMark = 2;

  /// `fabric` and `link` are the group's.
  PointToPoint(ServiceHost& host, Channel channel, const Fabric& fabric, gpu::Link& link)
      : host_(host), channel_(channel), fabric_(fabric), link_(link) {}

  void submit(const std::shared_ptr<Message>& message);
  /// Fails the receives from any rank: every other has left.
  void refuse_open_receives();

  /// `body` is what follows the mark.
  void on_message(int source, ConstBytes body) override;
  bool step() override;
  [[nodiscard]] PollHint poll_hint() const override;
  [[nodiscard]] std::optional<TimePoint> waiting_since() const override;
  [[nodiscard]] std::string describe_wait() const override;
  /// What has been submitted may still end well. Whatever else the others ask for is refused.
  void leave() override;
  /// Whether nothing of this rank's is under way.
  [[nodiscard]] bool finished() const override;
  void fail(const std::exception_ptr& error) override;

 private:
  enum class Record : std::uint8_t { kOffer = Outbox::kFirstRecord, kRefusal, kTurn, kValues };

  /// What the other end has said of its tensor.
  struct Offer {
    std::uint64_t id;
    DType dtype;
    std::uint64_t count;
    bool by_nccl;
  };
  /// Whether this rank sends, the tag, and the other's position.
  using Route = std::tuple<bool, int, int>;
  /// Those that have not met yet. One of the two is empty.
  struct Unmet {
    std::list<std::uint64_t> own;
    std::list<Offer> offers;
  };

  [[nodiscard]] int job_rank(int position) const {
    return fabric_.job_ranks[static_cast<std::size_t>(position)];
  }
  Outbox& outbox_to(int position);
  [[nodiscard]] std::string describe(const Message& message) const;

  void offer(Message& message);
  void offer_open_receives(int tag);
  void on_offer(int peer, WireReader& reader);
  void on_refusal(int peer, WireReader& reader);
  void on_turn(int peer, WireReader& reader);
  void on_values(int peer, WireReader& reader);
  void match(const Route& route);
  void meet(Message& message, const Offer& offer);
  /// Goes on as far as it can, and returns whether it is past waiting for the GPU.
  bool advance(Message& message);
  void start_nccl(Message& message);
  bool advance_by_nccl(Message& message);
  bool has_crossed_bus(Message& message);
  void send_values(Message& message);
  /// Lets a stream wait for `copied`, in place of the host.
  void hand_over(Message& message);
  void end(Message& message, std::exception_ptr error);
  Message& find(int peer, std::uint64_t id);

  ServiceHost& host_;
  Channel channel_;
  const Fabric& fabric_;
  gpu::Link& link_;

  std::map<std::uint64_t, std::shared_ptr<Message>> pending_;
  std::uint64_t next_id_ = 0;
  std::map<Route, Unmet> unmet_;
  /// Receives from any rank, and the later ones that wait behind them. By tag, and oldest first.
  std::multimap<int, std::uint64_t> open_receives_;
  std::vector<std::uint64_t> waiting_for_gpu_;
  /// By position, so that a far peer holds up no near one.
  std::map<int, Outbox> outboxes_;
  bool has_left_ = false;
};

}  // namespace gradwire
