// Random members of a norm, and what a plain reference says that it must be.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <string>

#include "common/half.hpp"
#include "test/support/cases.hpp"

namespace gradwire::test {

/// Puts the case into norms if it can be, and returns whether it is.
inline bool enrol(Case& made) {
  const Call& first = made.calls[0];
  const bool can = made.kind == OpKind::kAllreduce && is_floating(first.input.dtype) &&
                   !first.options.name.empty();
  for (Call& call : made.calls) call.options.in_norm = can;
  return can;
}

/// A case with a codec always can, so none that is passed over has changed a residual.
inline Case make_member(CaseMaker& maker, const std::string& name, int present) {
  Case made = maker.make(name, present);
  while (!enrol(made)) made = maker.make(name, present);
  return made;
}

/// `tensor` is dense, and on the host.
inline long double squares_in(const TensorView& tensor) {
  long double sum = 0;
  for (std::size_t i = 0; i < tensor.count(); ++i) {
    const long double value =
        tensor.dtype == DType::kFloat64
            ? tensor.values<double>()[i]
            : load_float(tensor.dtype, static_cast<const std::byte*>(tensor.data), i);
    sum += value * value;
  }
  return sum;
}

inline void expect_norm(double squares, long double expected) {
  if (std::isfinite(expected)) {
    EXPECT_NEAR(squares, static_cast<double>(expected), static_cast<double>(expected) * 1e-12);
  } else {
    EXPECT_FALSE(std::isfinite(squares));
  }
}

}  // namespace gradwire::test
