// How long a message takes on the network in memory: at random, or by a model of real links.
#pragma once

#include <cstddef>
#include <optional>
#include <random>
#include <vector>

#include "common/time.hpp"

namespace gradwire::test {

/// A message on its way.
struct Packet {
  int source = 0;
  int destination = 0;
  std::size_t bytes = 0;
  int hops_done = 0;
};

class Links {
 public:
  virtual ~Links() = default;
  /// When the packet ends the hop that it begins `now`; unset if it has arrived. Calls come in the
  /// order of time.
  virtual std::optional<TimePoint> next_hop(const Packet& packet, TimePoint now) = 0;
};

class RandomLinks final : public Links {
 public:
  RandomLinks(unsigned seed, Duration longest_delay)
      : random_(seed), longest_delay_(longest_delay) {}
  std::optional<TimePoint> next_hop(const Packet& packet, TimePoint now) override;

 private:
  std::mt19937_64 random_;
  Duration longest_delay_;
};

struct LinkModel {
  /// Of each host's link, in each direction.
  double bytes_per_second = 0;
  /// One way, between hosts.
  Duration latency{};
  /// A rank starts no more than one message in this time, however short they are.
  Duration message_gap{};
};

/// A message queues for its rank, then for its host's link, then for the link of its destination.
/// Each serves in the order of arrival. The switch between them never blocks or drops.
class ModelledLinks final : public Links {
 public:
  /// What a message takes on a link beside its payload.
  static constexpr std::size_t kHeaderBytes = 100;

  /// `host_ids` are less than the number of ranks.
  ModelledLinks(std::vector<int> host_ids, const LinkModel& model);
  std::optional<TimePoint> next_hop(const Packet& packet, TimePoint now) override;

  /// From now on. Between two hosts the longer of their latencies holds.
  void set_link(int host, double bytes_per_second, Duration latency) {
    models_.at(host).bytes_per_second = bytes_per_second;
    models_.at(host).latency = latency;
  }

 private:
  std::vector<int> host_ids_;
  /// By host.
  std::vector<LinkModel> models_;
  /// When each rank, and each host's link in each direction, is free again.
  std::vector<TimePoint> rank_free_;
  std::vector<TimePoint> uplink_free_;
  std::vector<TimePoint> downlink_free_;
};

}  // namespace gradwire::test
