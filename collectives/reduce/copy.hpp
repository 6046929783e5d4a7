// A copy for bytes that pass between cores, where it beats memcpy by claiming lines early.
#pragma once

#include "common/memory.hpp"

namespace gradwire {

/// The two must not overlap.
void copy_across_cores(ConstBytes from, std::byte* to);

}  // namespace gradwire
