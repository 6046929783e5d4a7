#include "runtime/store/model/key.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "collectives/reduce/reduce.hpp"
#include "runtime/store/model/optimizer.hpp"
#include "runtime/store/model/schedule.hpp"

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
  return fmt::format("a {} {} of shape {}", to_string(key.dtype), key.table ? "table" : "dense key",
                     to_string(key.shape));
}

KeyShard::KeyShard(std::shared_ptr<const KeyInfo> key, int shard)
    : info(std::move(key)), progress(info->layout.pieces_on(shard)) {
  Shape shape{static_cast<std::int64_t>(info->layout.part(shard).count)};
  if (info->table) shape.push_back(info->shape[1]);
  values = allocate(master_type(info->dtype), shape);
}

void KeyShard::allocate_state(const std::optional<Optimizer>& optimizer) {
  const std::size_t arrays =
      optimizer && is_floating(info->dtype) ? state_names(*optimizer).size() : 0;
  while (state.size() < arrays) state.push_back(allocate(values.dtype, values.shape));
  state.resize(arrays);
}

void KeyShard::reset_state(const Optimizer& optimizer, std::size_t first) {
  const double start = optimizer.initial_accumulator_value;
  for (std::size_t i = first; i < state.size(); ++i) {
    if (values.dtype == DType::kFloat32) {
      std::fill_n(static_cast<float*>(state[i].data), values.count(), static_cast<float>(start));
    } else {
      std::fill_n(static_cast<double*>(state[i].data), values.count(), start);
    }
  }
  if (first > 0) return;
  for (Progress& piece : progress) piece.updates = 0;
}

double KeyShard::rate(const Optimizer& optimizer, std::size_t position) const {
  return scheduled_rate(optimizer.schedule, *optimizer.lr, progress[position].rounds) *
         multipliers.lr;
}

void KeyShard::update(const std::optional<Optimizer>& optimizer, std::size_t position,
                      std::span<const Run> runs, double clip_factor) {
  if (!optimizer || !is_floating(values.dtype)) {
    for (const Run& run : runs) {
      convert(values.dtype, run.gradient, values.dtype, address(values, run.offset), run.count);
    }
    return;
  }
  UpdateArrays arrays{.dtype = values.dtype, .values = address(values)};
  for (std::size_t i = 0; i < state.size(); ++i) arrays.state[i] = address(state[i]);
  const UpdateStep step{.rate = rate(*optimizer, position),
                        .weight_decay = *optimizer->weight_decay * multipliers.weight_decay,
                        .number = ++progress[position].updates,
                        .clip_factor = clip_factor};
  apply_update(*optimizer, step, arrays, runs);
}

}  // namespace store
}  // namespace gradwire
