// The first values of a table. Each row has a random stream of its own, so it depends on the seed
// and its id, and not on which shard builds it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "gradwire/dtype.hpp"

namespace gradwire::store {

class RowInitializer {
 public:
  /// Reads "zeros", "normal:STD" or "uniform:A". Throws InvalidArgument with what is supported.
  RowInitializer(std::string_view spec, std::uint64_t seed,
                 std::optional<std::int64_t> zero_row = {});
  RowInitializer() = default;

  /// Writes one row, as float32 or float64.
  void fill(std::int64_t id, std::size_t width, DType dtype, std::byte* row) const;

  /// The same for equal initializers, however they were spelt.
  [[nodiscard]] std::string spec() const;
  [[nodiscard]] std::string describe() const;
  [[nodiscard]] std::uint64_t seed() const { return seed_; }
  [[nodiscard]] std::optional<std::int64_t> zero_row() const { return zero_row_; }

 private:
  enum class Kind : std::uint8_t { kZeros, kNormal, kUniform };

  Kind kind_ = Kind::kZeros;
  double scale_ = 0;
  std::uint64_t seed_ = 0;
  std::optional<std::int64_t> zero_row_;
};

}  // namespace gradwire::store
