#include "collectives/device/link.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <utility>

#include "collectives/algorithms/movement.hpp"
#include "common/wire.hpp"
#include "gradwire/error.hpp"

namespace gradwire::gpu {
namespace {

using Text = std::array<char, 256>;

/// What each member tells the others.
struct Offer {
  Text identity{};
  Text problem{};
  NcclId id{};
};

Text to_text(const std::string& words) {
  Text text{};
  words.copy(text.data(), text.size() - 1);
  return text;
}

std::string from_text(const Text& text) { return {text.begin(), std::ranges::find(text, '\0')}; }

Text failure_to_start(const TransportError& error) {
  return to_text(std::string("could not start NCCL: ") + error.what());
}

Offer make_offer(Context* context, bool is_first) {
  if (context == nullptr) return {.problem = to_text("has joined before its first GPU tensor")};
  Backend& backend = context->backend();
  Offer offer{to_text(backend.identity()),
              to_text(has_foreign_nccl() ? "also uses PyTorch's NCCL backend, which could deadlock "
                                           "with gradwire's NCCL calls"
                                         : backend.nccl_problem())};
  try {
    if (is_first && offer.problem[0] == '\0') offer.id = backend.new_nccl_id();
  } catch (const TransportError& error) {
    offer.problem = failure_to_start(error);
  }
  return offer;
}

std::string obstacle_to_nccl(std::span<const Offer> offers, const std::vector<int>& job_ranks) {
  std::map<Text, int> rank_on;
  for (std::size_t i = 0; i < offers.size(); ++i) {
    if (const std::string problem = from_text(offers[i].problem); !problem.empty()) {
      return fmt::format("rank {} {}", job_ranks[i], problem);
    }
    const auto [first, is_new] = rank_on.emplace(offers[i].identity, job_ranks[i]);
    if (!is_new) return fmt::format("ranks {} and {} share a GPU", first->second, job_ranks[i]);
  }
  return {};
}

// After step s a rank has heard of the 2^s before it.
Task find_highest(Exchange& exchange, std::uint64_t& value) {
  const Topology& placement = exchange.fabric().placement;
  const int size = placement.size();
  for (int distance = 1; distance < size; distance *= 2) {
    exchange.send((placement.rank() + distance) % size, Phase::kToProxy,
                  exchange.sendable(std::as_bytes(std::span(&value, 1)), /*owned=*/false));
    const Incoming& theirs = exchange.receive((placement.rank() + size - distance) % size,
                                              Phase::kToProxy, exchange.scratch(sizeof value));
    co_await exchange.transfers();
    value = std::max(value, WireReader(theirs.bytes()).fixed<std::uint64_t>());
  }
}

}  // namespace

Link::Link(Port& port, Route wanted, Report report)
    : port_(port), wanted_(wanted), report_(std::move(report)) {}

Task Link::open(Exchange& exchange) {
  if (!std::exchange(deciding_, true)) co_await decide(exchange);
  co_await exchange.until([this] { return route_ != Route::kAuto; });
}

Task Link::decide(Exchange& exchange) {
  const Fabric& fabric = exchange.fabric();
  const auto me = static_cast<std::size_t>(fabric.placement.rank());
  context_ = port_.bound();
  std::string obstacle = "GRADWIRE_GPU_ROUTE asks for it";
  const std::size_t size = fabric.job_ranks.size();
  const std::span offers(reinterpret_cast<Offer*>(exchange.scratch(size * sizeof(Offer)).data()),
                         size);
  if (wanted_ != Route::kStaged) {
    offers[me] = make_offer(context_.get(), me == 0);
    std::vector<Region> all;
    for (Offer& offer : offers)
      all.push_back({reinterpret_cast<std::byte*>(&offer), sizeof offer, true});
    const Region own = all[me];
    co_await allgather(exchange, own, std::move(all));
    obstacle = obstacle_to_nccl(offers, fabric.job_ranks);
  }
  if (obstacle.empty()) co_await start_nccl(exchange, offers[0].id, obstacle);
  if (!obstacle.empty() && wanted_ == Route::kNccl) {
    throw TransportError("GRADWIRE_GPU_ROUTE asks for NCCL, but " + obstacle);
  }
  route_ = obstacle.empty() ? Route::kNccl : Route::kStaged;
  status_ = obstacle.empty() ? "NCCL" : "staged through pinned memory and MPI, because " + obstacle;
  report_(status_, route_ == Route::kStaged && wanted_ == Route::kAuto);
}

Task Link::start_nccl(Exchange& exchange, NcclId id, std::string& obstacle) {
  // Starting a communicator waits for the other members too, so it needs its place in the order.
  co_await take_turn(exchange);
  const Fabric& fabric = exchange.fabric();
  const int me = fabric.placement.rank();
  const int size = fabric.placement.size();
  const std::span problems(
      reinterpret_cast<Text*>(exchange.scratch(fabric.job_ranks.size() * sizeof(Text)).data()),
      fabric.job_ranks.size());
  Text& own = problems[static_cast<std::size_t>(me)] = {};
  std::vector<const Incoming*> heard;
  for (int peer = 0; peer < size; ++peer) {
    const Bytes room = std::as_writable_bytes(problems.subspan(static_cast<std::size_t>(peer), 1));
    if (peer != me) heard.push_back(&exchange.receive(peer, Phase::kFromProxy, room));
  }

  // When one member's start fails, the others' may never end: they stop once they have heard.
  std::unique_ptr<NcclCommunicator> starting;
  const auto has_outcome = [&] {
    try {
      if (!starting) starting = context_->backend().start_nccl({id, me, size});
      return starting->ready() || std::ranges::any_of(heard, [](const Incoming* problem) {
               return problem->length > 0 && problem->room[0] != std::byte{0};
             });
    } catch (const TransportError& error) {
      own = failure_to_start(error);
      return true;
    }
  };
  co_await exchange.until(has_outcome);
  for (int peer = 0; peer < size; ++peer) {
    if (peer != me) exchange.send(peer, Phase::kFromProxy, std::as_bytes(std::span(own)));
  }
  co_await exchange.transfers();
  end_turn();

  const auto failed = std::ranges::find_if(problems, [](const Text& text) { return text[0]; });
  if (failed == problems.end()) {
    communicator_ = std::move(starting);
    co_return;
  }
  if (starting) starting->abort();
  obstacle = fmt::format("rank {} {}",
                         fabric.job_ranks[static_cast<std::size_t>(failed - problems.begin())],
                         from_text(*failed));
}

Task Link::take_turn(Exchange& exchange) {
  Sequencer& sequencer = context_->sequencer();
  Sequencer::Ticket& ticket = sequencer.propose({exchange.fabric().first_tag});
  std::uint64_t stamp = ticket.stamp;
  co_await find_highest(exchange, stamp);
  sequencer.settle(ticket, stamp);
  co_await exchange.until([&] { return sequencer.has_turn(ticket); });
  turn_ = ticket;
}

Task Link::issue(Exchange& exchange, std::vector<NcclCall> calls) {
  std::erase_if(calls, [](const NcclCall& call) { return call.count == 0; });
  if (calls.empty()) co_return;
  const Topology& placement = exchange.fabric().placement;
  const auto size = static_cast<std::size_t>(placement.size());
  const auto hosts = static_cast<std::size_t>(placement.hosts());
  Traffic& traffic = exchange.traffic();
  for (const NcclCall& call : calls) {
    const std::size_t bytes = call.count * size_of(call.dtype);
    if (call.kind == NcclCall::kSend) {
      traffic.sent_bytes += bytes;
      if (!placement.is_neighbour(call.peer)) traffic.link_sent_bytes += bytes;
    } else if (call.kind != NcclCall::kReceive) {
      // NCCL does not say what a collective sends, so count a rank's share of the least it can.
      const std::size_t share = call.kind == NcclCall::kAllreduce   ? 2 * bytes / size
                                : call.kind == NcclCall::kBroadcast ? bytes / size
                                                                    : bytes;
      traffic.sent_bytes += share * (size - 1);
      traffic.link_sent_bytes += share * (hosts - 1);
    }
  }
  communicator_->issue(calls);
  co_await exchange.until([this] { return communicator_->ready(); });
}

void Link::end_turn() { context_->sequencer().end_turn(turn_); }

void Link::check() {
  if (communicator_) std::ignore = communicator_->ready();
}

void Link::close() {
  if (communicator_) communicator_->close();
}

}  // namespace gradwire::gpu
