#include "test/support/network.hpp"

#include <algorithm>

#include "gradwire/error.hpp"
#include "test/support/allocations.hpp"

namespace gradwire::test {

Network::Network(int ranks, std::unique_ptr<Links> links) : links_(std::move(links)) {
  for (int rank = 0; rank < ranks; ++rank) endpoints_.emplace_back(*this, rank);
}

Network::Network(int ranks, unsigned seed, Duration longest_delay)
    : Network(ranks, std::make_unique<RandomLinks>(seed, longest_delay)) {
  if (seed % 2 == 1) max_tag_ = 32767;
}

std::uint64_t Network::key_of(int source, int destination, int tag) {
  return (std::uint64_t(source) << 44) | (std::uint64_t(destination) << 24) | (tag - kMail);
}

void Network::launch(Send send) {
  const Packet packet = send.packet;
  ++endpoints_[packet.source].sent;
  Match& match = matches_[key_of(packet.source, packet.destination, send.tag)];
  move_on(match.sends.emplace_back(std::move(send)), now_);
}

void Network::move_on(Send& send, TimePoint now) {
  if (const auto end = links_->next_hop(send.packet, now)) {
    ++send.packet.hops_done;
    return hops_.push({*end, hops_begun_++, &send});
  }
  send.arrived = true;
  pair_up(key_of(send.packet.source, send.packet.destination, send.tag));
}

void Network::advance(TimePoint now) {
  now_ = now;
  while (!hops_.empty() && hops_.top().end <= now) {
    const Hop hop = hops_.top();
    hops_.pop();
    move_on(*hop.send, hop.end);
  }
}

void Network::pair_up(std::uint64_t key) {
  const auto match = matches_.find(key);
  auto& [sends, receives] = match->second;
  while (!sends.empty() && sends.front().arrived) {
    const Send& send = sends.front();
    if (send.tag != kMail && receives.empty()) break;
    Endpoint& destination = endpoints_.at(send.packet.destination);
    destination.has_news = true;
    ++destination.heard[send.packet.source];
    if (send.tag == kMail) {
      destination.letters.splice(destination.letters.end(), sends, sends.begin());
      continue;
    }
    const Receive& receive = receives.front();
    if (send.bytes.size() > receive.room.size()) throw TransportError("truncated");
    if (carries_payloads_) std::copy(send.bytes.begin(), send.bytes.end(), receive.room.begin());
    *receive.length = send.bytes.size();
    --send.pending->transfers;
    --receive.pending->transfers;
    endpoints_[send.packet.source].has_news = true;
    sends.pop_front();
    receives.pop_front();
  }
  if (sends.empty() && receives.empty()) matches_.erase(match);
}

void Network::Endpoint::send(int peer, int tag, ConstBytes bytes, Pending& pending) {
  const Allocating by_test(kNoRank);
  ++pending.transfers;
  network.launch({{id, peer, bytes.size()}, tag, bytes, &pending});
}

void Network::Endpoint::receive(int peer, int tag, Bytes room, std::size_t& length,
                                Pending& pending) {
  const Allocating by_test(kNoRank);
  ++pending.transfers;
  const std::uint64_t key = key_of(peer, id, tag);
  network.matches_[key].receives.push_back({room, &length, &pending});
  network.pair_up(key);
}

void Network::Endpoint::post(int peer, std::vector<std::byte> message) {
  const Allocating by_test(kNoRank);
  const Packet packet{id, peer, message.size()};
  network.launch({.packet = packet, .letter = std::move(message)});
}

void Network::Endpoint::allreduce(Bytes /*values*/, DType /*dtype*/, ReduceOp /*op*/,
                                  Pending& /*pending*/) {
  throw TransportError("the network in memory has no allreduce of its own");
}

bool Network::Endpoint::poll(const Deliver& deliver) {
  if (letters.empty()) return false;
  const Send first = std::move(letters.front());
  letters.pop_front();
  deliver(first.packet.source, first.letter);
  return true;
}

}  // namespace gradwire::test
