// Group's methods that save, restore and release the residuals of error feedback.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "collectives/device/residual.hpp"
#include "gradwire/group.hpp"
#include "runtime/driver.hpp"
#include "runtime/lane/lane.hpp"

namespace gradwire {
namespace {

using Names = std::optional<std::vector<std::string>>;

void require_idle(Lane& lane, const std::string& name) {
  if (lane.names().contains(name)) {
    throw StateError(fmt::format("the residual of {} is in use: wait for that operation first",
                                 quote_name(name)));
  }
}

// Those of `names`, or all, that have a residual.
std::vector<std::string> select_idle(Lane& lane, const Names& names) {
  std::vector<std::string> selected = names.value_or(std::vector<std::string>{});
  if (!names) {
    for (const auto& [name, residual] : lane.residuals()) selected.push_back(name);
  }
  for (const std::string& name : selected) require_idle(lane, name);
  std::erase_if(selected,
                [&](const std::string& name) { return !lane.residuals().contains(name); });
  return selected;
}

std::vector<std::byte> serialise(const CompressionState& state) {
  WireWriter writer;
  writer.number(state.size());
  for (const auto& [name, residual] : state) {
    writer.text(name);
    writer.number(residual.size());
    writer.raw(std::as_bytes(std::span(residual)));
  }
  return writer.take();
}

CompressionState read_state(WireReader& reader) {
  CompressionState state;
  for (std::size_t count = reader.length(); count > 0; --count) {
    std::vector<float>& residual = state[std::string(reader.text())];
    residual.resize(reader.length());
    copy_bytes(reader.raw(residual.size() * sizeof(float)),
               reinterpret_cast<std::byte*>(residual.data()));
  }
  return state;
}

CompressionState even_share(const std::vector<CompressionState>& states, int ranks) {
  std::map<std::string, std::vector<const std::vector<float>*>> by_name;
  for (const CompressionState& state : states) {
    for (const auto& [name, residual] : state) by_name[name].push_back(&residual);
  }
  CompressionState shares;
  for (const auto& [name, residuals] : by_name) {
    std::vector<double> sum(residuals.front()->size());
    for (const std::vector<float>* residual : residuals) {
      if (residual->size() != sum.size()) {
        throw InvalidArgument(fmt::format("the saved residuals of {} have {} and {} elements",
                                          quote_name(name), sum.size(), residual->size()));
      }
      std::transform(sum.begin(), sum.end(), residual->begin(), sum.begin(), std::plus());
    }
    std::vector<float>& share = shares[name];
    share.reserve(sum.size());
    for (const double total : sum) share.push_back(static_cast<float>(total / ranks));
  }
  return shares;
}

}  // namespace

CompressionState Group::compression_state(const Names& names) const {
  CompressionState state;
  driver_->with_coordinator([&](Coordinator&) {
    for (const std::string& name : select_idle(lane(), names)) {
      const TensorView residual = gpu::on_host(lane().residuals().at(name).value(), driver_->gpu());
      const auto values = residual.values<const float>();
      state[name].assign(values.begin(), values.end());
    }
  });
  return state;
}

void Group::load_compression_state(CompressionState state) {
  for (const auto& [name, residual] : state) {
    if (!std::all_of(residual.begin(), residual.end(), [](float x) { return std::isfinite(x); })) {
      throw InvalidArgument(fmt::format("the residual of {} holds inf or NaN", quote_name(name)));
    }
  }
  driver_->with_coordinator([&](Coordinator&) {
    for (const auto& [name, residual] : state) require_idle(lane(), name);
    for (auto& [name, residual] : state) {
      const auto values = std::make_shared<std::vector<float>>(std::move(residual));
      lane().residuals()[name].emplace(view(*values)).owner = values;
    }
  });
}

void Group::release_compression_state(const Names& names) {
  driver_->with_coordinator([&](Coordinator&) {
    for (const std::string& name : select_idle(lane(), names)) lane().residuals().erase(name);
  });
}

std::vector<CompressionState> Group::gather_compression_state(const Names& names) {
  const auto own = std::make_shared<std::vector<std::byte>>(serialise(compression_state(names)));
  const TensorView all = allgather(
      {.data = own->data(), .dtype = DType::kUInt8, .shape = {std::ssize(*own)}, .owner = own},
      {.name = "gradwire.gather_compression_state"});
  WireReader reader({static_cast<const std::byte*>(all.data), all.bytes()});
  std::vector<CompressionState> states;
  while (!reader.rest().empty()) states.push_back(read_state(reader));
  if (std::ssize(states) != size()) {
    throw PeerError("gather_compression_state needs every rank, and one has called join");
  }
  return states;
}

void Group::load_gathered_compression_state(const std::vector<CompressionState>& states) {
  std::ignore = lane();
  load_compression_state(std::ssize(states) == size() ? states[static_cast<std::size_t>(rank_)]
                                                      : even_share(states, size()));
}

}  // namespace gradwire
