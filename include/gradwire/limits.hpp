// Bounds set well above real use. A call beyond one is refused at once.
#pragma once

#include <cstddef>

namespace gradwire {

inline constexpr std::size_t kMaxNameBytes = 4096;
inline constexpr std::size_t kMaxDimensions = 64;
inline constexpr std::size_t kMaxPendingOperations = std::size_t{1} << 20;
inline constexpr std::size_t kMaxTopKElementsOnGpu = std::size_t{1} << 33;
/// Also how many allreduces with in_norm may follow a member's before the norm is taken.
inline constexpr std::size_t kMaxNormMembers = std::size_t{1} << 16;
/// The float32 elements of a sketch.
inline constexpr std::size_t kSketchSize = 8192;

}  // namespace gradwire
