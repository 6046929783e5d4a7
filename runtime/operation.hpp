// One collective that this rank has submitted, from the call to its end.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "common/time.hpp"
#include "runtime/completion.hpp"
#include "runtime/negotiation/descriptor.hpp"
#include "runtime/profiler_range.hpp"

namespace gradwire {

namespace gpu {
class Readiness;
}

class Residual;

struct Operation : Completion {
  /// Empty for an unnamed operation, until the negotiator numbers it.
  std::string name;
  Descriptor descriptor;
  /// Contiguous, and the output too or apart from it, unless it `needs_dense_copy`.
  TensorView input;
  /// On a GPU the copy has to wait until the tensor has been computed.
  bool needs_dense_copy = false;
  /// Set for tensors on a GPU, unless their streams had got to them when they were negotiated.
  std::shared_ptr<gpu::Readiness> readiness;
  /// The caller's output, of any strides.
  std::optional<TensorView> out;
  /// Set while the operation uses it.
  std::shared_ptr<Residual> residual;
  std::uint64_t order = 0;
  ProfilerRange stage;

  TimePoint submitted_at{};
  /// When the vote that settled it began and ended, and its first slice was issued and then had
  /// been encoded. A stage that it never reached keeps the greatest time.
  TimePoint negotiating_at = TimePoint::max();
  TimePoint agreed_at = TimePoint::max();
  TimePoint issued_at = TimePoint::max();
  TimePoint encoded_at = TimePoint::max();
};

}  // namespace gradwire
