#include "collectives/algorithms/within_host_allreduce.hpp"

#include <algorithm>
#include <vector>

#include "collectives/algorithms/partition.hpp"
#include "collectives/algorithms/ring_lease.hpp"
#include "collectives/reduce/copy.hpp"

namespace gradwire {
namespace {

// Up to this size a second wait for the neighbours costs more than adding everything on each rank.
constexpr std::size_t kOneStageBytes = std::size_t{8} << 10;
constexpr std::size_t kLeasesInRing = 4;

Task add_on_every_rank(Exchange& exchange, Reduction reduction, DenseRun run) {
  const Topology& placement = exchange.fabric().placement;
  const std::size_t bytes = run.count * size_of(reduction.dtype);
  RingLease lease(exchange, bytes, /*stages=*/1);
  co_await lease.room();
  copy_across_cores({run.input, bytes}, lease.area(placement.rank()));
  exchange.traffic().sent_bytes += bytes;
  co_await lease.meet();
  std::vector<const std::byte*> inputs;
  inputs.reserve(placement.neighbours().size());
  for (const int peer : placement.neighbours()) {
    inputs.push_back(peer == placement.rank() ? run.input : lease.area(peer));
  }
  reduce(reduction.last_step(false), inputs, run.count, run.output);
  lease.release();
}

// Two arrays that malloc has put side by side are a power of two and a little apart. The processor
// then takes each load from the one for a read of its last store to the other, and waits for that.
bool streams_collide(const DenseRun& run) {
  constexpr std::uintptr_t kPageBytes = 4096;
  const std::uintptr_t lead =
      reinterpret_cast<std::uintptr_t>(run.output) - reinterpret_cast<std::uintptr_t>(run.input);
  return lead % kPageBytes > 0 && lead % kPageBytes < 2 * kCacheLineBytes;
}

// A rank's area has a cell for each owner. Every part of the slice passes through its cells a chunk
// at a time, so the same few cache lines carry all of it.
class Pipeline {
 public:
  Pipeline(Exchange& exchange, const Reduction& reduction, const DenseRun& run)
      : exchange_(exchange),
        me_(exchange.fabric().placement.rank()),
        ranks_(exchange.fabric().placement.size()),
        step_(reduction.last_step(false)),
        run_(run),
        // In place, reading the input has fetched the lines already.
        destination_(run.outgrows_cache && run.input != run.output ? CopyTarget::kMemory
                                                                   : CopyTarget::kCache),
        element_bytes_(size_of(reduction.dtype)),
        cell_bytes_(choose_cell_bytes()),
        chunks_(divide_up(largest_part_bytes(), cell_bytes_)),
        lease_(exchange, cell_bytes_ * static_cast<std::size_t>(ranks_), 2 * chunks_),
        inputs_(static_cast<std::size_t>(ranks_)) {}

  [[nodiscard]] std::size_t chunks() const { return chunks_; }
  [[nodiscard]] RingLease& lease() { return lease_; }

  void share(std::size_t chunk) {
    for (int owner = 0; owner < ranks_; ++owner) {
      if (owner != me_) copy_across_cores(shared_input(owner, chunk), cell(me_, owner));
    }
  }

  void add(std::size_t chunk) {
    const Bytes result = output(me_, chunk);
    if (result.empty()) return;
    for (int rank = 0; rank < ranks_; ++rank) {
      inputs_[static_cast<std::size_t>(rank)] =
          rank == me_ ? input(me_, chunk).data() : cell(rank, me_);
    }
    const std::size_t count = result.size() / element_bytes_;
    if (destination_ == CopyTarget::kCache && !streams_collide(run_)) {
      reduce(step_, inputs_, count, result.data(), result_cell(me_));
    } else {
      reduce(step_, inputs_, count, result_cell(me_));
      copy_across_cores({result_cell(me_), result.size()}, result.data(), destination_);
    }
    exchange_.traffic().sent_bytes += result.size();
  }

  void collect_and_share_next(std::size_t chunk) {
    if (ranks_ == 2) {
      const int other = 1 - me_;
      return relay_across_cores(shared_input(other, chunk + 1), cell(me_, other),
                                output(other, chunk), destination_);
    }
    for (int owner = 0; owner < ranks_; ++owner) {
      const Bytes result = output(owner, chunk);
      if (owner == me_) continue;
      copy_across_cores({result_cell(owner), result.size()}, result.data(), destination_);
    }
    share(chunk + 1);
  }

 private:
  [[nodiscard]] std::size_t largest_part_bytes() const {
    return part_of(run_.count, ranks_, 0).count * element_bytes_;
  }
  [[nodiscard]] std::size_t choose_cell_bytes() const {
    const std::size_t share =
        exchange_.fabric().ring->ring_bytes() / kLeasesInRing / static_cast<std::size_t>(ranks_);
    // A relay reads and writes a cell's length apart. On huge pages a power of two would make the
    // two streams collide in the cache, which costs a third of the speed.
    return round_up(std::min(share + share / 32, largest_part_bytes()), kCacheLineBytes);
  }

  /// In bytes. It is empty beyond the end of the owner's part.
  [[nodiscard]] Range span_of(int owner, std::size_t chunk) const {
    const Range part = part_of(run_.count, ranks_, owner);
    const std::size_t end = part.end() * element_bytes_;
    const std::size_t begin = std::min(part.offset * element_bytes_ + chunk * cell_bytes_, end);
    return {begin, std::min(cell_bytes_, end - begin)};
  }
  [[nodiscard]] ConstBytes input(int owner, std::size_t chunk) const {
    const Range span = span_of(owner, chunk);
    return {run_.input + span.offset, span.count};
  }
  [[nodiscard]] Bytes output(int owner, std::size_t chunk) const {
    const Range span = span_of(owner, chunk);
    return {run_.output + span.offset, span.count};
  }
  ConstBytes shared_input(int owner, std::size_t chunk) {
    const ConstBytes bytes = input(owner, chunk);
    exchange_.traffic().sent_bytes += bytes.size();
    return bytes;
  }

  [[nodiscard]] std::byte* cell(int rank, int owner) const {
    return lease_.area(rank) + static_cast<std::size_t>(owner) * cell_bytes_;
  }
  /// Between two ranks a result replaces its addend, whose lines the owner has just fetched. With
  /// more, a third rank might still be reading it when the next chunk is shared.
  [[nodiscard]] std::byte* result_cell(int owner) const {
    return cell(ranks_ == 2 ? 1 - owner : owner, owner);
  }

  Exchange& exchange_;
  int me_;
  int ranks_;
  ReduceStep step_;
  DenseRun run_;
  CopyTarget destination_;
  std::size_t element_bytes_;
  std::size_t cell_bytes_;
  std::size_t chunks_;
  RingLease lease_;
  std::vector<const std::byte*> inputs_;
};

Task add_on_owners(Exchange& exchange, Reduction reduction, DenseRun run) {
  Pipeline pipeline(exchange, reduction, run);
  RingLease& lease = pipeline.lease();
  co_await lease.room();
  pipeline.share(0);
  for (std::size_t chunk = 0; chunk < pipeline.chunks(); ++chunk) {
    co_await lease.meet();
    pipeline.add(chunk);
    co_await lease.meet();
    pipeline.collect_and_share_next(chunk);
  }
  lease.release();
}

}  // namespace

Task allreduce_within_host(Exchange& exchange, Reduction reduction, DenseRun run) {
  const bool is_small = run.count * size_of(reduction.dtype) <= kOneStageBytes;
  return (is_small ? add_on_every_rank : add_on_owners)(exchange, reduction, run);
}

}  // namespace gradwire
