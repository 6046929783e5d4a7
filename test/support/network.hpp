// A seeded network in memory. It delays each message at random, keeps only the order that MPI
// promises, and reads a send's buffer as late as MPI may.
#pragma once

#include <deque>
#include <map>
#include <random>
#include <tuple>
#include <vector>

#include "collectives/transport/transport.hpp"
#include "common/time.hpp"

namespace gradwire::test {

class Network {
 public:
  Network(int ranks, unsigned seed, Duration longest_delay);

  Transport& endpoint(int rank) { return endpoints_.at(rank); }
  /// Carries out what is due by `now`.
  void advance(TimePoint now);

 private:
  struct Send {
    ConstBytes bytes;
    Pending* pending;
    TimePoint due;
  };
  struct Receive {
    Bytes room;
    std::size_t* length;
    Pending* pending;
  };
  struct Match {
    std::deque<Send> sends;
    std::deque<Receive> receives;
  };
  struct Letter {
    int source;
    std::vector<std::byte> bytes;
  };

  class Endpoint final : public Transport {
   public:
    Endpoint(Network& network, int rank) : network_(network), rank_(rank) {}

    [[nodiscard]] int rank() const override { return rank_; }
    [[nodiscard]] int max_tag() const override { return 32767; }
    void send(int peer, int tag, ConstBytes bytes, Pending& pending) override;
    void receive(int peer, int tag, Bytes room, std::size_t& length, Pending& pending) override;
    void post(int peer, std::vector<std::byte> message) override;
    void allreduce(Bytes values, DType dtype, ReduceOp op, Pending& pending) override;
    bool poll(const Deliver& deliver) override;
    [[nodiscard]] bool flushed() const override { return true; }
    void wake(int /*peer*/) override {}

   private:
    Network& network_;
    int rank_;
    std::multimap<TimePoint, Letter> letters_;
    std::map<int, TimePoint> last_due_;
  };

  TimePoint due_time();

  std::mt19937_64 random_;
  Duration longest_delay_;
  TimePoint now_{};
  std::deque<Endpoint> endpoints_;
  /// By source, destination and tag.
  std::map<std::tuple<int, int, int>, Match> matches_;
};

}  // namespace gradwire::test
