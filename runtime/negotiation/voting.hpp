// Merges all ranks' ballots in log2(N) steps, with no leader: in step k a rank sends what it has
// merged so far to the rank 2^k ahead. Any rank may start a vote, and the others follow.
//
// Over long links a few ranks take a single step instead, in which each sends to all.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/negotiation/ballot.hpp"
#include "runtime/service.hpp"

namespace gradwire {

class Voting {
 public:
  /// Each message starts with this byte, which on_message does not get.
  static constexpr std::uint8_t kMark = 0;

  /// `job_ranks` are the group's members, and `rank` a position among them.
  Voting(ServiceHost& host, Channel channel, const std::vector<int>& job_ranks, int rank);

  void on_message(ConstBytes body);

  [[nodiscard]] int steps() const { return steps_; }
  /// Since when this rank has been in a vote.
  [[nodiscard]] std::optional<TimePoint> active_since() const { return active_since_; }
  /// Since when another rank has wanted a vote that this one has not entered.
  [[nodiscard]] std::optional<TimePoint> called_since() const { return called_since_; }

  void enter(Ballot ballot);
  /// Returns the merged ballot if the vote has ended.
  std::optional<Ballot> advance();

 private:
  struct Arrival {
    std::uint64_t vote;
    int step;
    Ballot ballot;
  };

  void send(std::uint64_t vote, int step, const Ballot* ballot);
  void call_others(std::uint64_t vote, int below_step);

  ServiceHost& host_;
  Channel channel_;
  const std::vector<int>& job_ranks_;
  int rank_;
  /// The ranks that it sends to in a step.
  int fan_;
  int steps_;

  std::uint64_t vote_ = 0;
  int step_ = 0;
  int heard_in_step_ = 0;
  Ballot merged_;
  std::optional<TimePoint> active_since_;
  std::optional<TimePoint> called_since_;
  /// A peer is at most one vote ahead, so this is short.
  std::vector<Arrival> arrivals_;

  std::optional<std::uint64_t> newest_wanted_vote_;
  std::uint64_t called_vote_ = 0;
  int called_below_step_ = 1;
};

}  // namespace gradwire
