// The ways by which GPU tensors can travel.
#pragma once

#include <cstdint>

namespace gradwire::gpu {

enum class Route : std::uint8_t { kAuto, kNccl, kStaged };

}  // namespace gradwire::gpu
