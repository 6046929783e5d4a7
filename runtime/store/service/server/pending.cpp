// What a shard holds for a round that has not begun: staged gradients, overwrites and previews.
// None of them changes what a pull sees.
#include <algorithm>

#include "runtime/store/service/server/server.hpp"

namespace gradwire::store {

void Server::deposit(ServedPiece& piece, int worker, const Request& request) {
  SharedBytes values = share_copy(request.payload);
  if (request.verb == Verb::kStage) {
    piece.staged[worker] = std::move(values);
    return;
  }
  const std::size_t offset = piece.where.offset + request.first - piece.where.first;
  piece.overwrites.emplace(worker, Overwrite{offset, std::move(values)});
  // Other workers may still be pulling the last update's result, unless the key is new.
  if (request.verb == Verb::kAssign) apply_overwrites(piece);
  if (request.last) outbox_.notice(worker, Record::kApplied).number(request.ticket);
}

void Server::apply_overwrites() {
  for (ServedKey& key : keys_) {
    for (ServedPiece& piece : key.pieces) apply_overwrites(piece);
  }
}

void Server::apply_overwrites(ServedPiece& piece) {
  for (const auto& [worker, overwrite] : piece.overwrites) {
    const KeyShard& key_shard = piece.key->key_shard;
    const DType dtype = key_shard.info->dtype;
    convert(dtype, overwrite.values->data(), key_shard.values().dtype(),
            key_shard.values().element(overwrite.offset),
            overwrite.values->size() / size_of(dtype));
  }
  piece.overwrites.clear();
}

void Server::claim_staged(ServedPiece& piece, int worker, Request& request) {
  const auto found = piece.staged.find(worker);
  WireReader::require(found != piece.staged.end());
  set_payload(request, found->second);
  if (pushes(request.verb)) piece.staged.erase(found);
}

SharedBytes Server::as_reply(const ServedPiece& piece, const RoundSum& sum) {
  const KeyShard& key_shard = piece.key->key_shard;
  const DType dtype = key_shard.info->dtype;
  const auto values = std::make_shared<std::vector<std::byte>>(piece.where.count * size_of(dtype));
  for (const Run& run : sum.runs) {
    convert(key_shard.values().dtype(), run.gradient, dtype,
            values->data() + (run.offset - piece.where.offset) * size_of(dtype), run.count);
  }
  return values;
}

void Server::answer_previews(ServedPiece& piece) {
  const auto previews = [&](const auto& entry) {
    return entry.second.has_preview() && entry.second.head().epoch == piece.epoch;
  };
  const auto reader = std::ranges::find_if(piece.queues, previews);
  if (reader == piece.queues.end()) return;
  const Absent missing = absent(piece, reader->first);
  if (missing.late > 0 && !missing.lost) return;

  std::optional<Failure> failure;
  if (missing.lost) failure = {Failure::kWorkerLost, *missing.lost};
  for (const auto& [worker, queue] : piece.queues) {
    if (!(queue.has_push() || queue.has_preview()) || queue.head().epoch != piece.epoch) continue;
    piece.pushers.push_back(worker);
    // That sum was made from an earlier preview, and so lacks what the reader has added since.
    if (queue.has_push() && queue.head().kind == PushKind::kSum) {
      failure = {Failure::kCallsDiffer, worker};
    }
  }
  const SharedBytes answer = as_reply(piece, sum_pushes(piece, true));
  for (const int worker : std::exchange(piece.pushers, {})) {
    RequestQueue& queue = piece.queues.at(worker);
    if (!queue.has_preview()) continue;
    if (failure) notify_failure(worker, queue.head().ticket, *failure);
    outbox_.notice(worker, Record::kApplied).number(queue.head().ticket);
    queue.answer_preview(answer);
  }
}

}  // namespace gradwire::store
