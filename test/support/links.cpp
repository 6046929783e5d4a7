#include "test/support/links.hpp"

#include <algorithm>
#include <utility>

namespace gradwire::test {
namespace {

/// Queues for something that is busy until `free`, and returns when the turn ends.
TimePoint take_turn(TimePoint& free, TimePoint now, Duration length) {
  return free = std::max(free, now) + length;
}

}  // namespace

std::optional<TimePoint> RandomLinks::next_hop(const Packet& packet, TimePoint now) {
  if (packet.hops_done > 0) return std::nullopt;
  return now + Duration(random_() % (longest_delay_.count() + 1));
}

ModelledLinks::ModelledLinks(std::vector<int> host_ids, const LinkModel& model)
    : host_ids_(std::move(host_ids)),
      models_(host_ids_.size(), model),
      rank_free_(host_ids_.size()),
      uplink_free_(host_ids_.size()),
      downlink_free_(host_ids_.size()) {}

std::optional<TimePoint> ModelledLinks::next_hop(const Packet& packet, TimePoint now) {
  const int from = host_ids_[packet.source];
  const int to = host_ids_[packet.destination];
  if (packet.hops_done == 0)
    return take_turn(rank_free_[packet.source], now, models_[from].message_gap);
  if (from == to || packet.hops_done == 3) return std::nullopt;
  const auto on_link = [&](int host) {
    return from_seconds(static_cast<double>(packet.bytes + kHeaderBytes) /
                        models_[host].bytes_per_second);
  };
  if (packet.hops_done == 2) return take_turn(downlink_free_.at(to), now, on_link(to));
  // Its first byte travels on while the last has yet to leave.
  const Duration overlap = std::min(on_link(from), on_link(to));
  return take_turn(uplink_free_.at(from), now, on_link(from)) - overlap +
         std::max(models_[from].latency, models_[to].latency);
}

}  // namespace gradwire::test
