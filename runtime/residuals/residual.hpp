// What error feedback holds back of one tensor on one rank. A tentative residual has two arrays:
// an operation reads the committed one and writes the other, and a commit swaps them.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <vector>

#include "collectives/device/port.hpp"
#include "compression/codec.hpp"
#include "gradwire/tensor.hpp"

namespace gradwire {

/// A point in training that means the same on every rank.
struct Moment {
  /// A rank that has joined misses steps, so commits are counted anew after each join.
  std::uint64_t joins = 0;
  std::uint64_t commits = 0;
  /// Whether residuals have been loaded or released since that commit.
  bool replaced = false;

  [[nodiscard]] Moment commit() const { return {joins, commits}; }
  auto operator<=>(const Moment&) const = default;
};

class Residual {
 public:
  /// Float32, in the kind of memory that the gradient last was; unset for zeros. An array is never
  /// written while a copy of this is held elsewhere, so a copy may be read with no lock.
  using Values = std::optional<TensorView>;

  explicit Residual(const gpu::Port& port) : port_(&port) {}

  /// An operation has been submitted. Until its end_use, the three changes below are only noted.
  void begin_use(bool tentative);
  /// Call it once, when the operation is certain to run.
  Feedback feedback_for(const TensorView& gradient);
  /// On a GPU it is enough that the encoding has been queued.
  void end_use(bool failed);

  /// Of the change since the last commit, `weight` takes effect.
  void commit(Moment now, float weight) { apply({Change::kCommit, now, {}, weight}); }
  void drop() { apply({Change::kDrop}); }
  void replace(Values values, Moment now) { apply({Change::kReplace, now, std::move(values)}); }

  [[nodiscard]] const Values& committed() const { return committed_; }
  /// Whether a change that belongs to `moment` still waits for its operation.
  [[nodiscard]] bool lags_behind(Moment moment) const;
  /// The committed values as they were at `moment`, or null if they are gone. The previous ones
  /// last until the next operation is encoded, which no rank does before all have submitted it.
  [[nodiscard]] const Values* at(Moment moment) const;
  /// Whether it has been zero since before `moment`, with nothing under way.
  [[nodiscard]] bool is_empty_before(Moment moment) const;

 private:
  struct Change {
    enum Kind : std::uint8_t { kCommit, kDrop, kReplace };
    Kind kind;
    Moment moment{};
    Values values{};
    float weight = 1;
  };
  enum class Use : std::uint8_t { kNone, kInPlace, kTentative };
  enum class Spare : std::uint8_t { kScrap, kPrevious, kTentative };

  void apply(Change change);
  void swap_in(Moment now);

  const gpu::Port* port_;
  Values committed_;
  Moment committed_at_;
  Values spare_;
  Spare spare_is_ = Spare::kScrap;
  Moment previous_at_;

  Use use_ = Use::kNone;
  /// Whether the operation under way has begun to write.
  bool is_written_ = false;
  /// What it reads, where that is neither array any more.
  Values source_;
  std::vector<Change> noted_;
};

}  // namespace gradwire
