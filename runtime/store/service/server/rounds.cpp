// How a shard runs a piece's round: it sums the pushes, waits for the other shards if clip_norm or
// max_rows needs them, updates, and lets the pushes go.
#include <algorithm>
#include <limits>

#include "runtime/store/service/server/server.hpp"

namespace gradwire::store {
namespace {

std::optional<std::size_t> max_rows_of(const KeyShard& key_shard) {
  if (!key_shard.unbounded) return std::nullopt;
  return key_shard.unbounded->limits().max_rows;
}

}  // namespace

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

  const KeyShard& key_shard = piece.key->key_shard;
  const PushCall call = piece.queues.at(piece.pushers.front()).head().call;
  for (const int worker : piece.pushers) {
    if (!key_shard.clips() || piece.queues.at(worker).head().call.id == call.id) continue;
    release_pushes(piece, Failure{Failure::kCallsDiffer, worker});
    return true;
  }
  if (!key_shard.clips() || call.id == 0) return run_unclipped(piece);
  piece.open = std::make_unique<OpenRound>(OpenRound{sum_pushes(piece, false)});
  const double rescale = key_shard.optimizer->rescale_grad;
  tally_.report(
      call, sum_of_squares(key_shard.values().dtype(), piece.open->sum.runs) * rescale * rescale);
  awaiting_norm_[call.id].push_back(&piece);
  return false;
}

bool Server::run_first_push(ServedPiece& piece) {
  const auto ready = std::find_if(piece.queues.begin(), piece.queues.end(), [&](const auto& entry) {
    return entry.second.has_push() && entry.second.head().epoch == piece.epoch;
  });
  if (ready == piece.queues.end()) return false;
  piece.pushers = {ready->first};
  if (options_.staleness) ++piece.pushes[ready->first];
  return run_unclipped(piece);
}

bool Server::run_unclipped(ServedPiece& piece) {
  const KeyShard& key_shard = piece.key->key_shard;
  const bool waits = max_rows_of(key_shard).has_value();
  // With no optimizer the sum replaces the values, so it can be made where they are.
  const bool replaces = !key_shard.optimizer && piece.overwrites.empty();
  return find_rows(
      piece, {sum_pushes(piece, /*may_borrow=*/!waits,
                         replaces ? key_shard.values().element(piece.where.offset) : nullptr)});
}

void Server::on_norm(const CallNorm& result) {
  auto waiting = awaiting_norm_.extract(result.call);
  if (waiting.empty()) return;
  for (ServedPiece* piece : waiting.mapped()) {
    const std::unique_ptr<OpenRound> round = std::move(piece->open);
    if (result.norm) {
      // The formula of torch.nn.utils.clip_grad_norm_. This order of min lets a NaN through.
      const double most = piece->key->key_shard.optimizer->clip_norm.value_or(
          std::numeric_limits<double>::infinity());
      round->clip_factor = std::min(most / (*result.norm + 1e-6), 1.0);
      find_rows(*piece, std::move(*round));
    } else {
      release_pushes(*piece, Failure{Failure::kCallsDiffer});
    }
    advance(*piece);
  }
}

bool Server::find_rows(ServedPiece& piece, OpenRound round) {
  const KeyShard& key_shard = piece.key->key_shard;
  if (key_shard.unbounded) round.rows = key_shard.unbounded->locate(std::move(round.sum.ids));
  const std::optional<std::size_t> max_rows = max_rows_of(key_shard);
  if (!max_rows) {
    end_round(piece, round, 0);
    return true;
  }
  const std::size_t oldest =
      key_shard.unbounded->oldest_needed(round.rows, occupancies_.share_of(*max_rows));
  piece.open = std::make_unique<OpenRound>(std::move(round));
  report_occupancy(piece, oldest);
  return false;
}

void Server::report_occupancy(ServedPiece& piece, std::size_t oldest) {
  const KeyShard& key_shard = piece.key->key_shard;
  const Occupancy occupancy = key_shard.unbounded->occupancy(piece.open->rows, oldest);
  piece.open->reported_rows = occupancy.held;
  occupancies_.report(key_shard.info->id, occupancy);
}

