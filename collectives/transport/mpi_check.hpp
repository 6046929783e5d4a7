// Turning MPI's return codes and `int` counts into something safe.
#pragma once

#include <fmt/format.h>
#include <mpi.h>

#include <array>
#include <climits>
#include <cstddef>
#include <string_view>

#include "gradwire/error.hpp"

namespace gradwire {

inline void check_mpi(int code, std::string_view call) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw TransportError(fmt::format("{} failed: {}", call, text.data()));
}

inline int mpi_count(std::size_t count) {
  if (count > INT_MAX) {
    throw TransportError(fmt::format("a message of {} elements is too long for MPI", count));
  }
  return static_cast<int>(count);
}

}  // namespace gradwire
