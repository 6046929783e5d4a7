#include "runtime/store/model/row_init.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <boost/random/normal_distribution.hpp>
#include <cmath>
#include <cstring>

#include "common/mix.hpp"
#include "common/text.hpp"
#include "gradwire/error.hpp"

namespace gradwire::store {
namespace {

constexpr std::array<std::string_view, 3> kKindNames{"zeros", "normal", "uniform"};

/// SplitMix64. Unlike the standard engines it costs nothing to seed, which every row does.
class RowStream {
 public:
  using result_type = std::uint64_t;

  RowStream(std::uint64_t seed, std::uint64_t row)
      : state_(mix_bits(mix_bits(seed + kIncrement) + row)) {}

  static constexpr result_type min() { return 0; }
  static constexpr result_type max() { return UINT64_MAX; }
  result_type operator()() { return mix_bits(state_ += kIncrement); }

 private:
  static constexpr std::uint64_t kIncrement = 0x9e3779b97f4a7c15;

  std::uint64_t state_;
};

}  // namespace

RowInitializer::RowInitializer(std::string_view spec, std::uint64_t seed,
                               std::optional<std::int64_t> zero_row)
    : seed_(seed), zero_row_(zero_row) {
  const std::size_t colon = spec.find(':');
  kind_ = static_cast<Kind>(parse_choice("row initializer", spec.substr(0, colon), kKindNames));
  const bool has_scale = colon != std::string_view::npos;
  if (has_scale) scale_ = parse_number(spec.substr(colon + 1)).value_or(-1);
  // The upper bound keeps every draw inside float32.
  if (has_scale == (kind_ == Kind::kZeros) || !(scale_ >= 0 && scale_ <= 1e36)) {
    throw InvalidArgument(fmt::format(
        "cannot read the row initializer '{}': write zeros, normal:STD or uniform:A, with a "
        "number from 0 to 1e36",
        spec));
  }
}

void RowInitializer::fill(std::int64_t id, std::size_t width, DType dtype, std::byte* row) const {
  const auto fill_with = [&](auto draw) {
    RowStream stream(seed_, static_cast<std::uint64_t>(id));
    if (dtype == DType::kFloat32) {
      std::generate_n(reinterpret_cast<float*>(row), width,
                      [&] { return static_cast<float>(draw(stream)); });
    } else {
      std::generate_n(reinterpret_cast<double*>(row), width, [&] { return draw(stream); });
    }
  };
  if (kind_ == Kind::kZeros || id == zero_row_) {
    std::memset(row, 0, width * size_of(dtype));
  } else if (kind_ == Kind::kNormal) {
    // Boost's ziggurat keeps nothing between draws, and is the same with every standard library.
    fill_with(boost::random::normal_distribution<double>(0, scale_));
  } else {
    fill_with([scale = scale_](RowStream& stream) {
      return static_cast<double>(static_cast<std::int64_t>(stream())) * 0x1p-63 * scale;
    });
  }
}

std::string RowInitializer::spec() const {
  if (kind_ == Kind::kZeros) return "zeros";
  return fmt::format("{}:{}", kKindNames[static_cast<std::size_t>(kind_)], scale_);
}

std::string RowInitializer::describe() const {
  if (kind_ == Kind::kZeros) return spec();
  return fmt::format("{}, seed {}{}", spec(), seed_,
                     zero_row_ ? fmt::format(", zeros in row {}", *zero_row_) : "");
}

}  // namespace gradwire::store
