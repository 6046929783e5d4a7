// How a shard answers the requests that read.
#include <algorithm>
#include <array>
#include <climits>

#include "runtime/store/service/server/server.hpp"

namespace gradwire::store {
namespace {

/// Copies master values out in the key's type, and returns where they end.
std::byte* put(const KeyShard& key_shard, const std::byte* values, std::size_t count, std::byte* to,
               CopyTarget target = CopyTarget::kCache) {
  const DType dtype = key_shard.info->dtype;
  const std::size_t bytes = count * size_of(dtype);
  if (dtype == key_shard.values().dtype()) {
    copy_run({values, bytes}, to, target);
  } else {
    convert(key_shard.values().dtype(), values, dtype, to, count);
  }
  return to + bytes;
}

/// An id that has no row reads as the row that it would get.
void put_unbounded_rows(const KeyShard& key_shard, std::span<const std::int64_t> ids,
                        std::byte* to) {
  const Column& values = key_shard.values();
  const std::size_t width = key_shard.info->row_width();
  const std::vector<std::size_t> indexes = key_shard.unbounded->held.find(ids);
  for (const std::size_t index : indexes) {
    if (index != IdList::kAbsent) __builtin_prefetch(values.row(index));
  }
  const Memory drawn = allocate_bytes(values.row_bytes());
  for (std::size_t i = 0; i < ids.size(); ++i) {
    const bool is_held = indexes[i] != IdList::kAbsent;
    if (!is_held) key_shard.unbounded->initializer.fill(ids[i], width, values.dtype(), drawn.get());
    to = put(key_shard, is_held ? values.row(indexes[i]) : drawn.get(), width, to);
  }
}

void put_values(const KeyShard& key_shard, const Piece& piece, const Request& request,
                std::byte* to, CopyTarget target) {
  if (key_shard.unbounded) return put_unbounded_rows(key_shard, request.rows, to);
  const Column& values = key_shard.values();
  if (request.sparse) {
    // Asking for all the rows first lets their cache misses overlap.
    request.for_each_run(*key_shard.info, piece, [&](std::size_t offset, std::size_t) {
      __builtin_prefetch(values.element(offset));
    });
  }
  request.for_each_run(*key_shard.info, piece, [&](std::size_t offset, std::size_t count) {
    to = put(key_shard, values.element(offset), count, to, target);
  });
}

}  // namespace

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
    // It passes others of its priority inside a host, while its values are in a cache; and so that
    // one table's rows are whole, and in use, while the next table's travel.
    const int priority = queue.head().priority;
    const bool hurries =
        (payloads_.shares_memory_with(worker) || queue.continues_a_read()) && priority < INT_MAX;
    outbox_.enqueue(priority + (hurries ? 1 : 0), 1,
                    [this, &piece, to = worker](std::size_t) { reply(piece, to); });
  }
}

void Server::reply(ServedPiece& piece, int worker) {
  const KeyShard& key_shard = piece.key->key_shard;
  const KeyInfo& key = *key_shard.info;
  RequestQueue& queue = piece.queues.at(worker);
  const Request& request = queue.head();
  const std::size_t value_bytes = request.elements(key, piece.where) * size_of(key.dtype);
  const auto start = [&](std::size_t bytes) {
    const OutgoingRecord record = payloads_.start(worker, 0, bytes, request.cell.get());
    write_reply(record.head(), request);
    return record.payload();
  };
  const auto send = [&](ConstBytes bytes) { copy_run(bytes, start(bytes.size())); };

  if (request.verb == Verb::kPull && request.in_place) {
    write_reply(outbox_.fragment_to(worker, 0, value_bytes), request);
    put_values(key_shard, piece.where, request, request.destination.data(), request.target);
  } else if (request.verb == Verb::kPull) {
    put_values(key_shard, piece.where, request, start(value_bytes), CopyTarget::kCache);
  } else if (request.verb == Verb::kPreview) {
    send(request.payload);
  } else if (request.verb == Verb::kSum) {
    send(*(piece.kept_sum ? piece.kept_sum : as_reply(piece, {})));
  } else if (request.verb == Verb::kIds) {
    const Column& ids = key_shard.unbounded->held.ids();
    const std::size_t first = std::min(request.first, ids.rows());
    send({ids.row(first), std::min(request.count, ids.rows() - first) * ids.row_bytes()});
  } else {
    const std::array<double, 2> numbers = numbers_for(piece, request.verb);
    send(std::as_bytes(std::span(numbers)));
  }
  queue.pop_read();
  if (queue.empty()) piece.queues.erase(worker);
  advance(piece);
}

std::array<double, 2> Server::numbers_for(const ServedPiece& piece, Verb verb) {
  const KeyShard& key_shard = piece.key->key_shard;
  if (verb == Verb::kRate) return {key_shard.rate(piece.where.position)};
  if (verb == Verb::kRowCounts) {
    return {static_cast<double>(key_shard.values().rows()),
            static_cast<double>(key_shard.unbounded ? key_shard.unbounded->evicted : 0)};
  }
  return {static_cast<double>(std::ranges::count_if(piece.queues, [&](const auto& entry) {
    return entry.second.has_push() && entry.second.head().epoch == piece.epoch;
  }))};
}

}  // namespace gradwire::store
