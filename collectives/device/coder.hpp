// A codec on the GPU: it turns runs into launches. Its blocks are those of the CPU's codec.
#pragma once

#include <span>
#include <vector>

#include "collectives/algorithms/partition.hpp"
#include "collectives/device/context.hpp"
#include "compression/codec.hpp"

namespace gradwire::gpu {

/// One rank's whole tensor on the device. With no data, it stands for zeros.
struct Source {
  Gradient gradient;
  /// Top-k's choice, which is made when the first run is encoded.
  Buffer selection{};
};

/// A block lies this far into its frame, which puts what follows its header on a 16-byte boundary.
inline constexpr std::size_t kFrameLeadBytes = 8;

constexpr std::size_t frame_bytes(std::size_t block_bytes) {
  return round_up(kFrameLeadBytes + block_bytes, 16);
}

struct Encoding {
  Source* source = nullptr;
  Range range;
  std::byte* frame = nullptr;
  /// Where a codec whose blocks vary in length reports this one's. May be null.
  std::uint64_t* length = nullptr;
};

/// A sum of blocks of `count` elements, whose frames begin `stride_bytes` apart.
struct Summing {
  const std::byte* first_frame = nullptr;
  std::size_t stride_bytes = 0;
  std::size_t frame_bytes = 0;
  std::size_t blocks = 0;
  std::size_t count = 0;
  /// The result's elements; for conclude, the frame of its block.
  std::byte* to = nullptr;
  /// As in Encoding, for conclude.
  std::uint64_t* length = nullptr;
  /// As in Codec::conclude.
  float* residual = nullptr;
};

/// Holds the scratch of what it has launched: keep it until that has run. Runs are not empty.
class Coder {
 public:
  Coder(Context& context, const Compression& compression);

  [[nodiscard]] bool has_fixed_lengths() const;
  /// The frame of one rank's block, or of the concluded block of `ranks`.
  [[nodiscard]] std::size_t frame_bytes_for(std::size_t count, int ranks = 1) const;

  void encode(Queue queue, std::span<const Encoding> runs);
  /// Each sum is of one block from every rank.
  void conclude(Queue queue, std::span<const Summing> sums, Finish finish);
  void decode(Queue queue, std::span<const Summing> sums, Finish finish, DType dtype);

  /// Once the kernels have run: throws TransportError if they met a corrupt block.
  void check() const;

 private:
  std::byte* scratch(std::size_t bytes);
  std::uint32_t* corrupt_flag();
  void select(Queue queue, std::span<const Encoding> runs);
  void encode_sparse(Queue queue, std::span<const Encoding> runs, std::uint32_t least_magnitude);
  void sum_dense(Queue queue, std::span<const Summing> sums, Finish finish,
                 std::optional<DType> result_type);

  Context& context_;
  Compression compression_;
  std::vector<Buffer> scratch_;
  Buffer corrupt_;
};

}  // namespace gradwire::gpu
