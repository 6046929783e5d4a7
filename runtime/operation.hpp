// One collective that this rank has submitted, from the call to its end.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "common/time.hpp"
#include "runtime/completion.hpp"
#include "runtime/negotiation/descriptor.hpp"

namespace gradwire {

struct Operation : Completion {
  /// Empty for an unnamed operation, until the negotiator numbers it.
  std::string name;
  Descriptor descriptor;
  /// Contiguous. It is the output too, or lies apart from it.
  TensorView input;
  /// The caller's output, of any strides.
  std::optional<TensorView> out;
  std::uint64_t order = 0;

  TimePoint submitted_at{};
  /// When the round that settled it began and ended, and its first slice was issued and then had
  /// been encoded. A stage that it never reached keeps the greatest time.
  TimePoint negotiating_at = TimePoint::max();
  TimePoint agreed_at = TimePoint::max();
  TimePoint issued_at = TimePoint::max();
  TimePoint encoded_at = TimePoint::max();
};

}  // namespace gradwire
