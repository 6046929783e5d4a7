// The shared memory through which the ranks of a host reduce: a ring of bytes and a row of flags
// for each.
//
// All ranks issue the same slices in the same order, so each computes the same place in the rings
// for a slice with no message. The place is free once every rank has released what lay there.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>

#include "common/memory.hpp"

namespace gradwire {

class SharedRing {
 public:
  /// At most this many leases may be open, counted from the oldest.
  static constexpr std::size_t kMaxLeases = 1024;

  struct Lease {
    std::uint64_t number;
    /// The stages of all earlier leases. Flags count on from it, so one that a later lease has
    /// reused still reads as reached.
    std::uint64_t stages_before;
    /// Offsets into an endless ring.
    std::uint64_t begin;
    std::uint64_t end;
  };

  static std::size_t mapping_bytes(int ranks, std::size_t ring_bytes);

  /// `mapping` is zeroed and shared by `ranks` ranks, of which this is number `index`.
  SharedRing(std::shared_ptr<void> mapping, int ranks, int index, std::size_t ring_bytes);

  [[nodiscard]] std::size_t ring_bytes() const { return ring_bytes_; }

  /// Takes the next `bytes`, at most half a ring, of every rank's ring.
  Lease lease(std::size_t bytes, std::size_t stages);
  /// Whether this rank may write to its part of the lease.
  [[nodiscard]] bool is_free(const Lease& lease);
  [[nodiscard]] std::byte* area(int index, const Lease& lease) const;

  /// Tells the others that this rank's writes for `stage`, counted from 1, are done.
  void publish(const Lease& lease, std::size_t stage);
  [[nodiscard]] bool all_reached(const Lease& lease, std::size_t stage) const;

  /// This rank will read no more of the lease.
  void release(const Lease& lease);

 private:
  struct alignas(kCacheLineBytes) Counter {
    std::atomic<std::uint64_t> value;
  };
  struct Flags {
    Counter released_until;
    std::array<Counter, kMaxLeases> stages;
  };
  struct OpenLease {
    Lease lease;
    bool released = false;
  };

  [[nodiscard]] Flags& flags(int index) const;

  std::shared_ptr<void> mapping_;
  int ranks_;
  int index_;
  std::size_t ring_bytes_;
  std::uint64_t leases_ = 0;
  std::uint64_t stages_ = 0;
  std::uint64_t cursor_ = 0;
  std::uint64_t released_by_all_ = 0;  // as last seen, to spare the others' cache lines
  std::deque<OpenLease> open_;
};

}  // namespace gradwire
