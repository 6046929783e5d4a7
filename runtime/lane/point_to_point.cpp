#include "runtime/lane/point_to_point.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <utility>

#include "collectives/device/port.hpp"
#include "runtime/timeline/timeline.hpp"

namespace gradwire {
namespace {

constexpr std::size_t kWaitsNamed = 5;
/// Four fit a message that MPI sends over TCP without a handshake.
constexpr std::size_t kFragmentBytes = 15 * 1024 + 512;

}  // namespace

Outbox& PointToPoint::outbox_to(int position) {
  JobShape pair = host_.shape();
  pair.ranks = 2;
  pair.hosts = host_.shares_host(job_rank(position)) ? 1 : 2;
  return outboxes_.try_emplace(position, host_, channel_, pair, kMark).first->second;
}

std::string PointToPoint::describe(const Message& message) const {
  return fmt::format(
      "rank {}'s {} {} with tag {}", host_.rank(), message.is_sent ? "send to" : "recv from",
      message.peer ? fmt::format("rank {}", job_rank(*message.peer)) : "any rank", message.tag);
}

void PointToPoint::submit(const std::shared_ptr<Message>& message) {
  message->id = next_id_++;
  message->last_progress = message->submitted_at = host_.now();
  pending_.emplace_hint(pending_.end(), message->id, message);
  if (message->readiness) message->hurry = [own = message.get()] { own->is_hurried = true; };
  if (message->is_sent) return offer(*message);
  open_receives_.emplace(message->tag, message->id);
  offer_open_receives(message->tag);
}

void PointToPoint::offer_open_receives(int tag) {
  for (auto first = open_receives_.lower_bound(tag);
       first != open_receives_.end() && first->first == tag; first = open_receives_.erase(first)) {
    Message& message = *pending_.at(first->second);
    if (!message.peer) {
      const auto last = unmet_.upper_bound({false, tag, INT_MAX});
      const auto offered = std::find_if(unmet_.lower_bound({false, tag, 0}), last,
                                        [](const auto& one) { return !one.second.offers.empty(); });
      if (offered == last) return;
      message.peer = std::get<2>(offered->first);
    }
    offer(message);
  }
}

void PointToPoint::offer(Message& message) {
  const int peer = message.peer.value();
  WireWriter& writer = outbox_to(peer).notice(job_rank(peer), Record::kOffer);
  writer.choice(message.is_sent);
  writer.choice(message.tag);
  writer.number(message.id);
  writer.choice(message.tensor.dtype);
  writer.number(message.tensor.count());
  message.offers_nccl = message.readiness && link_.uses_nccl() && message.tensor.bytes() > 0 &&
                        peer != fabric_.placement.rank();
  writer.choice(message.offers_nccl);
  const Route route{message.is_sent, message.tag, peer};
  unmet_[route].own.push_back(message.id);
  match(route);
}

void PointToPoint::on_message(int source, ConstBytes body) {
  const auto sender = std::ranges::find(fabric_.job_ranks, source);
  WireReader::require(sender != fabric_.job_ranks.end());
  const auto peer = static_cast<int>(sender - fabric_.job_ranks.begin());
  outbox_to(peer).read(source, body, Record::kValues, [&](Record record, WireReader& reader) {
    if (record == Record::kOffer) return on_offer(peer, reader);
    if (record == Record::kRefusal) return on_refusal(peer, reader);
    if (record == Record::kTurn) return on_turn(peer, reader);
    on_values(peer, reader);
  });
}

void PointToPoint::on_offer(int peer, WireReader& reader) {
  const bool sends_here = !reader.choice(true);
  const int tag = reader.choice(INT_MAX);
  const Route route{sends_here, tag, peer};
  Unmet& unmet = unmet_[route];
  unmet.offers.push_back(
      {reader.number(), reader.choice(DType::kBool), reader.number(), reader.choice(true)});
  match(route);
  offer_open_receives(tag);
}

void PointToPoint::match(const Route& route) {
  const auto found = unmet_.find(route);
  auto& [own, offers] = found->second;
  const int peer = std::get<2>(route);
  for (; !offers.empty() && (has_left_ || !own.empty()); offers.pop_front()) {
    if (own.empty()) {
      outbox_to(peer).notice(job_rank(peer), Record::kRefusal).number(offers.front().id);
    } else {
      meet(*pending_.at(own.front()), offers.front());
      own.pop_front();
    }
  }
  if (own.empty() && offers.empty()) unmet_.erase(found);
}

void PointToPoint::on_refusal(int peer, WireReader& reader) {
  Message& message = find(peer, reader.number());
  WireReader::require(!message.peers_id);
  const Route route{message.is_sent, message.tag, peer};
  unmet_.at(route).own.remove(message.id);
  match(route);
  end(message, std::make_exception_ptr(PeerError(fmt::format(
                   "{} has no {}: rank {} shut down or exited without calling it",
                   describe(message), message.is_sent ? "recv" : "send", job_rank(peer)))));
}

void PointToPoint::meet(Message& message, const Offer& offer) {
  const TensorView& tensor = message.tensor;
  if (offer.dtype != tensor.dtype || offer.count != tensor.count()) {
    return end(message,
               std::make_exception_ptr(MismatchError(fmt::format(
                   "{} has {} elements of {}, but the other end has {} of {}", describe(message),
                   tensor.count(), to_string(tensor.dtype), offer.count, to_string(offer.dtype)))));
  }
  message.peers_id = offer.id;
  message.last_progress = host_.now();
  if (message.offers_nccl && offer.by_nccl) {
    start_nccl(message);
  } else if (message.readiness) {
    message.on_host = host_.gpu().bound()->allocate_pinned(tensor.dtype, tensor.shape);
  }
  if (const std::uint64_t id = message.id; !advance(message)) waiting_for_gpu_.push_back(id);
}

void PointToPoint::start_nccl(Message& message) {
  const int peer = message.peer.value();
  const std::uint64_t peers_id = message.peers_id.value();
  const gpu::Sequencer::Group pair{fabric_.first_tag,
                                   1 + (message.is_sent ? fabric_.placement.rank() : peer),
                                   message.is_sent ? message.id : peers_id};
  message.by_nccl.emplace(link_, pair, [this, peer, peers_id](std::optional<std::uint64_t> stamp) {
    WireWriter& writer = outbox_to(peer).notice(job_rank(peer), Record::kTurn);
    writer.number(peers_id);
    writer.number(stamp.value_or(0));
  });
  if (!message.is_sent) return;
  host_.stats().bytes_sent += message.tensor.bytes();
  if (!host_.shares_host(job_rank(peer)))
    host_.stats().bytes_sent_between_hosts += message.tensor.bytes();
}

void PointToPoint::on_turn(int peer, WireReader& reader) {
  Message& message = find(peer, reader.number());
  const std::uint64_t stamp = reader.number();
  WireReader::require(message.by_nccl.has_value());
  message.by_nccl.value().on_word(stamp == 0 ? std::nullopt : std::optional(stamp));
  message.last_progress = host_.now();
}

bool PointToPoint::advance_by_nccl(Message& message) {
  if (!message.copied) {
    message.copied =
        message.by_nccl.value().queue(message.tensor, *message.readiness, message.is_hurried,
                                      message.is_sent, message.peer.value());
    if (!message.copied) return false;
    hand_over(message);
  }
  link_.check();
  if (!link_.context()->has_happened(message.copied)) return false;
  end(message, nullptr);
  return true;
}

void PointToPoint::hand_over(Message& message) {
  if (!message.is_sent) {
    message.result = message.tensor;
    message.sender = message.peer.value();
  }
  message.hold_up = host_.gpu().bound()->hold_up_until(message.copied);
}

bool PointToPoint::advance(Message& message) {
  if (message.by_nccl) return advance_by_nccl(message);
  const bool has_moved = message.bytes_moved == message.tensor.bytes();
  if (!message.is_sent && !has_moved) return true;
  if (!has_crossed_bus(message)) return false;
  if (has_moved) {
    end(message, nullptr);
  } else {
    send_values(message);
  }
  return true;
}

bool PointToPoint::has_crossed_bus(Message& message) {
  if (!message.readiness) {
    if (!message.is_sent && message.on_host.data != message.tensor.data) {
      copy(message.on_host, message.tensor);
    }
    return true;
  }
  gpu::Context& context = *host_.gpu().bound();
  if (!message.copied) {
    const bool queues_now = message.is_hurried && !message.is_sent;
    if (!queues_now && !message.readiness->has_come()) return false;
    message.readiness->hold_up(gpu::Queue::kIn);
    context.copy(gpu::Queue::kIn, message.is_sent ? message.tensor : message.on_host,
                 message.is_sent ? message.on_host : message.tensor);
    message.copied = context.mark(gpu::Queue::kIn);
    if (!message.is_sent) hand_over(message);
  }
  return context.has_happened(message.copied);
}

void PointToPoint::send_values(Message& message) {
  Outbox& outbox = outbox_to(message.peer.value());
  const std::size_t most = host_.pace_settings().slice_bytes.value_or(kFragmentBytes);
  const std::size_t fragments = divide_up(message.tensor.bytes(), most);
  outbox.enqueue(
      message.priority, fragments, [this, &message, &outbox, most](std::size_t /*index*/) {
        const std::size_t bytes = std::min(most, message.tensor.bytes() - message.bytes_moved);
        WireWriter& writer = outbox.fragment_to(job_rank(message.peer.value()), bytes);
        writer.choice(Record::kValues);
        writer.number(message.peers_id.value());
        writer.number(bytes);
        writer.raw(
            {static_cast<const std::byte*>(message.on_host.data) + message.bytes_moved, bytes});
        message.bytes_moved += bytes;
        message.last_progress = host_.now();
        if (message.bytes_moved == message.tensor.bytes()) end(message, nullptr);
      });
}

void PointToPoint::on_values(int peer, WireReader& reader) {
  const std::uint64_t id = reader.number();
  Message& message = find(peer, id);
  const ConstBytes values = reader.raw(reader.number(message.tensor.bytes() - message.bytes_moved));
  WireReader::require(!message.is_sent && message.peers_id && !message.by_nccl && !values.empty());
  std::memcpy(static_cast<std::byte*>(message.on_host.data) + message.bytes_moved, values.data(),
              values.size());
  message.bytes_moved += values.size();
  message.last_progress = host_.now();
  if (!advance(message)) waiting_for_gpu_.push_back(id);
}

Message& PointToPoint::find(int peer, std::uint64_t id) {
  const auto found = pending_.find(id);
  WireReader::require(found != pending_.end() && found->second->peer == peer);
  return *found->second;
}

void PointToPoint::end(Message& message, std::exception_ptr error) {
  if (Timeline* timeline = host_.timeline()) {
    timeline->record(message.is_sent ? "send" : "recv", describe(message), message.submitted_at);
  }
  if (!message.is_sent && !error && !message.hold_up) {
    message.result = std::move(message.tensor);
    message.sender = message.peer.value();
  }
  message.tensor = message.on_host = {};
  message.by_nccl.reset();
  message.hurry = nullptr;
  ++host_.stats().operations;
  const auto held = pending_.extract(message.id);
  host_.finish(message, std::move(error));
}

bool PointToPoint::step() {
  bool progressed = std::erase_if(waiting_for_gpu_,
                                  [&](std::uint64_t id) { return advance(*pending_.at(id)); }) > 0;
  for (auto& [peer, outbox] : outboxes_) progressed |= outbox.step();
  return progressed;
}

PollHint PointToPoint::poll_hint() const {
  if (!waiting_for_gpu_.empty()) return {PollHint::kWaiting, kNapOnDevice};
  PollHint poll_hint;
  if (!finished()) poll_hint.merge({PollHint::kWaiting});
  for (const auto& [peer, outbox] : outboxes_) {
    const std::optional<Duration> nap = outbox.nap();
    if (nap == Duration{}) return {PollHint::kWaiting};
    if (nap) poll_hint.merge({PollHint::kStreaming, *nap});
  }
  return poll_hint;
}

bool PointToPoint::finished() const {
  return pending_.empty() && std::ranges::all_of(outboxes_, [](const auto& entry) {
           return entry.second.is_acknowledged();
         });
}

// One that has met its other end waits only for the link, which others of its rank may be using.
std::optional<TimePoint> PointToPoint::waiting_since() const {
  std::optional<TimePoint> unmet;
  std::optional<TimePoint> moving;
  for (const auto& [id, message] : pending_) {
    if (message->peers_id) {
      moving = std::max(moving.value_or(TimePoint::min()), message->last_progress);
    } else if (!unmet) {
      unmet = message->submitted_at;
    }
  }
  for (const auto& [peer, outbox] : outboxes_) {
    if (!moving) moving = outbox.unacknowledged_since();
  }
  return unmet && moving ? std::min(unmet, moving) : unmet ? unmet : moving;
}

std::string PointToPoint::describe_wait() const {
  std::vector<std::string> clauses;
  for (const auto& [id, message] : pending_) {
    if (clauses.size() == kWaitsNamed) {
      clauses.push_back(fmt::format("and {} more", pending_.size() - kWaitsNamed));
      break;
    }
    clauses.push_back(describe(*message) + (message->peers_id  ? " is in transfer"
                                            : message->is_sent ? " waits for a recv"
                                                               : " waits for a send"));
  }
  return clauses.empty() ? "a send is in transfer" : fmt::format("{}", fmt::join(clauses, "; "));
}

void PointToPoint::refuse_open_receives() {
  for (const auto& [tag, id] : std::exchange(open_receives_, {})) {
    Message& message = *pending_.at(id);
    if (message.peer) {
      offer(message);
      continue;
    }
    end(message, std::make_exception_ptr(PeerError(
                     describe(message) + " has no send: this rank, or all others, shut down")));
  }
}

void PointToPoint::leave() {
  has_left_ = true;
  refuse_open_receives();
  for (auto next = unmet_.begin(); next != unmet_.end();) match(Route((next++)->first));
}

void PointToPoint::fail(const std::exception_ptr& error) {
  while (!pending_.empty()) end(*pending_.begin()->second, error);
}

}  // namespace gradwire
