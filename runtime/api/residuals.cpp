// Group's methods that save, restore and release the residuals of error feedback.

#include <fmt/format.h>

#include <utility>

#include "gradwire/group.hpp"
#include "runtime/api/residual_states.hpp"
#include "runtime/driver.hpp"
#include "runtime/lane/lane.hpp"

namespace gradwire {
namespace {

using Names = ResidualTable::Names;

void require_idle(Lane& lane, const std::string& name) {
  if (lane.names().contains(name)) {
    throw StateError(fmt::format("the residual of {} is in use: wait for that operation first",
                                 quote_name(name)));
  }
}

ResidualTable::Arrays select_idle(Lane& lane, const Names& names) {
  ResidualTable::Arrays selected = lane.residuals().committed(names);
  for (const std::string& name : names.value_or(std::vector<std::string>{}))
    require_idle(lane, name);
  for (const auto& [name, values] : selected) require_idle(lane, name);
  return selected;
}

}  // namespace

CompressionState Group::compression_state(const Names& names) const {
  ResidualTable::Arrays arrays;
  driver_->with_coordinator([&](Coordinator&) { arrays = select_idle(lane(), names); });
  return copy_out(arrays, *driver_);
}

void Group::load_compression_state(CompressionState state) {
  ResidualTable::Arrays arrays = as_arrays(std::move(state));
  driver_->with_coordinator([&](Coordinator&) {
    ResidualTable& table = lane().residuals();
    for (const auto& [name, values] : arrays) require_idle(lane(), name);
    for (auto& [name, values] : arrays) table.replace(name, std::move(values));
  });
}

void Group::release_compression_state(const Names& names) {
  driver_->with_coordinator([&](Coordinator&) {
    for (const auto& [name, values] : select_idle(lane(), names)) {
      lane().residuals().replace(name, std::nullopt);
    }
  });
}

std::vector<CompressionState> Group::gather_compression_state(const Names& names,
                                                              std::optional<int> root) {
  return gather_states(*this, compression_state(names), root);
}

void Group::load_gathered_compression_state(const std::vector<CompressionState>& states) {
  std::ignore = lane();
  load_compression_state(share_of_gathered(states, rank_, size()));
}

}  // namespace gradwire