void Server::on_occupancy(int shard, WireReader& reader) {
  const std::size_t id = reader.number();
  WireReader::require(id < keys_.size());
  const KeyShard& key_shard = keys_[id].key_shard;
  const std::size_t max_rows = max_rows_of(key_shard).value_or(0);
  WireReader::require(max_rows > 0);
  const std::optional<Eviction> eviction = occupancies_.on_report(id, shard, reader, max_rows);
  if (!eviction) return;
  ServedPiece& piece = keys_[id].pieces.front();
  WireReader::require(piece.open && piece.open->reported_rows.has_value());
  if (eviction->kind == Eviction::kListMore) {
    key_shard.unbounded->make_room(eviction->count, piece.open->rows, key_shard.columns);
    return report_occupancy(piece, eviction->to_list);
  }
  const std::unique_ptr<OpenRound> round = std::move(piece.open);
  if (eviction->kind == Eviction::kDrop) {
    end_round(piece, *round, eviction->count);
  } else {
    // It counts as a round, since in an asynchronous store the other shards may have run theirs.
    OpenRound nothing{.failure = Failure{Failure::kRoundTooLarge, rank_, eviction->count}};
    end_round(piece, nothing, 0);
  }
  advance(piece);
}

RoundSum Server::sum_pushes(const ServedPiece& piece, bool may_borrow, std::byte* destination) {
  std::vector<const Request*> fragments;
  for (const int worker : piece.pushers) piece.queues.at(worker).list_push(fragments);
  const auto whole = std::ranges::find(fragments, PushKind::kSum, &Request::kind);
  if (whole != fragments.end()) fragments = {*whole};
  return sum_round(*piece.key->key_shard.info, piece.where, fragments, may_borrow, destination);
}

void Server::end_round(ServedPiece& piece, OpenRound& round, std::size_t rows_to_drop) {
  apply_overwrites(piece);
  const auto keeps = [&](int worker) { return piece.queues.at(worker).head().keep_sum; };
  piece.kept_sum = std::ranges::any_of(piece.pushers, keeps) ? as_reply(piece, round.sum) : nullptr;
  KeyShard& key_shard = piece.key->key_shard;
  const bool is_dropped = round.failure.has_value();
  if (key_shard.unbounded && !key_shard.admit(round.rows, round.sum.runs)) {
    const std::size_t held = key_shard.values().rows();
    round.failure = Failure{Failure::kOutOfMemory, rank_, held};
    // The ids that got no row need none to make way for them.
    rows_to_drop -= std::min(rows_to_drop, round.reported_rows.value_or(held) - held);
  }
  const auto abstains = [&](int worker) { return piece.queues.at(worker).head().abstains; };
  if (!std::ranges::all_of(piece.pushers, abstains)) {
    key_shard.update(piece.where.position, round.sum.runs, round.clip_factor);
  }
  Progress& progress = key_shard.progress[piece.where.position];
  if (options_.mode == StoreMode::kSync || ++progress.pushes >= roster_.size()) {
    ++progress.rounds;
    progress.pushes = 0;
  }
  if (key_shard.unbounded && !is_dropped) {
    key_shard.unbounded->evict(rows_to_drop, progress.rounds, key_shard.columns);
  }
  release_pushes(piece, round.failure);
}

void Server::release_pushes(ServedPiece& piece, std::optional<Failure> failure) {
  for (const int worker : piece.pushers) {
    RequestQueue& queue = piece.queues.at(worker);
    const Request& push = queue.head();
    if (failure) {
      // The other pieces of its call must not wait for this one's share of the norm.
      if (push.call.id != 0 && failure->comes_before_the_sum()) {
        tally_.report(push.call, std::nullopt);
      }
      notify_failure(worker, push.ticket, *failure);
    }
    outbox_.notice(worker, Record::kApplied).number(push.ticket);
    queue.pop_push();
    if (queue.empty()) piece.queues.erase(worker);
  }
  piece.pushers.clear();
}

}  // namespace gradwire::store
