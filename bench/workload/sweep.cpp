#include "bench/workload/sweep.hpp"

#include <algorithm>

#include "common/text.hpp"

namespace gradwire::bench {
namespace {

template <class Enum>
std::vector<Enum> all_up_to(Enum last) {
  std::vector<Enum> values;
  for (int i = 0; i <= static_cast<int>(last); ++i) values.push_back(static_cast<Enum>(i));
  return values;
}

}  // namespace

std::vector<std::size_t> sweep_counts(std::size_t min_bytes, std::size_t max_bytes, int factor,
                                      std::size_t step_bytes, std::size_t unit_bytes) {
  std::vector<std::size_t> counts;
  for (std::size_t bytes = min_bytes;;) {
    const std::size_t count = std::max<std::size_t>(bytes / unit_bytes, 1);
    if (counts.empty() || counts.back() != count) counts.push_back(count);
    if (step_bytes > 0 ? step_bytes > max_bytes - bytes : bytes > max_bytes / factor) return counts;
    bytes = step_bytes > 0 ? bytes + step_bytes : bytes * factor;
  }
}

std::vector<DType> parse_dtypes(std::string_view text) {
  const std::string name = lowercase(trim(text));
  if (name == "all") return all_up_to(DType::kBool);
  if (name == "half") return {DType::kFloat16};
  if (name == "float") return {DType::kFloat32};
  if (name == "double") return {DType::kFloat64};
  return {parse_dtype(text)};
}

std::vector<ReduceOp> parse_reduce_ops(std::string_view text) {
  const std::string name = lowercase(trim(text));
  if (name == "all") return all_up_to(ReduceOp::kProduct);
  if (name == "avg") return {ReduceOp::kAverage};
  if (name == "prod") return {ReduceOp::kProduct};
  return {parse_reduce_op(text)};
}

}  // namespace gradwire::bench
