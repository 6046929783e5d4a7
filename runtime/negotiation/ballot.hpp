// What a rank brings to a negotiation vote. Merging is commutative and idempotent, so every rank
// ends a vote with the same ballot, by whatever paths the others' reached it.
#pragma once

#include <bit>
#include <compare>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "runtime/negotiation/descriptor.hpp"

namespace gradwire {

/// A run of slots of the tensor cache. Words of zeros are left out.
struct SlotWord {
  static constexpr std::size_t kSlots = 64;
  std::uint64_t index = 0;
  std::uint64_t bits = 0;
};

template <class Visit>
void for_each_slot(const std::vector<SlotWord>& words, const Visit& visit) {
  for (const SlotWord word : words) {
    for (std::uint64_t bits = word.bits; bits != 0; bits &= bits - 1) {
      visit(word.index * SlotWord::kSlots + static_cast<std::size_t>(std::countr_zero(bits)));
    }
  }
}

/// The inputs of one operation that ride in ballots, by rank. They are added up only once all are
/// there, since a merge may bring a rank's twice.
using Inputs = std::map<int, std::vector<std::byte>>;

/// The full description of a tensor that is new, or has changed.
struct Announcement {
  /// Its place in the submission order of the rank that was earliest.
  std::uint64_t order = UINT64_MAX;
  Versions versions;
  Inputs inputs{};

  void merge(const Announcement& other) {
    order = std::min(order, other.order);
    merge_versions(versions, other.versions);
    inputs.insert(other.inputs.begin(), other.inputs.end());
  }
};

/// How long a rank had waited for a vote's operations when it ended. By default, there were none.
struct Wait {
  std::uint64_t microseconds = UINT64_MAX;
  int rank = 0;
  auto operator<=>(const Wait&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm
};

struct Ballot {
  /// A rank that has joined holds nothing up, as if all its bits were set.
  bool abstains = false;
  /// The cached tensors that are ready, ascending. Merged by AND.
  std::vector<SlotWord> ready;
  /// Of cached tensors, by slot.
  std::map<std::size_t, Inputs> inputs;
  std::map<std::string, Announcement> announcements;
  /// The ranks that have joined, or left, since the last vote.
  RankSet joined;
  RankSet left;
  /// Those that have left, and whose sends and receives have ended too.
  RankSet drained;
  /// See SliceOrder::promise. The highest wins.
  std::uint64_t position = 0;
  /// The smallest wins.
  std::uint64_t slice_bytes = UINT64_MAX;
  /// The same for slices that NCCL carries; zero until this rank knows that it does.
  std::uint64_t nccl_slice_bytes = 0;
  /// In the previous vote; see StragglerWatch.
  Wait shortest_wait;

  void merge(const Ballot& other);
  void write(WireWriter& writer) const;
  static Ballot read(WireReader& reader, int group_size);
};

}  // namespace gradwire
