#include "runtime/store/service/server/server.hpp"

#include <algorithm>
#include <utility>

namespace gradwire::store {
namespace {

/// Nothing that another rank sends may reach outside the piece or the payload.
void check_bounds(const KeyInfo& key, const Piece& piece, const Request& request) {
  const std::size_t end = piece.first + piece.count;
  if (request.kind != PushKind::kTerm || request.verb == Verb::kSum ||
      request.verb == Verb::kStage || request.verb == Verb::kPreview) {
    WireReader::require(!request.sparse && !request.compression.enabled() && request.last &&
                        request.count == piece.count);
  }
  const bool moves_rows = pushes(request.verb) || request.verb == Verb::kPull;
  WireReader::require(request.raw_ids == key.unbounded && !(request.keep_sum && key.table));
  WireReader::require(!request.in_place || (!key.table && !request.sparse && moves_rows));
  if (request.verb == Verb::kIds) {
    WireReader::require(key.unbounded);
  } else if (key.unbounded) {
    WireReader::require(moves_rows ? request.sparse : reads_numbers(request.verb));
  } else if (!request.sparse) {
    WireReader::require(request.first >= piece.first && request.first + request.count <= end);
  } else {
    WireReader::require(!deposits(request.verb));
    WireReader::require(
        request.rows.empty() ||
        (piece.count > 0 &&
         std::cmp_greater_equal(request.rows.front(), piece.first / key.row_width()) &&
         std::cmp_less(request.rows.back(), divide_up(end, key.row_width()))));
  }
  if (request.in_place) {
    WireReader::require(request.destination.size() == request.count * size_of(key.dtype));
  }
  if (request.compression.enabled()) {
    WireReader::require(!request.sparse && master_type(key.dtype) == DType::kFloat32);
    validate(request.compression);
  } else if (writes(request.verb) && request.kind != PushKind::kStaged) {
    WireReader::require(request.payload.size() ==
                        request.elements(key, piece) * size_of(key.dtype));
  }
}

}  // namespace

Server::Server(int rank, StoreOptions options, const Roster& roster, Outbox& outbox,
               Payloads& payloads, Stats& stats)
    : rank_(rank),
      options_(options),
      roster_(roster),
      outbox_(outbox),
      payloads_(payloads),
      stats_(stats),
      tally_(outbox, roster.size()),
      occupancies_(outbox, rank, roster.size(), options.mode) {}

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
  if (request.kind == PushKind::kStaged) claim_staged(piece, worker, request);
  // A shard's first piece of a key stands for the key's round.
  const bool counts = options_.mode == StoreMode::kSync && where.position == 0 &&
                      pushes(request.verb) && request.last && !piece.queues.contains(worker);
  piece.queues[worker].append(std::move(request));
  if (counts && absent(piece, -1).late == 0) ++stats_.times_last[worker];
  advance(piece);
  if (const auto queue = piece.queues.find(worker); queue != piece.queues.end()) {
    queue->second.keep_last();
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
  while (!piece.open && enter_epoch(piece)) {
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

void Server::notify_failure(int worker, Ticket ticket, Failure failure) {
  WireWriter& writer = outbox_.notice(worker, Record::kFailed);
  writer.number(ticket);
  failure.write(writer);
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
