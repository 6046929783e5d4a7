#include "runtime/store/service/wire/protocol.hpp"

#include <cstring>

namespace gradwire::store {
namespace {

constexpr std::uint64_t kMaxIndex = std::uint64_t{1} << 56;

}  // namespace

void write_request(WireWriter& writer, const Request& request) {
  writer.choice(Record::kRequest);
  writer.choice(request.verb);
  for (const std::uint64_t number :
       {request.ticket, request.fragment, request.key, request.piece, request.epoch}) {
    writer.number(number);
  }
  writer.signed_number(request.priority);
  writer.number((request.last ? 1 : 0) | (request.sparse ? 2 : 0) | (request.keep_sum ? 4 : 0) |
                (request.abstains ? 8 : 0) | (request.raw_ids ? 16 : 0) |
                (request.in_place ? 32 : 0));
  if (request.sparse && request.raw_ids) {
    writer.number(request.rows.size());
    writer.raw(std::as_bytes(std::span(request.rows)));
  } else if (request.sparse) {
    writer.number(request.rows.size());
    std::int64_t previous = 0;
    for (const std::int64_t row : request.rows) writer.number(row - std::exchange(previous, row));
  } else {
    writer.number(request.first);
    writer.number(request.count);
  }
  if (sums(request.verb)) writer.choice(request.kind);
  if (!pushes(request.verb)) return;
  writer.choice(request.compression.kind);
  if (request.compression.enabled()) writer.fixed(request.compression.parameter);
  writer.number(request.call.id);
  writer.number(request.call.pieces);
}

Request read_request(WireReader& reader) {
  Request request;
  request.verb = reader.choice(Verb::kAssign);
  request.ticket = reader.number();
  request.fragment = reader.number();
  request.key = reader.number();
  request.piece = reader.number();
  request.epoch = reader.number();
  request.priority = static_cast<int>(reader.signed_number());
  const std::uint64_t flags = reader.number(63);
  request.last = (flags & 1) != 0;
  request.sparse = (flags & 2) != 0;
  request.keep_sum = (flags & 4) != 0;
  request.abstains = (flags & 8) != 0;
  request.raw_ids = (flags & 16) != 0;
  request.in_place = (flags & 32) != 0;
  if (request.sparse) request.rows.resize(reader.length());
  if (request.sparse && request.raw_ids) {
    const ConstBytes ids = reader.raw(request.rows.size() * sizeof(std::int64_t));
    if (!ids.empty()) std::memcpy(request.rows.data(), ids.data(), ids.size());
  } else if (request.sparse) {
    std::uint64_t previous = 0;
    for (std::int64_t& row : request.rows) {
      row = static_cast<std::int64_t>(previous += reader.number(kMaxIndex - previous));
    }
  } else {
    request.first = reader.number(kMaxIndex);
    request.count = reader.number(kMaxIndex);
  }
  if (sums(request.verb)) request.kind = reader.choice(PushKind::kSum);
  if (pushes(request.verb)) {
    request.compression.kind = reader.choice(kLastCodecKind);
    if (request.compression.enabled()) request.compression.parameter = reader.fixed<double>();
    request.call.id = reader.number();
    request.call.pieces = reader.number();
  }
  return request;
}

void write_reply(WireWriter& writer, const Request& request) {
  writer.choice(Record::kReply);
  writer.number(request.ticket);
  writer.number(request.fragment);
}

std::size_t Request::elements(const KeyInfo& info, const Piece& where) const {
  if (sparse && info.table) return rows.size() * info.row_width();
  std::size_t sum = 0;
  for_each_run(info, where, [&](std::size_t, std::size_t length) { sum += length; });
  return sum;
}

void Failure::write(WireWriter& writer) const {
  writer.choice(cause);
  writer.signed_number(rank);
  writer.number(rows);
}

Failure Failure::read(WireReader& reader) {
  return {reader.choice(kOutOfMemory), static_cast<int>(reader.signed_number()), reader.number()};
}

}  // namespace gradwire::store
