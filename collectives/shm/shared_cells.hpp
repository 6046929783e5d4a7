// Shared memory through which a rank hands bytes to one neighbour, in no agreed order. The sender
// fills a cell of its own and names it in a message; the reader frees it, or answers in it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "common/memory.hpp"

namespace gradwire {

class SharedCells {
 public:
  static constexpr std::size_t kCellsPerRank = 32;

  static std::size_t mapping_bytes(std::size_t ranks, std::size_t cell_bytes);

  /// `mapping` is zeroed, and shared by these `ranks` of the job, in ascending order.
  SharedCells(std::shared_ptr<void> mapping, std::vector<int> ranks, std::size_t cell_bytes);

  [[nodiscard]] bool is_shared_with(int rank) const;
  [[nodiscard]] std::size_t cell_bytes() const { return cell_bytes_; }

  /// Marks one of the rank's own cells as in use. It takes the lowest, which is likely in a cache.
  std::optional<std::size_t> claim(int owner);
  [[nodiscard]] std::byte* bytes_of(int owner, std::size_t cell) const;

  /// A reader's claim on a cell. Its end frees the cell, unless that has been passed on.
  struct Hold {
    std::size_t cell = 0;
    bool is_passed_on = false;
  };
  [[nodiscard]] std::shared_ptr<Hold> hold(int owner, std::size_t cell) const;

 private:
  struct alignas(kCacheLineBytes) Flag {
    std::atomic<std::uint32_t> in_use;
  };

  [[nodiscard]] std::size_t number_of(int owner, std::size_t cell) const;
  [[nodiscard]] Flag& flag(int owner, std::size_t cell) const;

  std::shared_ptr<void> mapping_;
  std::vector<int> ranks_;
  std::size_t cell_bytes_;
};

}  // namespace gradwire
