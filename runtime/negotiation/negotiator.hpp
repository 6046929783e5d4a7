// Decides which operations are ready on every rank, from the merged ballots alone. Every rank sees
// the same ballots, so every rank reaches the same verdicts in the same order.
//
// A tensor that a rank describes as it did last time costs it one bit a vote. Anything else it
// announces once, in full; that throws the name out of the cache, so the other ranks announce too.
#pragma once

#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/negotiation/ballot.hpp"
#include "runtime/negotiation/riders.hpp"
#include "runtime/negotiation/tensor_cache.hpp"
#include "runtime/negotiation/waiting_room.hpp"

namespace gradwire {

struct AgreedOperation {
  /// The ranks' descriptors differ only where they may.
  [[nodiscard]] const Descriptor& descriptor() const { return versions->front().descriptor; }

  std::string name;
  std::shared_ptr<const Versions> versions;
  /// The ranks that have joined, and add nothing.
  RankSet absent;
  /// Null if this rank is absent.
  std::shared_ptr<Operation> operation;
  /// Every rank's, if they all rode in the ballots. Otherwise empty.
  Inputs inputs{};
};

struct RefusedOperation {
  std::shared_ptr<Operation> operation;
  std::exception_ptr error;
};

struct Verdicts {
  std::vector<AgreedOperation> agreed;
  std::vector<RefusedOperation> refused;
  /// Set when every rank has joined.
  std::optional<int> last_to_join;
};

/// Ranks are positions in the group; messages name them by `job_ranks`.
class Negotiator {
 public:
  /// See Riders for `riding_bytes`.
  Negotiator(const std::vector<int>& job_ranks, int rank, std::size_t riding_bytes);

  /// Names an unnamed operation after its place in the order of calls. Do it before add.
  void number(Operation& operation);
  /// Returns an error, and keeps nothing, if the operation needs a rank that has left.
  [[nodiscard]] std::exception_ptr add(const std::shared_ptr<Operation>& operation);
  void join();
  void leave();
  /// Announces all that is waiting, after which every rank knows who lacks what.
  void announce_all();

  /// Whether this rank has something to say that it has not said.
  [[nodiscard]] bool has_news() const { return has_news_; }
  [[nodiscard]] bool is_waiting() const { return !waiting_.empty(); }
  [[nodiscard]] const RankSet& left() const { return left_; }
  [[nodiscard]] const RankSet& joined() const { return joined_; }

  Ballot take_ballot();
  /// It takes the inputs out of `merged`.
  Verdicts apply(Ballot& merged);

  [[nodiscard]] std::optional<TimePoint> waiting_since() const;
  /// The announced operations and the ranks that lack each, oldest first.
  [[nodiscard]] std::vector<std::string> describe_waiting() const;
  [[nodiscard]] std::string name_ranks(const RankSet& positions) const;
  [[nodiscard]] std::vector<std::shared_ptr<Operation>> waiting() const { return waiting_.all(); }

 private:
  void announce(std::shared_ptr<Operation> operation);
  void evict(std::size_t slot);
  std::shared_ptr<Operation> take(const std::string& name, std::optional<std::size_t> slot = {});
  void judge_announced(std::vector<std::string> names, Verdicts& verdicts);
  void judge(const std::string& name, std::optional<std::size_t> slot,
             std::shared_ptr<const Versions> versions, RankSet absent, Inputs inputs,
             Verdicts& verdicts);
  void refuse_what_needs_leavers(Verdicts& verdicts);
  [[nodiscard]] std::exception_ptr error_if_needs_leavers(const std::string& name) const;
  [[nodiscard]] std::exception_ptr mismatch(const std::string& name,
                                            const Versions& versions) const;

  const std::vector<int>& job_ranks_;
  int rank_;
  RankSet everyone_;

  // The same on every rank.
  TensorCache cache_;
  std::map<std::size_t, Inputs> inputs_by_slot_;
  std::map<std::string, Announcement> announced_;
  RankSet joined_;
  RankSet left_;

  // This rank's own.
  WaitingRoom waiting_;
  Riders riders_;
  /// Every step of a model submits its tensors in the order in which they got their slots.
  std::size_t likely_slot_ = 0;
  Ballot next_;
  bool has_news_ = false;
  bool has_joined_ = false;
  std::uint64_t submitted_ = 0;
  std::uint64_t unnamed_ = 0;
};

}  // namespace gradwire
