// Copies for bytes that pass between cores, where they beat memcpy by claiming lines early.
#pragma once

#include <cstdint>

#include "common/memory.hpp"

namespace gradwire {

/// Where a copy is to end up. Writing past the cache saves fetching lines only to overwrite them.
enum class CopyTarget : std::uint8_t { kCache, kMemory };

/// The two must not overlap.
void copy_across_cores(ConstBytes from, std::byte* to, CopyTarget target = CopyTarget::kCache);

/// Copies `cell` to `to`, and then `from` to `cell`, in one visit to each line of the cell. `from`
/// is no longer than `to`, and none of the three overlap.
void relay_across_cores(ConstBytes from, std::byte* cell, Bytes to, CopyTarget target);

}  // namespace gradwire
