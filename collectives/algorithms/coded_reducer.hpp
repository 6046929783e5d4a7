// The reducer of slices that travel in a codec. A part may span several fused tensors, so its block
// is a list: each tensor's own block, behind a 32-bit length.
#pragma once

#include <span>
#include <vector>

#include "collectives/algorithms/partition.hpp"
#include "collectives/algorithms/reducer.hpp"
#include "collectives/exchange.hpp"
#include "compression/codec.hpp"

namespace gradwire {

/// A run of one tensor. On a rank that has joined, the pointers are null.
struct CodedRun {
  Encoder* encoder = nullptr;
  /// Within the tensor.
  Range range;
  /// Where the run's first element goes.
  std::byte* output = nullptr;
  /// See Shards.
  int owner = 0;
  /// Of the run's first element, if the tensor keeps one and the codec rounds sums.
  float* residual = nullptr;
  /// In a part: its index among the slice's runs.
  std::size_t origin = 0;
};

/// Sorts the runs that have elements into a part for each owner, or puts them all into one.
std::vector<std::vector<CodedRun>> sort_into_parts(std::span<const CodedRun> runs, int parts);

struct CodedReduction {
  const Codec* codec = nullptr;
  DType dtype = DType::kFloat32;
  Finish finish;
  bool rounds_sums = false;
};

class CodedReducer final : public Reducer {
 public:
  CodedReducer(Exchange& exchange, const CodedReduction& reduction, std::span<const CodedRun> runs,
               int parts);

  [[nodiscard]] bool is_active(int part) const override { return !runs_of(part).empty(); }
  Bytes room_for(int part, Level level) override;
  ConstBytes contribute(int part) override;
  ConstBytes merge(int part, Blocks ranks) override;
  void finish(int part, Blocks blocks) override;
  ConstBytes conclude(int part, Blocks blocks) override;
  void accept(int part, ConstBytes concluded) override;

 private:
  [[nodiscard]] const std::vector<CodedRun>& runs_of(int part) const {
    return parts_[static_cast<std::size_t>(part)];
  }
  /// Builds a list from `write(run, the run's blocks in lists, room)`, which returns a length.
  template <class Write>
  ConstBytes write_list(int part, Level level, Blocks lists, Write write);

  Exchange& exchange_;
  CodedReduction reduction_;
  std::vector<std::vector<CodedRun>> parts_;
};

}  // namespace gradwire
