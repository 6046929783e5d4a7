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
  TimePoint submitted_at{};
  std::uint64_t order = 0;
};

}  // namespace gradwire
