#include "runtime/store/model/key_shard.hpp"

#include <algorithm>
#include <utility>

#include "runtime/store/model/schedule.hpp"

namespace gradwire::store {

KeyShard::KeyShard(std::shared_ptr<const KeyInfo> key, int shard)
    : info(std::move(key)), progress(info->layout.pieces_on(shard)) {
  columns.emplace_back(master_type(info->dtype), info->layout.part(shard).count,
                       info->table ? std::optional(info->row_width()) : std::nullopt);
  if (info->unbounded) unbounded = std::make_shared<UnboundedRows>();
}

std::size_t KeyShard::set_optimizer(OptimizerPointer next) {
  const std::size_t wanted = state_names(*info, next.get()).size();
  const bool same_kind = optimizer && next && optimizer->kind == next->kind;
  const std::size_t kept = same_kind ? columns.size() - 1 : 0;
  const auto width = next && is_rowwise(*next) ? std::nullopt : values().width();
  while (columns.size() > 1 + wanted || (columns.size() > 1 && columns.back().width() != width)) {
    columns.pop_back();
  }
  while (columns.size() < 1 + wanted) {
    columns.emplace_back(values().dtype(), values().rows(), width);
  }
  optimizer = std::move(next);
  return kept;
}

void KeyShard::start_state(std::size_t kept, std::size_t first_row) {
  for (std::size_t i = 1 + kept; i < columns.size(); ++i) {
    const Column& state = columns[i];
    const auto fill = [&]<class T>(T start) {
      std::fill(reinterpret_cast<T*>(state.row(first_row)),
                reinterpret_cast<T*>(state.row(state.rows())), start);
    };
    if (state.dtype() == DType::kFloat32) {
      fill(static_cast<float>(optimizer->initial_accumulator_value));
    } else {
      fill(optimizer->initial_accumulator_value);
    }
  }
}

void KeyShard::reset_state(std::size_t kept) {
  start_state(kept, 0);
  if (kept > 0) return;
  for (Progress& piece : progress) piece.updates = 0;
}

double KeyShard::rate(std::size_t position) const {
  if (!optimizer) return 0;
  return scheduled_rate(optimizer->schedule, optimizer->lr.value(), progress[position].rounds) *
         multipliers.lr;
}

bool KeyShard::admit(RoundRows& rows, std::vector<Run>& runs) {
  const std::size_t before = values().rows();
  const bool has_memory = unbounded->admit(rows, progress.front().rounds + 1, columns);
  start_state(0, before);
  std::size_t kept = 0;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    if (rows.indexes[i] == IdList::kAbsent) continue;
    runs[kept++] = {rows.indexes[i] * runs[i].count, runs[i].count, runs[i].gradient};
  }
  runs.resize(kept);
  return has_memory;
}

void KeyShard::update(std::size_t position, std::span<const Run> runs, double clip_factor) {
  const DType dtype = values().dtype();
  if (!optimizer) {
    for (const Run& run : runs) {
      std::byte* const place = values().element(run.offset);
      if (run.gradient != place) convert(dtype, run.gradient, dtype, place, run.count);
    }
    return;
  }
  // Pushes are checked as they are made, but another thread may have changed the optimizer since.
  require_updatable(*info, *optimizer);
  UpdateArrays arrays{.dtype = dtype, .values = values().row(0), .row_width = info->row_width()};
  for (std::size_t i = 1; i < columns.size(); ++i) arrays.state[i - 1] = columns[i].row(0);
  const UpdateStep step{.rate = rate(position),
                        .weight_decay = optimizer->weight_decay.value() * multipliers.weight_decay,
                        .number = ++progress[position].updates,
                        .clip_factor = clip_factor};
  apply_update(*optimizer, step, arrays, runs);
}

}  // namespace gradwire::store
