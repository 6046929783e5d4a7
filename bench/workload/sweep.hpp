// The sizes, types and operators that a collective is measured at, in nccl-tests' spellings.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "gradwire/dtype.hpp"

namespace gradwire::bench {

/// The sizes from `min_bytes` to `max_bytes`, growing by `step_bytes`, or by `factor` if that is 0.
/// Each is counted in whole units of `unit_bytes`, at least one, and no count comes twice.
std::vector<std::size_t> sweep_counts(std::size_t min_bytes, std::size_t max_bytes, int factor,
                                      std::size_t step_bytes, std::size_t unit_bytes);

/// One type, as gradwire or nccl-tests names it ("float32", "float"), or "all".
std::vector<DType> parse_dtypes(std::string_view text);
/// Likewise one operator ("average", "avg"), or "all".
std::vector<ReduceOp> parse_reduce_ops(std::string_view text);

}  // namespace gradwire::bench
