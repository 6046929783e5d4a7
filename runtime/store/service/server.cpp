#include "runtime/store/service/server.hpp"

#include <algorithm>
#include <limits>

#include "runtime/store/service/plan.hpp"

namespace gradwire::store {
namespace {

/// Calls visit(offset in the shard's arrays, count) for each run that a request addresses.
template <class Visit>
void for_each_run(const KeyInfo& key, const Piece& piece, const Request& request, Visit visit) {
  if (!request.sparse) return visit(piece.offset + request.first - piece.first, request.count);
  const std::size_t width = key.row_width();
  for (const std::size_t row : request.rows) {
    const RowSpan span(piece, width, row);
    visit(piece.offset + span.first - piece.first, span.count);
  }
}

std::size_t elements_in(const KeyInfo& key, const Piece& piece, const Request& request) {
  std::size_t elements = 0;
  for_each_run(key, piece, request, [&](std::size_t, std::size_t count) { elements += count; });
  return elements;
}

/// Nothing that another rank sends may reach outside the piece or the payload.
void check_bounds(const KeyInfo& key, const Piece& piece, const Request& request) {
  const std::size_t end = piece.first + piece.count;
  if (request.kind != PushKind::kTerm || request.verb == Verb::kSum ||
      request.verb == Verb::kStage || request.verb == Verb::kPreview) {
    WireReader::require(!request.sparse && !request.compression.enabled() && request.last &&
                        request.count == piece.count);
  }
  if (!request.sparse) {
    WireReader::require(request.first >= piece.first && request.first + request.count <= end);
  } else {
    WireReader::require(!deposits(request.verb));
    WireReader::require(request.rows.empty() ||
                        (piece.count > 0 && request.rows.front() >= piece.first / key.row_width() &&
                         request.rows.back() < divide_up(end, key.row_width())));
  }
  if (request.compression.enabled()) {
    WireReader::require(!request.sparse && master_type(key.dtype) == DType::kFloat32);
    validate(request.compression);
  } else if (writes(request.verb) && request.kind != PushKind::kStaged) {
    WireReader::require(request.payload.size() ==
                        elements_in(key, piece, request) * size_of(key.dtype));
  }
}

void write_values(const KeyShard& key_shard, const Piece& piece, const Request& request,
                  WireWriter& writer) {
  const DType dtype = key_shard.info->dtype;
  if (request.sparse) {
    // Asking for all the rows first lets their cache misses overlap.
    for_each_run(*key_shard.info, piece, request, [&](std::size_t offset, std::size_t) {
      __builtin_prefetch(address(key_shard.values, offset));
    });
  }
  for_each_run(*key_shard.info, piece, request, [&](std::size_t offset, std::size_t count) {
    const std::byte* values = address(key_shard.values, offset);
    if (dtype == key_shard.values.dtype) return writer.raw({values, count * size_of(dtype)});
    convert(key_shard.values.dtype, values, dtype, writer.extend(count * size_of(dtype)).data(),
            count);
  });
}

}  // namespace

Server::Server(int rank, StoreOptions options, const Roster& roster, Outbox& outbox, Stats& stats)
    : rank_(rank),
      options_(options),
      roster_(roster),
      outbox_(outbox),
      stats_(stats),
      tally_(outbox, roster.size()) {}

void Server::install(KeyShard key_shard) {
  if (const std::size_t id = key_shard.info->id; id < keys_.size()) {
    keys_[id].key_shard = std::move(key_shard);
    return;
  }
  std::vector<ServedPiece> pieces(key_shard.progress.size());
  keys_.push_back({std::move(key_shard), std::move(pieces)});
}

void Server::truncate(std::size_t id) {
  while (keys_.size() > id) keys_.pop_back();
}

void Server::on_request(int worker, Request request) {
  WireReader::require(request.key < keys_.size());
  ServedKey& key = keys_[request.key];
  const KeyInfo& info = *key.key_shard.info;
  WireReader::require(request.piece < info.layout.piece_count());
  const Piece where = info.layout.piece(request.piece);
  WireReader::require(where.shard == rank_);
  check_bounds(info, where, request);

  ServedPiece& piece = key.pieces[where.position];
  piece.key = &key;
  piece.where = where;
  if (deposits(request.verb)) return deposit(piece, worker, request);
  WireReader::require(request.verb != Verb::kPreview || options_.mode == StoreMode::kSync);
  SharedBytes storage =
      request.kind == PushKind::kStaged ? claim_staged(piece, worker, request) : nullptr;
  // A shard's first piece of a key stands for the key's round.
  const bool counts = options_.mode == StoreMode::kSync && where.position == 0 &&
                      pushes(request.verb) && request.last && !piece.queues.contains(worker);
  piece.queues[worker].append(std::move(request), std::move(storage));
  if (counts && absent(piece, -1).late == 0) ++stats_.times_last[worker];
  advance(piece);
  if (const auto queue = piece.queues.find(worker); queue != piece.queues.end()) {
    queue->second.keep_last();
  }
}

void Server::on_norm(const CallNorm& result) {
  auto waiting = awaiting_norm_.extract(result.call);
  if (waiting.empty()) return;
  for (ServedPiece* piece : waiting.mapped()) {
    const RoundSum sum = *std::exchange(piece->clipping, std::nullopt);
    if (result.norm) {
      // The formula of torch.nn.utils.clip_grad_norm_. This order of min lets a NaN through.
      const double most = optimizer_->clip_norm.value_or(std::numeric_limits<double>::infinity());
      update(*piece, sum, std::min(most / (*result.norm * optimizer_->rescale_grad + 1e-6), 1.0));
      release_pushes(*piece, std::nullopt);
    } else {
      release_pushes(*piece, Failure{Failure::kCallsDiffer});
    }
    advance(*piece);
  }
}

void Server::on_roster_change() {
  for (ServedKey& key : keys_) {
    for (ServedPiece& piece : key.pieces) advance(piece);
  }
}

std::map<std::size_t, RankSet> Server::holdups(int worker) const {
  std::map<std::size_t, RankSet> found;
  for (const ServedKey& key : keys_) {
    for (const ServedPiece& piece : key.pieces) {
      if (!piece.queues.contains(worker)) continue;
      for (int other = 0; other < roster_.size(); ++other) {
        if (other != worker && holds_up(piece, other, worker)) {
          found[key.key_shard.info->id].insert(other);
        }
      }
    }
  }
  return found;
}

void Server::advance(ServedPiece& piece) {
  while (!piece.clipping && enter_epoch(piece)) {
    answer_previews(piece);
    start_replies(piece);
    if (!(options_.mode == StoreMode::kSync ? run_round(piece) : run_first_push(piece))) return;
  }
}

/// Moves on to the oldest epoch that is asked for, unless an older request may still arrive.
bool Server::enter_epoch(ServedPiece& piece) const {
  if (piece.queues.empty()) return false;
  std::uint64_t epoch = UINT64_MAX;
  for (const auto& [worker, queue] : piece.queues) epoch = std::min(epoch, queue.head().epoch);
  if (epoch > roster_.oldest_epoch()) return false;
  if (options_.staleness && (epoch != piece.epoch || piece.pushes.empty())) {
    piece.pushes.assign(roster_.size(), 0);
  }
  piece.epoch = epoch;
  return true;
}

void Server::start_replies(ServedPiece& piece) {
  for (auto& [worker, queue] : piece.queues) {
    if (!queue.has_read() || queue.head().epoch != piece.epoch) continue;
    if (options_.staleness && queue.head().verb == Verb::kPull) {
      const Absent slow = absent(piece, worker);
      if (slow.lost) {
        notify_failure(worker, queue.head().ticket, {Failure::kWorkerLost, *slow.lost});
      } else if (slow.late > 0) {
        continue;
      }
    }
    queue.begin_reply();
    outbox_.enqueue(queue.head().priority, 1,
                    [this, &piece, to = worker](std::size_t) { reply(piece, to); });
  }
}

void Server::reply(ServedPiece& piece, int worker) {
  const KeyShard& key_shard = piece.key->key_shard;
  RequestQueue& queue = piece.queues.at(worker);
  const Request& request = queue.head();
  const bool number = reads_number(request.verb);
  const std::size_t bytes =
      number ? sizeof(double)
             : elements_in(*key_shard.info, piece.where, request) * size_of(key_shard.info->dtype);

  WireWriter& writer = outbox_.fragment_to(worker, bytes);
  writer.choice(Record::kReply);
  writer.number(request.ticket);
  writer.number(request.fragment);
  begin_payload(writer, bytes);
  if (number) {
    writer.fixed(number_for(piece, request.verb));
  } else if (request.verb == Verb::kPreview) {
    writer.raw(request.payload);
  } else if (request.verb == Verb::kSum) {
    writer.raw(*(piece.kept_sum ? piece.kept_sum : as_reply(piece, {})));
  } else {
    write_values(key_shard, piece.where, request, writer);
  }
  queue.pop_read();
  if (queue.empty()) piece.queues.erase(worker);
  advance(piece);
}

double Server::number_for(const ServedPiece& piece, Verb verb) const {
  if (verb == Verb::kRate) {
    return optimizer_ ? piece.key->key_shard.rate(*optimizer_, piece.where.position) : 0.0;
  }
  return static_cast<double>(std::ranges::count_if(piece.queues, [&](const auto& entry) {
    return entry.second.has_push() && entry.second.head().epoch == piece.epoch;
  }));
}

bool Server::run_round(ServedPiece& piece) {
  const Absent missing = absent(piece, -1);
  if (missing.late > 0 && !missing.lost) return false;
  for (const auto& [worker, queue] : piece.queues) {
    if (queue.has_push() && queue.head().epoch == piece.epoch) piece.pushers.push_back(worker);
  }
  if (piece.pushers.empty()) return false;
  if (missing.lost) {
    release_pushes(piece, Failure{Failure::kWorkerLost, *missing.lost});
    return true;
  }

  const PushCall call = piece.queues.at(piece.pushers.front()).head().call;
  for (const int worker : piece.pushers) {
    if (!clips() || piece.queues.at(worker).head().call.id == call.id) continue;
    release_pushes(piece, Failure{Failure::kCallsDiffer, worker});
    return true;
  }
  if (clips() && call.id != 0) {
    piece.clipping = sum_pushes(piece, false);
    tally_.report(call, sum_of_squares(piece.key->key_shard.values.dtype, piece.clipping->runs));
    awaiting_norm_[call.id].push_back(&piece);
    return false;
  }
  update(piece, sum_pushes(piece, true), 1);
  release_pushes(piece, std::nullopt);
  return true;
}

bool Server::run_first_push(ServedPiece& piece) {
  const auto ready = std::find_if(piece.queues.begin(), piece.queues.end(), [&](const auto& entry) {
    return entry.second.has_push() && entry.second.head().epoch == piece.epoch;
  });
  if (ready == piece.queues.end()) return false;
  piece.pushers = {ready->first};
  if (options_.staleness) ++piece.pushes[ready->first];
  update(piece, sum_pushes(piece, true), 1);
  release_pushes(piece, std::nullopt);
  return true;
}

RoundSum Server::sum_pushes(const ServedPiece& piece, bool may_borrow) {
  std::vector<const Request*> fragments;
  for (const int worker : piece.pushers) piece.queues.at(worker).list_push(fragments);
  const auto whole = std::ranges::find(fragments, PushKind::kSum, &Request::kind);
  if (whole != fragments.end()) fragments = {*whole};
  return sum_round(*piece.key->key_shard.info, piece.where, fragments, may_borrow);
}

void Server::update(ServedPiece& piece, const RoundSum& sum, double clip_factor) {
  apply_overwrites(piece);
  const auto keeps = [&](int worker) { return piece.queues.at(worker).head().keep_sum; };
  piece.kept_sum = std::ranges::any_of(piece.pushers, keeps) ? as_reply(piece, sum) : nullptr;
  KeyShard& key_shard = piece.key->key_shard;
  const auto abstains = [&](int worker) { return piece.queues.at(worker).head().abstains; };
  if (!std::ranges::all_of(piece.pushers, abstains)) {
    key_shard.update(optimizer_, piece.where.position, sum.runs, clip_factor);
  }
  Progress& progress = key_shard.progress[piece.where.position];
  if (options_.mode == StoreMode::kSync || ++progress.pushes >= roster_.size()) {
    ++progress.rounds;
    progress.pushes = 0;
  }
}

void Server::release_pushes(ServedPiece& piece, std::optional<Failure> failure) {
  for (const int worker : piece.pushers) {
    RequestQueue& queue = piece.queues.at(worker);
    const Request& push = queue.head();
    if (failure) {
      // The other pieces of its call must not wait for this one's share of the norm.
      if (push.call.id != 0) tally_.report(push.call, std::nullopt);
      notify_failure(worker, push.ticket, *failure);
    }
    outbox_.notice(worker, Record::kApplied).number(push.ticket);
    queue.pop_push();
    if (queue.empty()) piece.queues.erase(worker);
  }
  piece.pushers.clear();
}

void Server::notify_failure(int worker, Ticket ticket, Failure failure) {
  WireWriter& writer = outbox_.notice(worker, Record::kFailed);
  writer.number(ticket);
  writer.choice(failure.cause);
  writer.signed_number(failure.rank);
}

bool Server::takes_part(const ServedPiece& piece, int worker) const {
  const auto queue = piece.queues.find(worker);
  if (queue != piece.queues.end()) return queue->second.head().epoch <= piece.epoch;
  return !roster_[worker].excused(piece.epoch);
}

bool Server::holds_up(const ServedPiece& piece, int worker, int reader) const {
  if (!takes_part(piece, worker)) return false;
  if (options_.mode == StoreMode::kAsync) {
    return !piece.pushes.empty() &&
           piece.pushes[reader] - piece.pushes[worker] > *options_.staleness;
  }
  const auto queue = piece.queues.find(worker);
  if (queue == piece.queues.end()) return true;
  const bool both_preview =
      reader >= 0 && queue->second.has_preview() && piece.queues.at(reader).has_preview();
  return !queue->second.has_push() && !both_preview;
}

Server::Absent Server::absent(const ServedPiece& piece, int reader) const {
  Absent found;
  for (int worker = 0; worker < roster_.size(); ++worker) {
    if (!holds_up(piece, worker, reader)) continue;
    ++found.late;
    if (roster_[worker].state == WorkerState::kLost && !piece.queues.contains(worker)) {
      found.lost = worker;
    }
  }
  return found;
}

}  // namespace gradwire::store
