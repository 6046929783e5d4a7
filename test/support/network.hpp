// A network in memory. Its Links delay each message; it keeps only the order that MPI promises, and
// reads a send's buffer as late as MPI may.
#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <queue>
#include <unordered_map>
#include <utility>
#include <vector>

#include "collectives/transport/transport.hpp"
#include "test/support/links.hpp"

namespace gradwire::test {

class Network {
 public:
  Network(int ranks, std::unique_ptr<Links> links);
  /// With RandomLinks, and for an odd seed with no more tags than MPI promises.
  Network(int ranks, unsigned seed, Duration longest_delay);

  Transport& endpoint(int rank) { return endpoints_.at(rank); }
  Links& links() { return *links_; }
  /// Carries out what is due by `now`.
  void advance(TimePoint now);

  /// From now on a transfer takes its time, but leaves the receiver's buffer as it is. Posted
  /// messages still arrive whole.
  void drop_payloads() { carries_payloads_ = false; }

  /// Whether no message is under way.
  [[nodiscard]] bool idle() const { return hops_.empty(); }
  /// Whether anything has arrived or ended for the rank since the last call, or it has been woken.
  bool take_news(int rank) { return std::exchange(endpoints_[rank].has_news, false); }
  [[nodiscard]] std::uint64_t messages_sent(int rank) const { return endpoints_[rank].sent; }

 private:
  /// The tag of posted messages.
  static constexpr int kMail = -1;

  struct Send {
    Packet packet{};
    int tag = kMail;
    ConstBytes bytes{};
    Pending* pending = nullptr;
    std::vector<std::byte> letter{};
    bool arrived = false;
  };
  struct Receive {
    Bytes room;
    std::size_t* length;
    Pending* pending;
  };
  struct Match {
    std::list<Send> sends;
    std::list<Receive> receives;
  };
  struct Hop {
    TimePoint end;
    /// Keeps hops that end together in the order begun.
    std::uint64_t number;
    Send* send;
    bool operator>(const Hop& other) const {
      return std::pair(end, number) > std::pair(other.end, other.number);
    }
  };

  struct Endpoint final : Transport {
    Endpoint(Network& owner, int number) : network(owner), id(number) {}

    [[nodiscard]] int rank() const override { return id; }
    [[nodiscard]] int max_tag() const override { return network.max_tag_; }
    void send(int peer, int tag, ConstBytes bytes, Pending& pending) override;
    void receive(int peer, int tag, Bytes room, std::size_t& length, Pending& pending) override;
    void post(int peer, std::vector<std::byte> message) override;
    void allreduce(Bytes values, DType dtype, ReduceOp op, Pending& pending) override;
    bool poll(const Deliver& deliver) override;
    [[nodiscard]] std::uint64_t messages_from(int peer) const override {
      return heard.contains(peer) ? heard.at(peer) : 0;
    }
    [[nodiscard]] bool flushed() const override { return true; }
    void wake(int peer) override { network.endpoints_[peer].has_news = true; }

    Network& network;
    int id;
    std::list<Send> letters;
    bool has_news = false;
    std::uint64_t sent = 0;
    std::unordered_map<int, std::uint64_t> heard;
  };

  static std::uint64_t key_of(int source, int destination, int tag);
  void launch(Send send);
  void move_on(Send& send, TimePoint now);
  /// Ends the oldest sends of a key that have arrived, as far as receives await them.
  void pair_up(std::uint64_t key);

  std::unique_ptr<Links> links_;
  int max_tag_ = (1 << 23) - 1;
  bool carries_payloads_ = true;
  TimePoint now_{};
  std::deque<Endpoint> endpoints_;
  std::unordered_map<std::uint64_t, Match> matches_;
  std::priority_queue<Hop, std::vector<Hop>, std::greater<>> hops_;
  std::uint64_t hops_begun_ = 0;
};

}  // namespace gradwire::test
