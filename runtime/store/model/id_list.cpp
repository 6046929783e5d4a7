#include "runtime/store/model/id_list.hpp"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "common/mix.hpp"

namespace gradwire::store {
namespace {

/// Unlike the hash that chooses an id's shard, whose high bits all ids of one shard share.
struct IdHash {
  std::size_t operator()(std::int64_t id) const {
    return mix_bits(static_cast<std::uint64_t>(id) + 0x9e3779b97f4a7c15);
  }
};

/// On small pages nearly every lookup in a large table would miss the TLB too.
template <class T>
struct HugePages {
  using value_type = T;

  HugePages() = default;
  template <class Other>
  // NOLINTNEXTLINE(google-explicit-constructor): as all allocators
  HugePages(const HugePages<Other>& /*other*/) {}

  T* allocate(std::size_t count) {
    return reinterpret_cast<T*>(allocate_bytes(count * sizeof(T)).release());
  }
  void deallocate(T* memory, std::size_t /*count*/) { FreeMemory()(memory); }
  bool operator==(const HugePages&) const = default;
};

/// The most that an id takes in the list itself.
constexpr std::size_t kBytesPerId = 80;
constexpr std::size_t kLeastGrowthBytes = std::size_t{64} << 10;
constexpr std::size_t kMostGrowthBytes = std::size_t{64} << 20;

}  // namespace

/// A map stops everything while it grows, so none grows beyond a few megabytes: it splits in two,
/// by the next bit of its ids' positions. That is extendible hashing.
class IdList::Maps {
 public:
  using Map = absl::flat_hash_map<std::int64_t, std::size_t, IdHash, std::equal_to<>,
                                  HugePages<std::pair<const std::int64_t, std::size_t>>>;

  [[nodiscard]] Map& of(std::int64_t id) const { return directory_[entry_of(id, bits_)]->map; }

  /// A map that fails to grow by itself is left broken, so it is replaced before it needs to.
  Map& with_room_for(std::int64_t id) {
    Map& map = of(id);
    if (map.size() < map.capacity() * 3 / 4) return map;
    const int bits = directory_[entry_of(id, bits_)]->bits;
    if (map.capacity() >= kMostCapacity && bits < kMostBits) {
      split(id, bits);
      return with_room_for(id);
    }
    Map larger(std::max<std::size_t>(2 * map.capacity() + 1, 31));
    larger.insert(map.begin(), map.end());
    return map = std::move(larger);
  }

 private:
  static constexpr std::size_t kMostCapacity = (std::size_t{1} << 18) - 1;
  static constexpr int kMostBits = 20;

  struct Part {
    /// Its ids' positions have so many first bits in common.
    int bits = 0;
    Map map{};
  };

  /// Ids lie twice as densely at one end as at the other, so the maps fill at different times.
  static std::size_t entry_of(std::int64_t id, int bits) {
    constexpr std::uint64_t kOne = std::uint64_t{1} << 30;
    const std::uint64_t fraction = IdHash()(id) >> 34;
    return fraction * (4 * kOne - fraction) / 3 >> (60 - bits);
  }

  void split(std::int64_t id, int bits) {
    const std::array halves{std::make_shared<Part>(Part{bits + 1, Map(kMostCapacity)}),
                            std::make_shared<Part>(Part{bits + 1, Map(kMostCapacity)})};
    for (const auto& entry : of(id)) halves[entry_of(entry.first, bits + 1) % 2]->map.insert(entry);
    if (bits == bits_) {
      std::vector<std::shared_ptr<Part>> doubled(2 * directory_.size());
      for (std::size_t i = 0; i < doubled.size(); ++i) doubled[i] = directory_[i / 2];
      directory_ = std::move(doubled);
      ++bits_;
    }
    const std::size_t half = std::size_t{1} << (bits_ - bits - 1);
    const std::size_t first = entry_of(id, bits) * 2 * half;
    for (std::size_t i = 0; i < 2 * half; ++i) directory_[first + i] = halves[i / half];
  }

