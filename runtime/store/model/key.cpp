#include "runtime/store/model/key.hpp"

#include <fmt/format.h>

#include <cstring>

#include "collectives/reduce/reduce.hpp"

namespace gradwire {

std::string to_string(const Key& key) {
  if (const auto* number = std::get_if<std::int64_t>(&key.name)) return std::to_string(*number);
  return "'" + std::get<std::string>(key.name) + "'";
}

namespace store {

void convert(DType from, const std::byte* input, DType to, std::byte* output, std::size_t count) {
  if (count == 0) return;
  if (from == to) {
    std::memcpy(output, input, count * size_of(from));
  } else {
    reduce({.input_type = from, .output_type = to}, {&input, 1}, count, output);
  }
}

std::string describe(const KeyDescription& key) {
  if (key.unbounded) {
    return fmt::format("an unbounded {} table of width {}", to_string(key.dtype), key.shape[1]);
  }
  return fmt::format("a {} {} of shape {}", to_string(key.dtype), key.table ? "table" : "dense key",
                     to_string(key.shape));
}

}  // namespace store
}  // namespace gradwire
