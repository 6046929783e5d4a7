// How the values of a request or a reply travel: in its message, through shared memory to a rank
// of the same host, or not at all between a rank's own worker and shard.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "collectives/reduce/copy.hpp"
#include "collectives/shm/shared_cells.hpp"
#include "runtime/outbox.hpp"

namespace gradwire::store {

struct Payload {
  ConstBytes bytes{};
  /// Unless this is set, the bytes go with their message.
  std::shared_ptr<SharedCells::Hold> cell{};
};

/// The record that ends in a payload. Write its head, and then call `payload` once.
class OutgoingRecord {
 public:
  [[nodiscard]] WireWriter& head() const { return writer_; }
  /// Where to put the values, aligned for any element type.
  [[nodiscard]] std::byte* payload() const;

 private:
  friend class Payloads;
  OutgoingRecord(WireWriter& writer, std::size_t bytes) : writer_(writer), bytes_(bytes) {}

  WireWriter& writer_;
  std::size_t bytes_;
  std::optional<std::size_t> cell_;
  std::byte* cell_bytes_ = nullptr;
  bool is_readers_cell_ = false;
};

class Payloads {
 public:
  Payloads(ServiceHost& host, Outbox& outbox) : host_(host), outbox_(outbox) {}

  /// Every rank that shares them must be given them before any sends again.
  void use(SharedCells cells) { cells_ = std::move(cells); }
  [[nodiscard]] bool shares_memory_with(int peer) const {
    return cells_ && cells_->is_shared_with(peer);
  }

  /// Call it in a fragment's turn. A payload goes in the message when no cell is free, so a late
  /// reader slows its neighbours, and never stops them. A reply takes its request's cell, whose
  /// lines this core has just fetched.
  OutgoingRecord start(int peer, std::size_t head_bytes, std::size_t bytes,
                       SharedCells::Hold* request_cell = nullptr);
  [[nodiscard]] Payload read(int peer, WireReader& reader) const;

 private:
  ServiceHost& host_;
  Outbox& outbox_;
  std::optional<SharedCells> cells_;
};

/// Starts a payload in the message itself. Its `bytes` must follow.
void begin_payload(WireWriter& writer, std::size_t bytes);

/// Copies one run of a payload's elements, in or out.
void copy_run(ConstBytes from, std::byte* to, CopyTarget target = CopyTarget::kCache);

}  // namespace gradwire::store
