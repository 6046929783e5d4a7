// One order for the NCCL calls of all groups, which would deadlock if two ranks crossed them.
//
// It is Skeen's algorithm, and involves a group's members only. Each proposes a stamp for a slice
// from its own rising clock, and the highest counts. A slice has its turn once no other slice on
// this rank has, or can still get, a lower stamp. Ties go to the lower group.
#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <deque>
#include <map>
#include <utility>

namespace gradwire::gpu {

class Sequencer {
 public:
  /// A group's first tag; for a message between two of its members, also the sender's position
  /// from 1, and the sender's number for it.
  struct Group {
    int tag = 0;
    int sender = 0;
    std::uint64_t message = 0;

    auto operator<=>(const Group&) const = default;
  };

  struct Ticket {
    Group group;
    /// Until it is settled, the least that it can become.
    std::uint64_t stamp;
    bool settled = false;
  };

  /// Every member takes a group's tickets in the same order. One lasts until its end_turn.
  Ticket& propose(Group group) { return waiting_[group].emplace_back(Ticket{group, ++clock_}); }

  void settle(Ticket& ticket, std::uint64_t highest_proposed) {
    ticket = {ticket.group, highest_proposed, true};
    clock_ = std::max(clock_, highest_proposed);
  }

  [[nodiscard]] bool has_turn(const Ticket& ticket) const {
    if (!ticket.settled || &waiting_.at(ticket.group).front() != &ticket) return false;
    return std::ranges::all_of(waiting_, [&](const auto& other) {
      return std::pair(ticket.stamp, ticket.group) <=
             std::pair(other.second.front().stamp, other.first);
    });
  }

  void end_turn(Ticket ticket) {
    std::deque<Ticket>& tickets = waiting_.at(ticket.group);
    tickets.pop_front();
    if (tickets.empty()) {
      waiting_.erase(ticket.group);
      return;
    }
    // Some member will propose more than this stamp for the next, perhaps only once this slice has
    // ended and its window has room. Waiting for that with a lower bound could close a cycle.
    tickets.front().stamp = std::max(tickets.front().stamp, ticket.stamp + 1);
  }

 private:
  std::uint64_t clock_ = 0;
  std::map<Group, std::deque<Ticket>> waiting_;
};

}  // namespace gradwire::gpu
