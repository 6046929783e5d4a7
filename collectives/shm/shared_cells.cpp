#include "collectives/shm/shared_cells.hpp"

#include <algorithm>
#include <utility>

namespace gradwire {

std::size_t SharedCells::mapping_bytes(std::size_t ranks, std::size_t cell_bytes) {
  return ranks * kCellsPerRank * (sizeof(Flag) + round_up(cell_bytes, kCacheLineBytes));
}

SharedCells::SharedCells(std::shared_ptr<void> mapping, std::vector<int> ranks,
                         std::size_t cell_bytes)
    : mapping_(std::move(mapping)),
      ranks_(std::move(ranks)),
      cell_bytes_(round_up(cell_bytes, kCacheLineBytes)) {}

bool SharedCells::is_shared_with(int rank) const {
  return std::ranges::binary_search(ranks_, rank);
}

std::size_t SharedCells::number_of(int owner, std::size_t cell) const {
  const auto index = std::ranges::lower_bound(ranks_, owner) - ranks_.begin();
  return static_cast<std::size_t>(index) * kCellsPerRank + cell;
}

SharedCells::Flag& SharedCells::flag(int owner, std::size_t cell) const {
  return static_cast<Flag*>(mapping_.get())[number_of(owner, cell)];
}

std::byte* SharedCells::bytes_of(int owner, std::size_t cell) const {
  return static_cast<std::byte*>(mapping_.get()) + mapping_bytes(ranks_.size(), 0) +
         number_of(owner, cell) * cell_bytes_;
}

std::optional<std::size_t> SharedCells::claim(int owner) {
  for (std::size_t cell = 0; cell < kCellsPerRank; ++cell) {
    std::atomic<std::uint32_t>& in_use = flag(owner, cell).in_use;
    if (in_use.load(std::memory_order_acquire) != 0) continue;
    in_use.store(1, std::memory_order_relaxed);
    return cell;
  }
  return std::nullopt;
}

std::shared_ptr<SharedCells::Hold> SharedCells::hold(int owner, std::size_t cell) const {
  return {new Hold{cell}, [mapping = mapping_, held = &flag(owner, cell)](const Hold* ended) {
            if (!ended->is_passed_on) held->in_use.store(0, std::memory_order_release);
            delete ended;
          }};
}

}  // namespace gradwire
