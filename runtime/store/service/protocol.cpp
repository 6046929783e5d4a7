#include "runtime/store/service/protocol.hpp"

#include <array>

namespace gradwire::store {
namespace {

constexpr std::size_t kPayloadAlignment = 8;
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
                (request.abstains ? 8 : 0));
  if (request.sparse) {
    writer.number(request.rows.size());
    std::size_t previous = 0;
    for (const std::size_t row : request.rows) writer.number(row - std::exchange(previous, row));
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
  const std::uint64_t flags = reader.number(15);
  request.last = (flags & 1) != 0;
  request.sparse = (flags & 2) != 0;
  request.keep_sum = (flags & 4) != 0;
  request.abstains = (flags & 8) != 0;
  if (request.sparse) {
    request.rows.resize(reader.length());
    std::size_t previous = 0;
    for (std::size_t& row : request.rows) row = previous += reader.number(kMaxIndex - previous);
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
  if (writes(request.verb)) request.payload = read_payload(reader);
  return request;
}

void begin_payload(WireWriter& writer, std::size_t bytes) {
  constexpr std::array<std::byte, kPayloadAlignment> kZeros{};
  writer.number(bytes);
  const std::size_t end = writer.bytes().size() + 1;
  const std::size_t padding = round_up(end, kPayloadAlignment) - end;
  writer.number(padding);
  writer.raw(std::span(kZeros).first(padding));
}

ConstBytes read_payload(WireReader& reader) {
  const std::size_t bytes = reader.length();
  reader.raw(reader.number(kPayloadAlignment - 1));
  const ConstBytes payload = reader.raw(bytes);
  WireReader::require(reinterpret_cast<std::uintptr_t>(payload.data()) % kPayloadAlignment == 0);
  return payload;
}

}  // namespace gradwire::store
