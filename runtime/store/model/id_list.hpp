// Gives 64-bit ids the indexes 0, 1, 2, ... of some columns, with no gaps, and knows the round in
// which each was last pushed. No call costs in proportion to its size, except keep_order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "runtime/store/model/column.hpp"

namespace gradwire::store {

/// `beside`, in every call, are the columns that the indexes address. They follow each change.
class IdList {
 public:
  static constexpr std::size_t kAbsent = SIZE_MAX;

  IdList();
  ~IdList();
  IdList(const IdList&) = delete;
  IdList& operator=(const IdList&) = delete;

  [[nodiscard]] std::size_t size() const { return ids_.rows(); }
  [[nodiscard]] std::size_t find(std::int64_t id) const;
  /// Much faster than one at a time, since the cache misses overlap.
  [[nodiscard]] std::vector<std::size_t> find(std::span<const std::int64_t> ids) const;

  [[nodiscard]] std::int64_t id(std::size_t index) const { return *ids_.integers(index); }
  [[nodiscard]] std::int64_t round(std::size_t index) const { return *rounds_.integers(index); }
  [[nodiscard]] const Column& ids() const { return ids_; }
  [[nodiscard]] const Column& rounds() const { return rounds_; }

  /// Returns the id's index: the last, unless it had one. Changes nothing if memory runs out.
  std::size_t insert(std::int64_t id, std::int64_t round, std::span<const Column> beside);
  void renew(std::size_t index, std::int64_t round);
  /// The last id takes its index, so an id only ever moves down.
  void remove(std::size_t index, std::span<const Column> beside);
  void clear(std::span<const Column> beside);

  /// Whether to keep them by age: sorted by round and id now, and then as inserted and renewed.
  void keep_order(bool ordered);
  /// In that order. Both give kAbsent at the end.
  [[nodiscard]] std::size_t oldest() const { return oldest_; }
  [[nodiscard]] std::size_t newer(std::size_t index) const { return links(index).newer; }

 private:
  class Maps;
  struct Links {
    std::size_t older;
    std::size_t newer;
  };

  void make_room(std::span<const Column> beside);
  [[nodiscard]] Links& links(std::size_t index) const {
    return *reinterpret_cast<Links*>(links_.row(index));
  }
  /// Makes the two neighbours. Either may be kAbsent.
  void join(std::size_t older, std::size_t newer);
  void make_newest(std::size_t index);

  std::unique_ptr<Maps> maps_;
  Column ids_{DType::kInt64, 0};
  Column rounds_{DType::kInt64, 0};
  /// Only its room counts, and only if `is_ordered_`.
  Column links_{DType::kInt64, 0, 2};
  bool is_ordered_ = false;
  std::size_t oldest_ = kAbsent;
  std::size_t newest_ = kAbsent;
};

}  // namespace gradwire::store
