#include "runtime/store/service/wire/payloads.hpp"

#include <cstring>

namespace gradwire::store {
namespace {

enum class Place : std::uint8_t { kInMessage, kInSendersCell, kInReadersCell };

constexpr std::size_t kAlignment = 8;
/// Below this, a plain copy into a message costs less than any other way.
constexpr std::size_t kLargeBytes = 4096;

}  // namespace

void begin_payload(WireWriter& writer, std::size_t bytes) {
  writer.choice(Place::kInMessage);
  writer.number(bytes);
  const std::size_t end = writer.bytes().size() + 1;
  const std::size_t padding = round_up(end, kAlignment) - end;
  writer.number(padding);
  writer.extend(padding);
}

std::byte* OutgoingRecord::payload() const {
  if (!cell_) {
    begin_payload(writer_, bytes_);
    return writer_.extend(bytes_).data();
  }
  writer_.choice(is_readers_cell_ ? Place::kInReadersCell : Place::kInSendersCell);
  writer_.number(*cell_);
  writer_.number(bytes_);
  return cell_bytes_;
}

OutgoingRecord Payloads::start(int peer, std::size_t head_bytes, std::size_t bytes,
                               SharedCells::Hold* request_cell) {
  const bool fits = cells_ && cells_->is_shared_with(peer) && bytes >= kLargeBytes &&
                    bytes <= cells_->cell_bytes();
  std::optional<std::size_t> cell;
  if (fits)
    cell =
        request_cell != nullptr ? std::optional(request_cell->cell) : cells_->claim(host_.rank());
  if (!cell) return {outbox_.fragment_to(peer, head_bytes + bytes), bytes};
  if (peer != host_.rank()) host_.stats().bytes_sent += bytes;
  OutgoingRecord record(outbox_.fragment_to(peer, head_bytes, bytes), bytes);
  record.cell_ = cell;
  record.is_readers_cell_ = request_cell != nullptr;
  if (request_cell != nullptr) request_cell->is_passed_on = true;
  record.cell_bytes_ = cells_->bytes_of(request_cell != nullptr ? peer : host_.rank(), *cell);
  return record;
}

Payload Payloads::read(int peer, WireReader& reader) const {
  const Place place =
      reader.choice(shares_memory_with(peer) ? Place::kInReadersCell : Place::kInMessage);
  if (place != Place::kInMessage) {
    const int owner = place == Place::kInSendersCell ? peer : host_.rank();
    const SharedCells& cells = cells_.value();
    const std::size_t cell = reader.number(SharedCells::kCellsPerRank - 1);
    return {{cells.bytes_of(owner, cell), reader.number(cells.cell_bytes())},
            cells.hold(owner, cell)};
  }
  const std::size_t bytes = reader.length();
  reader.raw(reader.number(kAlignment - 1));
  const ConstBytes payload = reader.raw(bytes);
  WireReader::require(reinterpret_cast<std::uintptr_t>(payload.data()) % kAlignment == 0);
  return {payload};
}

void copy_run(ConstBytes from, std::byte* to, CopyTarget target) {
  if (from.size() >= kLargeBytes) return copy_across_cores(from, to, target);
  if (!from.empty()) std::memcpy(to, from.data(), from.size());
}

}  // namespace gradwire::store
