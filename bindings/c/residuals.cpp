// The C ABI of residuals: one at a time by name, and in sets.
#include "gradwire/residuals.hpp"

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "bindings/c/boundary.hpp"
#include "gradwire/error.hpp"

struct gw_residual_set {
  gradwire::ResidualSet set;
};

namespace {

using gradwire::CompressionState;
using gradwire::InvalidArgument;
using gradwire::c_abi::guarded;
using gradwire::c_abi::not_null;

gradwire::ResidualSet::Names one_or_all(const char* name) {
  if (name == nullptr) return std::nullopt;
  return std::vector<std::string>{name};
}

}  // namespace

gw_status gw_get_residual(const gw_group* group, const char* name, float* values, size_t capacity,
                          size_t* count) {
  return guarded([&] {
    const std::vector<std::string> names{not_null(name, "name")};
    CompressionState state = not_null(group, "group")->group.compression_state(names);
    const std::vector<float>& residual = state[name];
    *not_null(count, "count") = residual.size();
    if (values == nullptr) return;
    if (capacity < residual.size()) {
      throw InvalidArgument("the residual of '" + names[0] + "' has " +
                            std::to_string(residual.size()) + " values, and there is room for " +
                            std::to_string(capacity));
    }
    std::copy(residual.begin(), residual.end(), values);
  });
}

gw_status gw_set_residual(gw_group* group, const char* name, const float* values, size_t count) {
  return guarded([&] {
    if (count > 0) not_null(values, "values");
    CompressionState state;
    state[not_null(name, "name")].assign(values, values + count);
    not_null(group, "group")->group.load_compression_state(std::move(state));
  });
}

gw_status gw_release_residual(gw_group* group, const char* name) {
  return guarded(
      [&] { not_null(group, "group")->group.release_compression_state(one_or_all(name)); });
}

gw_status gw_residual_set_create(const gw_group* group, const char* kind, gw_residual_set** set) {
  return guarded([&] {
    *not_null(set, "set") = nullptr;
    *set = new gw_residual_set{{not_null(group, "group")->group, not_null(kind, "kind")}};
  });
}

void gw_residual_set_destroy(gw_residual_set* set) { delete set; }

const char* gw_residual_set_prefix(const gw_residual_set* set) {
  return set == nullptr ? "" : set->set.prefix().c_str();
}

gw_status gw_residual_set_commit(gw_residual_set* set, double weight) {
  return guarded([&] { not_null(set, "set")->set.commit(weight); });
}

gw_status gw_residual_set_drop(gw_residual_set* set, const char* name) {
  return guarded([&] { not_null(set, "set")->set.drop(one_or_all(name)); });
}

gw_status gw_residual_set_release(gw_residual_set* set, const char* name) {
  return guarded([&] { not_null(set, "set")->set.release(one_or_all(name)); });
}

gw_status gw_residual_set_save(const gw_residual_set* set, gw_residual_visitor visit,
                               void* context) {
  return guarded([&] {
    not_null(visit, "visit");
    gradwire::SavedResiduals saved = not_null(set, "set")->set.save();
    CompressionState others = std::move(saved.others).value_or(CompressionState{});
    for (const auto& [name, own] : saved.own) others[name].resize(own.size());
    for (const auto& [name, sum] : others) {
      std::vector<float>& own = saved.own[name];
      own.resize(sum.size());
      const gw_saved_residual residual{name.c_str(), own.size(), own.data(), sum.data()};
      visit(&residual, context);
    }
  });
}

gw_status gw_residual_set_load(gw_residual_set* set, int rank, int size,
                               const gw_saved_residual* residuals, size_t count) {
  return guarded([&] {
    if (count > 0) not_null(residuals, "residuals");
    CompressionState own;
    CompressionState others;
    for (const gw_saved_residual& one : std::span(residuals, count)) {
      const std::string name = not_null(one.name, "name");
      if (one.count == 0) continue;
      own[name].assign(not_null(one.own, "own"), one.own + one.count);
      others[name].assign(not_null(one.others, "others"), one.others + one.count);
    }
    not_null(set, "set")->set.load({rank, size, std::move(own), std::move(others)});
  });
}
