// Where the ranks of a group run. It fixes the order of every sum: the ranks of each host in
// ascending order, then the hosts in the order of their lowest ranks.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace gradwire {

/// Ranks here are positions in the group.
class Topology {
 public:
  static constexpr int kMostLoneRanks = 32;

  /// Ranks with equal `host_ids` share a host.
  Topology(std::span<const int> host_ids, int rank);

  /// The same ranks, each on a host of its own.
  [[nodiscard]] Topology flattened() const;
  /// The hosts as an uncompressed allreduce sees them. If each has one rank, and they are more than
  /// kMostLoneRanks, even groups of at most that many consecutive ranks take their place.
  [[nodiscard]] Topology in_levels() const;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(host_of_.size()); }
  [[nodiscard]] int hosts() const { return static_cast<int>(members_.size()); }
  [[nodiscard]] int host_of(int rank) const { return host_of_[static_cast<std::size_t>(rank)]; }
  [[nodiscard]] int index_of(int rank) const { return index_of_[static_cast<std::size_t>(rank)]; }
  [[nodiscard]] const std::vector<int>& members(int host) const {
    return members_[static_cast<std::size_t>(host)];
  }

  [[nodiscard]] int host() const { return host_of(rank_); }
  /// The ranks of this host, this one included.
  [[nodiscard]] const std::vector<int>& neighbours() const { return members(host()); }
  [[nodiscard]] bool is_neighbour(int rank) const { return host_of(rank) == host(); }

  /// Whether a sum has two levels: there are several hosts, and one has several ranks.
  [[nodiscard]] bool two_level() const { return hosts() > 1 && hosts() < size(); }

  /// The rank that deals with `owner` on behalf of `host`; on the owner's host, the owner itself.
  /// Proxies let each byte cross a host's link once, and spread that work over its ranks.
  [[nodiscard]] int proxy(int host, int owner) const {
    const std::vector<int>& ranks = members(host);
    return ranks[static_cast<std::size_t>(index_of(owner)) % ranks.size()];
  }
  [[nodiscard]] bool is_proxy_for(int owner) const { return proxy(host(), owner) == rank_; }

 private:
  int rank_;
  std::vector<int> host_of_;
  std::vector<int> index_of_;
  std::vector<std::vector<int>> members_;
};

}  // namespace gradwire
