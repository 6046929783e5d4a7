// A compressed slice by NCCL. Blocks of a fixed length are queued from the first kernel to the last
// with no wait. NCCL must be told the length of a sparse block, so those go ahead through MPI.
#include <cstring>
#include <utility>

#include "collectives/algorithms/allreduce.hpp"
#include "collectives/nccl/slices.hpp"
#include "common/wire.hpp"

namespace gradwire::gpu {
namespace {

/// The blocks of one part, from one rank or concluded.
struct EncodedChunk {
  std::byte* frames = nullptr;
  /// In pinned memory, where lengths vary.
  std::span<std::uint64_t> lengths;
  /// Where each frame begins, and where the last ends.
  const std::vector<std::size_t>* offsets = nullptr;

  [[nodiscard]] std::size_t runs() const { return offsets->size() - 1; }
  [[nodiscard]] std::byte* frame(std::size_t run) const { return frames + (*offsets)[run]; }
  [[nodiscard]] std::size_t room(std::size_t run) const {
    return (*offsets)[run + 1] - (*offsets)[run];
  }
  [[nodiscard]] std::uint64_t* length(std::size_t run) const {
    return lengths.empty() ? nullptr : &lengths[run];
  }
};

class CodedExchange {
 public:
  CodedExchange(DeviceSlice& device_slice, const CodedSlice& slice)
      : device_slice_(device_slice),
        slice_(slice),
        coder_(device_slice.make_coder(slice.compression)),
        me_(static_cast<std::size_t>(device_slice.exchange().fabric().placement.rank())),
        size_(device_slice.exchange().fabric().job_ranks.size()),
        parts_(sort_into_parts(
            slice.runs,
            coded_parts(device_slice.exchange(), Payload::kCodedAlike, slice.typical_bytes))) {
    for (const std::vector<CodedRun>& part : parts_) {
      rank_layouts_.push_back(lay_out(part, 1));
      sum_layouts_.push_back(lay_out(part, static_cast<int>(size_)));
    }
  }

  Task run() {
    Context& context = device_slice_.context();
    const bool one_hop = parts_.size() == 1;
    const std::size_t own = one_hop ? 0 : me_;
    // Every rank's blocks of this rank's part lie side by side, its own among them.
    const std::vector<EncodedChunk> incoming = make_chunks(std::vector(size_, &rank_layouts_[own]));
    std::vector<EncodedChunk> outgoing =
        one_hop ? std::vector(size_, incoming[me_]) : make_chunks(addresses_of(rank_layouts_));
    outgoing[me_] = incoming[me_];
    encode(outgoing);
    const Event encoded = context.mark(Queue::kIn);

    co_await device_slice_.link().take_turn(device_slice_.exchange());
    if (!coder_.has_fixed_lengths()) {
      co_await device_slice_.exchange().until([&] { return context.has_happened(encoded); });
    }
    count_compression(outgoing);
    context.backend().wait(context.stream(Queue::kWire), encoded.get());
    co_await swap(outgoing, incoming, Phase::kToOwner);

    std::vector<Summing> results = sums_of(own, incoming[0], size_);
    if (!one_hop) {
      const std::vector<EncodedChunk> concluded = make_chunks(addresses_of(sum_layouts_));
      conclude(std::move(results), concluded[me_]);
      if (!coder_.has_fixed_lengths()) co_await device_slice_.catch_up(Queue::kWire);
      const std::vector<EncodedChunk> to_all(size_, concluded[me_]);
      co_await swap(to_all, concluded, Phase::kFromOwner);
      results = {};
      for (std::size_t part = 0; part < size_; ++part) {
        for (const Summing& sum : sums_of(part, concluded[part], 1)) results.push_back(sum);
      }
    }
    context.order(Queue::kWire, Queue::kOut);
    device_slice_.link().end_turn();
    std::erase_if(results, [](const Summing& sum) { return sum.to == nullptr; });
    coder_.decode(Queue::kOut, results, slice_.reduction.finish, slice_.reduction.dtype);
  }

 private:
  using Layout = std::vector<std::size_t>;

  [[nodiscard]] Layout lay_out(const std::vector<CodedRun>& part, int ranks) const {
    Layout offsets{0};
    for (const CodedRun& run : part) {
      offsets.push_back(offsets.back() + coder_.frame_bytes_for(run.range.count, ranks));
    }
    return offsets;
  }

  static std::vector<Layout*> addresses_of(std::vector<Layout>& layouts) {
    std::vector<Layout*> addresses;
    addresses.reserve(layouts.size());
    for (Layout& layout : layouts) addresses.push_back(&layout);
    return addresses;
  }

