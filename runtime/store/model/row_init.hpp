// The first values of a table. Each row has a random stream of its own, so it depends on the seed
// and its id, and not on which shard builds it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "gradwire/dtype.hpp"
#include "runtime/store/model/layout.hpp"

namespace gradwire::store {

class RowInitializer {
 public:
  /// Reads "zeros", "normal:STD" or "uniform:A". Throws InvalidArgument with what is supported.
  RowInitializer(std::string_view spec, std::uint64_t seed);

  /// Writes the rows of `part` one after the other, as float32 or float64.
  void fill(const Part& part, std::size_t width, DType dtype, std::byte* rows) const;

  /// The same for equal initializers, however they were spelt.
  [[nodiscard]] std::string describe() const;

 private:
  enum class Kind : std::uint8_t { kZeros, kNormal, kUniform };

  Kind kind_ = Kind::kZeros;
  double scale_ = 0;
  std::uint64_t seed_;
};

}  // namespace gradwire::store
