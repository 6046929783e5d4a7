// What every rank knows about a key, and what one shard holds of it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "gradwire/store.hpp"
#include "runtime/store/model/layout.hpp"
#include "runtime/store/model/update.hpp"

namespace gradwire::store {

/// The type that a shard keeps and sums a key in.
constexpr DType master_type(DType dtype) { return is_half(dtype) ? DType::kFloat32 : dtype; }

/// Copies elements between a type and itself or its master type, either way.
void convert(DType from, const std::byte* input, DType to, std::byte* output, std::size_t count);

inline std::byte* address(const TensorView& tensor, std::size_t element = 0) {
  return static_cast<std::byte*>(tensor.data) + element * size_of(tensor.dtype);
}

/// "a float32 [2, 3] table", for messages.
std::string describe(const KeyDescription& key);

/// Never changes, so any thread may read it.
struct KeyInfo : KeyDescription {
  /// Counts keys in the order in which they were made.
  std::size_t id = 0;
  Layout layout;

  [[nodiscard]] std::size_t row_width() const {
    return shape.empty() ? 1 : element_count(std::span(shape).subspan(1));
  }
};

/// How far a key has been trained.
struct Progress {
  /// What schedules count.
  std::int64_t rounds = 0;
  /// In an asynchronous store, the pushes applied since `rounds` last grew.
  std::int64_t pushes = 0;
  /// What Adam counts: the updates that the optimizer's state has seen.
  std::int64_t updates = 0;

  bool operator==(const Progress&) const = default;
};

/// One shard's part of a key. Copies share their arrays.
struct KeyShard {
  /// Allocates the values, and leaves them unset.
  KeyShard(std::shared_ptr<const KeyInfo> key, int shard);

  /// Gives it the arrays that `optimizer` needs, reusing its own. It writes to none of them.
  void allocate_state(const std::optional<Optimizer>& optimizer);
  /// Gives the state arrays from `first` on the values that `optimizer` starts with.
  void reset_state(const Optimizer& optimizer, std::size_t first = 0);

  /// The rate of a piece's next update.
  [[nodiscard]] double rate(const Optimizer& optimizer, std::size_t position) const;
  /// Runs the optimizer on `runs` of a piece; with none, their gradients replace the values.
  void update(const std::optional<Optimizer>& optimizer, std::size_t position,
              std::span<const Run> runs, double clip_factor = 1);

  std::shared_ptr<const KeyInfo> info;
  TensorView values;
  /// In the order of state_names().
  std::vector<TensorView> state{};
  Multipliers multipliers{};
  /// For each piece. They are equal whenever no push is under way.
  std::vector<Progress> progress;
};

}  // namespace gradwire::store