  int bits_ = 0;
  std::vector<std::shared_ptr<Part>> directory_{std::make_shared<Part>()};
};

IdList::IdList() : maps_(std::make_unique<Maps>()) {}
IdList::~IdList() = default;

std::size_t IdList::find(std::int64_t id) const {
  const Maps::Map& map = maps_->of(id);
  const auto found = map.find(id);
  return found == map.end() ? kAbsent : found->second;
}

// GCC drops the call of a function that only prefetches, unless it is inlined first.
[[gnu::flatten]] std::vector<std::size_t> IdList::find(std::span<const std::int64_t> ids) const {
  constexpr std::size_t kAhead = 64;
  std::vector<std::size_t> indexes(ids.size());
  // With no lookups between them, whose branches are hard to predict, many are under way at once.
  for (std::size_t first = 0; first < ids.size(); first += kAhead) {
    const std::size_t end = std::min(first + kAhead, ids.size());
    for (std::size_t i = first; i < end; ++i) maps_->of(ids[i]).prefetch(ids[i]);
    for (std::size_t i = first; i < end; ++i) indexes[i] = find(ids[i]);
  }
  return indexes;
}

void IdList::make_room(std::span<const Column> beside) {
  const auto is_full = [&](const Column& column) { return !column.has_room_for(size() + 1); };
  if (!is_full(ids_) && !is_full(rounds_) && !(is_ordered_ && is_full(links_)) &&
      std::ranges::none_of(beside, is_full)) {
    return;
  }
  std::size_t row_bytes = kBytesPerId;
  for (const Column& column : beside) row_bytes += column.row_bytes();
  const std::size_t bytes =
      std::max(std::clamp(size() * row_bytes / 4, kLeastGrowthBytes, kMostGrowthBytes), row_bytes);
  // Other lists may be about to use what they have reserved, and the job must be able to save.
  if (available_memory_bytes() < 3 * bytes) throw AllocationFailure(bytes);
  const std::size_t rows = size() + bytes / row_bytes;
  for (const Column& column : beside) column.reserve(rows);
  ids_.reserve(rows);
  rounds_.reserve(rows);
  if (is_ordered_) links_.reserve(rows);
}

std::size_t IdList::insert(std::int64_t id, std::int64_t round, std::span<const Column> beside) {
  make_room(beside);
  const auto [entry, is_new] = maps_->with_room_for(id).try_emplace(id, size());
  const std::size_t index = entry->second;
  if (!is_new) return index;
  for (const Column& column : beside) column.resize(index + 1);
  ids_.resize(index + 1);
  rounds_.resize(index + 1);
  *ids_.integers(index) = id;
  *rounds_.integers(index) = round;
  if (is_ordered_) make_newest(index);
  return index;
}

void IdList::renew(std::size_t index, std::int64_t round) {
  *rounds_.integers(index) = round;
  if (!is_ordered_) return;
  join(links(index).older, links(index).newer);
  make_newest(index);
}

void IdList::remove(std::size_t index, std::span<const Column> beside) {
  const std::size_t last = size() - 1;
  if (is_ordered_) {
    join(links(index).older, links(index).newer);
    if (index != last) {
      const Links moved = links(last);
      join(moved.older, index);
      join(index, moved.newer);
    }
  }
  maps_->of(id(last)).at(id(last)) = index;
  maps_->of(id(index)).erase(id(index));
  for (const Column& column : beside) column.remove(index);
  ids_.remove(index);
  rounds_.remove(index);
}

void IdList::clear(std::span<const Column> beside) {
  maps_ = std::make_unique<Maps>();
  for (const Column& column : beside) column.resize(0);
  ids_.resize(0);
  rounds_.resize(0);
  oldest_ = newest_ = kAbsent;
}

void IdList::keep_order(bool ordered) {
  if (ordered && !is_ordered_) {
    links_.reserve(size());
    std::vector<std::size_t> by_age(size());
    std::iota(by_age.begin(), by_age.end(), 0);
    std::ranges::sort(by_age, {},
                      [&](std::size_t index) { return std::pair(round(index), id(index)); });
    for (const std::size_t index : by_age) make_newest(index);
  }
  if (!ordered) oldest_ = newest_ = kAbsent;
  is_ordered_ = ordered;
}

void IdList::join(std::size_t older, std::size_t newer) {
  (older == kAbsent ? oldest_ : links(older).newer) = newer;
  (newer == kAbsent ? newest_ : links(newer).older) = older;
}

void IdList::make_newest(std::size_t index) {
  join(newest_, index);
  join(index, kAbsent);
}

}  // namespace gradwire::store
