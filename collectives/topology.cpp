#include "collectives/topology.hpp"

#include <map>
#include <numeric>

namespace gradwire {

Topology::Topology(std::span<const int> host_ids, int rank) : rank_(rank) {
  std::map<int, int> host_numbers;
  for (const int id : host_ids) {
    const auto [entry, is_new] = host_numbers.emplace(id, hosts());
    if (is_new) members_.emplace_back();
    std::vector<int>& ranks = members_[static_cast<std::size_t>(entry->second)];
    index_of_.push_back(static_cast<int>(ranks.size()));
    ranks.push_back(size());
    host_of_.push_back(entry->second);
  }
}

Topology Topology::flattened() const {
  std::vector<int> host_ids(host_of_.size());
  std::iota(host_ids.begin(), host_ids.end(), 0);
  return {host_ids, rank_};
}

Topology Topology::in_levels() const {
  if (hosts() < size() || size() <= kMostLoneRanks) return *this;
  const std::size_t groups = (host_of_.size() - 1) / kMostLoneRanks + 1;
  std::vector<int> host_ids(host_of_.size());
  for (std::size_t rank = 0; rank < host_ids.size(); ++rank) {
    host_ids[rank] = static_cast<int>(rank * groups / host_ids.size());
  }
  return {host_ids, rank_};
}

}  // namespace gradwire
