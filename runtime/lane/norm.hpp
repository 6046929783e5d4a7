// The squared norm of several allreduces' results. Each such allreduce leaves the sum of its
// squares under its name, and a norm adds up those of the names that it lists. So no allreduce ever
// waits for a norm, and a rank that has joined, which calls nothing, does its part all the same.
#pragma once

#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "collectives/algorithms/shards.hpp"
#include "collectives/exchange.hpp"
#include "runtime/operation.hpp"

namespace gradwire {

namespace gpu {
struct Partials;
}

/// Of one allreduce's result, as far as this rank knows them.
struct Squares {
  /// Whether each rank has only those of its own shard. Otherwise each has them all.
  bool are_sharded = false;
  bool are_on_gpu = false;
  int priority = 0;

  /// On a GPU, final means queued.
  bool is_final = false;
  double on_host = 0;
  std::shared_ptr<gpu::Partials> on_gpu{};
};

/// Squares a result while it is still in the cache, but in blocks of a fixed length and in a fixed
/// order, however its slices were cut and whichever ended first.
class SquaresInOrder {
 public:
  /// `runs` are where the results of some of the shards will be.
  SquaresInOrder(Squares& squares, const Shards& shards, DType dtype, std::vector<ConstBytes> runs)
      : squares_(squares), shards_(shards), dtype_(dtype), runs_(std::move(runs)) {}

  /// The results of these units are there.
  void add(Range units);

 private:
  Squares& squares_;
  const Shards& shards_;
  DType dtype_;
  std::vector<ConstBytes> runs_;
  /// All units before this are there. Beyond, by their offset, those that came early.
  std::size_t units_there_ = 0;
  std::map<std::size_t, std::size_t> early_;
  std::size_t bytes_squared_ = 0;
};

/// Waits until the members are final, and adds those on the host to `sum`. Every rank must call it.
Task add_host_squares(Exchange& exchange, std::span<const std::shared_ptr<const Squares>> members,
                      double& sum);

/// The latest squares under each name. The ranks change it in the agreed order, and so alike.
class NormTable {
 public:
  void put(const std::string& name, std::shared_ptr<const Squares> squares);
  std::vector<std::shared_ptr<const Squares>> members_of(const Descriptor& norm);
  /// An allreduce of that name was refused, so a norm must not take its forerunner for it.
  void forget(const std::string& name) { entries_.erase(name); }

  /// All ranks have joined. Those that did so early lack the squares of what came after.
  void clear() { entries_.clear(); }

  /// Null unless it is a norm that lists an unknown name.
  [[nodiscard]] std::exception_ptr check(const Operation& operation) const;

 private:
  struct Entry {
    std::shared_ptr<const Squares> squares;
    std::uint64_t used_at;
  };

  std::unordered_map<std::string, Entry> entries_;
  /// Counts the calls of put.
  std::uint64_t clock_ = 0;
};

}  // namespace gradwire
