// Gives a failed allocation a message.
#pragma once

#include <fmt/format.h>

#include <string_view>

#include "common/memory.hpp"
#include "gradwire/error.hpp"

namespace gradwire {

inline OutOfMemory out_of_memory(const std::bad_alloc& failure, std::string_view wanted_for) {
  const auto* sized = dynamic_cast<const AllocationFailure*>(&failure);
  OutOfMemory error(fmt::format("out of memory: cannot allocate {} for {}",
                                sized != nullptr ? fmt::format("{} bytes", sized->bytes) : "more",
                                wanted_for));
  return error;
}

}  // namespace gradwire
