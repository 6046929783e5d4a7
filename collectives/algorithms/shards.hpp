// Fixed owners: which rank adds up each element of a tensor, whatever the slicing and the timing.
// That matters wherever an owner keeps something of its sums, as it does their squares for a norm.
//
// A tensor is cut into equal shards, one for each owner. A slice takes the same range of every
// shard, so it loads all links alike, and each owner's part of it is one run of memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "collectives/algorithms/partition.hpp"

namespace gradwire {

class Shards {
 public:
  /// Shards and slices begin on multiples of this many elements of the tensor.
  static constexpr std::size_t kAlignment = 64;
  /// Less is not worth a message, so a small tensor has fewer owners, or one.
  static constexpr std::size_t kLeastElements = 1024;

  /// One shard.
  explicit Shards(std::size_t count = 0) : count_(count), length_(count) {}

  /// The name picks the first owner, which spreads small tensors over the ranks. A prefix up to a
  /// slash or a colon is left out: it numbers an optimizer, and so differs after a restart.
  Shards(std::size_t count, int ranks, std::string_view name)
      : count_(count),
        ranks_(static_cast<std::size_t>(ranks)),
        size_(std::clamp<std::size_t>(count / kLeastElements, 1, ranks_)),
        length_(size_ == 1 ? count : round_up(divide_up(count, size_), kAlignment)),
        first_owner_(hash(name.substr(name.find_first_of("/:") + 1)) % ranks_) {}

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] int owner(std::size_t shard) const {
    return static_cast<int>((first_owner_ + shard) % ranks_);
  }

  /// What the scheduler cuts: the elements, as if the last shards were as long as the first.
  [[nodiscard]] std::size_t units() const { return length_ * size_; }
  /// Cuts must fall on multiples of this many units.
  [[nodiscard]] std::size_t grain() const { return kAlignment * size_; }

  /// The elements of the tensor that `units` cover in a shard.
  [[nodiscard]] Range elements(std::size_t shard, Range units) const {
    const std::size_t begin = std::min(shard * length_ + units.offset / size_, count_);
    const std::size_t end = std::min(shard * length_ + units.end() / size_, count_);
    return {begin, end - begin};
  }
  [[nodiscard]] Range elements(std::size_t shard) const { return elements(shard, {0, units()}); }

 private:
  // FNV-1a, because std::hash may differ between the ranks' builds. Its low bits mix poorly.
  static std::size_t hash(std::string_view name) {
    std::uint32_t state = 0x811c9dc5;
    for (const char letter : name) state = (state ^ static_cast<unsigned char>(letter)) * 0x1000193;
    return state ^ (state >> 16);
  }

  std::size_t count_;
  std::size_t ranks_ = 1;
  std::size_t size_ = 1;
  std::size_t length_;
  std::size_t first_owner_ = 0;
};

}  // namespace gradwire
