// The two halves of reduce(), each compiled for every SIMD level.
#pragma once

#include "collectives/reduce/reduce.hpp"

namespace gradwire {

struct ReduceBuffers {
  std::span<const std::byte* const> inputs;
  std::size_t count = 0;
  std::byte* output = nullptr;
  std::byte* second_output = nullptr;
};

void reduce_floating(const ReduceStep& step, const ReduceBuffers& buffers);
void reduce_integers(const ReduceStep& step, const ReduceBuffers& buffers);

}  // namespace gradwire
