#include "test/support/network.hpp"

#include <algorithm>

#include "gradwire/error.hpp"

namespace gradwire::test {

Network::Network(int ranks, unsigned seed, Duration longest_delay)
    : random_(seed), longest_delay_(longest_delay) {
  for (int rank = 0; rank < ranks; ++rank) endpoints_.emplace_back(*this, rank);
}

TimePoint Network::due_time() { return now_ + Duration(random_() % (longest_delay_.count() + 1)); }

void Network::advance(TimePoint now) {
  now_ = now;
  for (auto next = matches_.begin(); next != matches_.end();) {
    auto& [sends, receives] = next->second;
    for (; !sends.empty() && !receives.empty() && sends[0].due <= now;
         sends.pop_front(), receives.pop_front()) {
      if (sends[0].bytes.size() > receives[0].room.size()) throw TransportError("truncated");
      std::copy(sends[0].bytes.begin(), sends[0].bytes.end(), receives[0].room.begin());
      *receives[0].length = sends[0].bytes.size();
      --sends[0].pending->transfers;
      --receives[0].pending->transfers;
    }
    next = sends.empty() && receives.empty() ? matches_.erase(next) : std::next(next);
  }
}

void Network::Endpoint::send(int peer, int tag, ConstBytes bytes, Pending& pending) {
  ++pending.transfers;
  network_.matches_[{rank_, peer, tag}].sends.push_back({bytes, &pending, network_.due_time()});
}

void Network::Endpoint::receive(int peer, int tag, Bytes room, std::size_t& length,
                                Pending& pending) {
  ++pending.transfers;
  network_.matches_[{peer, rank_, tag}].receives.push_back({room, &length, &pending});
}

void Network::Endpoint::post(int peer, std::vector<std::byte> message) {
  const TimePoint due = last_due_[peer] = std::max(last_due_[peer], network_.due_time());
  network_.endpoints_.at(peer).letters_.emplace(due, Letter{rank_, std::move(message)});
}

void Network::Endpoint::allreduce(Bytes /*values*/, DType /*dtype*/, ReduceOp /*op*/,
                                  Pending& /*pending*/) {
  throw TransportError("the network in memory has no allreduce of its own");
}

bool Network::Endpoint::poll(const Deliver& deliver) {
  if (letters_.empty() || letters_.begin()->first > network_.now_) return false;
  const auto node = letters_.extract(letters_.begin());
  deliver(node.mapped().source, node.mapped().bytes);
  return true;
}

}  // namespace gradwire::test