  std::vector<EncodedChunk> make_chunks(const std::vector<Layout*>& layouts) {
    std::size_t bytes = 0;
    std::size_t runs = 0;
    for (const Layout* layout : layouts) {
      bytes += layout->back();
      runs += layout->size() - 1;
    }
    std::byte* frames = device_slice_.scratch(Space::kDevice, bytes);
    auto* lengths = reinterpret_cast<std::uint64_t*>(
        device_slice_.scratch(Space::kPinned, runs * sizeof(std::uint64_t)));
    std::vector<EncodedChunk> chunks;
    for (const Layout* layout : layouts) {
      const std::size_t varying = coder_.has_fixed_lengths() ? 0 : layout->size() - 1;
      chunks.push_back({frames, {lengths, varying}, layout});
      frames += layout->back();
      lengths += varying;
    }
    return chunks;
  }

  void encode(const std::vector<EncodedChunk>& outgoing) {
    std::vector<Encoding> encodings;
    for (std::size_t part = 0; part < parts_.size(); ++part) {
      for (std::size_t i = 0; i < parts_[part].size(); ++i) {
        const CodedRun& run = parts_[part][i];
        encodings.push_back({slice_.sources[run.origin], run.range, outgoing[part].frame(i),
                             outgoing[part].length(i)});
      }
    }
    coder_.encode(Queue::kIn, encodings);
  }

  void count_compression(const std::vector<EncodedChunk>& outgoing) const {
    Traffic& traffic = device_slice_.exchange().traffic();
    for (std::size_t part = 0; part < parts_.size(); ++part) {
      for (std::size_t i = 0; i < parts_[part].size(); ++i) {
        if (parts_[part][i].output == nullptr) continue;
        const std::uint64_t* const length = outgoing[part].length(i);
        traffic.bytes_before_compression +=
            parts_[part][i].range.count * size_of(slice_.reduction.dtype);
        traffic.bytes_after_compression += length != nullptr ? *length : outgoing[part].room(i);
      }
    }
  }

  /// The sums of a part, over `blocks` chunks from `first` on.
  [[nodiscard]] std::vector<Summing> sums_of(std::size_t part, const EncodedChunk& first,
                                             std::size_t blocks) const {
    std::vector<Summing> sums;
    for (std::size_t i = 0; i < first.runs(); ++i) {
      const CodedRun& run = parts_[part][i];
      sums.push_back({first.frame(i), first.offsets->back(), first.room(i), blocks, run.range.count,
                      run.output, nullptr, run.residual});
    }
    return sums;
  }

  void conclude(std::vector<Summing> sums, const EncodedChunk& into) {
    for (std::size_t i = 0; i < sums.size(); ++i) {
      sums[i].to = into.frame(i);
      sums[i].length = into.length(i);
    }
    coder_.conclude(Queue::kWire, sums, slice_.reduction.finish);
  }

  static void add_calls(NcclCall::Kind kind, std::size_t rank, const EncodedChunk& chunk,
                        std::vector<NcclCall>& calls) {
    const auto add = [&](std::byte* first, std::size_t bytes) {
      calls.push_back({.kind = kind,
                       .from = first,
                       .to = first,
                       .count = bytes,
                       .peer = static_cast<int>(rank)});
    };
    if (chunk.lengths.empty()) return add(chunk.frames, chunk.offsets->back());
    for (std::size_t i = 0; i < chunk.runs(); ++i) {
      WireReader::require(chunk.lengths[i] <= chunk.room(i) - kFrameLeadBytes);
      add(chunk.frame(i), frame_bytes(chunk.lengths[i]));
    }
  }

  /// Sends to[r] to each other rank r, and receives from[r] from it.
  Task swap(std::span<const EncodedChunk> to, std::span<const EncodedChunk> from, Phase phase) {
    Exchange& exchange = device_slice_.exchange();
    std::vector<const Incoming*> told;
    for (std::size_t rank = 0; rank < size_; ++rank) {
      const auto peer = static_cast<int>(rank);
      if (rank == me_ || coder_.has_fixed_lengths()) continue;
      exchange.send(peer, phase, std::as_bytes(to[rank].lengths));
      told.push_back(&exchange.receive(peer, phase, std::as_writable_bytes(from[rank].lengths)));
    }
    co_await exchange.transfers();
    for (const Incoming* lengths : told)
      WireReader::require(lengths->length == lengths->room.size());

    std::vector<NcclCall> calls;
    for (std::size_t rank = 0; rank < size_; ++rank) {
      if (rank == me_) continue;
      add_calls(NcclCall::kSend, rank, to[rank], calls);
      add_calls(NcclCall::kReceive, rank, from[rank], calls);
    }
    co_await device_slice_.link().issue(exchange, std::move(calls));
  }

  DeviceSlice& device_slice_;
  const CodedSlice& slice_;
  Coder& coder_;
  std::size_t me_;
  std::size_t size_;
  std::vector<std::vector<CodedRun>> parts_;
  std::vector<Layout> rank_layouts_;
  std::vector<Layout> sum_layouts_;
};

}  // namespace

Task run_by_nccl(DeviceSlice& device_slice, CodedSlice slice) {
  CodedExchange exchange(device_slice, slice);
  co_await exchange.run();
}

}  // namespace gradwire::gpu
