// Inputs that differ by tensor, rank and position, with results that are known exactly: the values
// are small integers, so the order of a reduction cannot matter.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "gradwire/dtype.hpp"

namespace gradwire::bench {

struct PatternKey {
  std::uint64_t seed = 0;
  DType dtype = DType::kFloat32;
  ReduceOp op = ReduceOp::kSum;
  int ranks = 1;
  /// The elements in one rank's input.
  std::size_t count = 0;
};

/// A run of elements. It repeats, which makes gigabytes quick to check, but after a prime number of
/// elements, so that a slice in the wrong place still shows.
class Pattern {
 public:
  static Pattern input(const PatternKey& key, int rank);
  /// The reduction of every rank's input.
  static Pattern reduced(const PatternKey& key);

  void fill(std::span<std::byte> data) const;
  /// How many elements of `data` differ from the pattern's, starting at its element `first`.
  [[nodiscard]] std::size_t count_wrong(std::span<const std::byte> data,
                                        std::size_t first = 0) const;

 private:
  explicit Pattern(const PatternKey& key);

  std::size_t element_bytes_;
  std::size_t period_;
  std::vector<std::byte> bytes_;
};

}  // namespace gradwire::bench
