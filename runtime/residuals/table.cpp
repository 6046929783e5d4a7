#include "runtime/residuals/table.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "gradwire/error.hpp"

namespace gradwire {
namespace {

// In a model's first step every name is new, too. But models seldom have this many tensors of one
// size, or in all, while names with the step in them soon do. Few bytes are let through regardless.
constexpr std::size_t kMaxNewNamesOfOneSize = 256;
constexpr std::size_t kFreeBytesOfOneSize = std::size_t{64} << 20;
constexpr std::size_t kMaxNewNames = 4096;
constexpr std::size_t kFreeBytes = std::size_t{1} << 30;
// A tensor may grow now and then. One that always does is several, under one name.
constexpr int kMaxResizesInARow = 10;

std::size_t bytes_kept_for(std::size_t elements) {
  return elements * sizeof(float) + sizeof(Residual);
}

/// Empty if there is no slash.
std::string_view prefix_of(std::string_view name) { return name.substr(0, name.find('/') + 1); }

}  // namespace

std::ranges::subrange<ResidualTable::ByName::const_iterator> ResidualTable::under(
    std::string prefix) const {
  const auto first = residuals_.lower_bound(prefix);
  ++prefix.back();
  return {first, residuals_.lower_bound(prefix)};
}

Residual& ResidualTable::find_or_make(const std::string& name) {
  std::shared_ptr<Residual>& residual = residuals_[name];
  if (!residual) residual = std::make_shared<Residual>(port_);
  return *residual;
}

std::exception_ptr ResidualTable::admit_new_name(const std::string& name, std::size_t elements) {
  const auto found = new_names_by_size_.find(elements);
  const std::size_t alike = found == new_names_by_size_.end() ? 0 : found->second;
  if ((alike >= kMaxNewNamesOfOneSize && alike * bytes_kept_for(elements) >= kFreeBytesOfOneSize) ||
      (new_names_.size() >= kMaxNewNames && new_names_bytes_ >= kFreeBytes)) {
    return std::make_exception_ptr(InvalidArgument(fmt::format(
        "{}: {} names have been compressed once and never again, and their residuals take {} MiB. "
        "What a codec holds back is sent only when its name returns: give a tensor the same name "
        "in every step, or set error_feedback to false. If the names will return, keep them in a "
        "ResidualSet",
        quote_name(name), new_names_.size(), new_names_bytes_ >> 20)));
  }
  new_names_.emplace(name, elements);
  ++new_names_by_size_[elements];
  new_names_bytes_ += bytes_kept_for(elements);
  return nullptr;
}

std::exception_ptr ResidualTable::admit_size(const std::string& name, std::size_t elements) {
  const Residual::Values& held = residuals_.at(name)->committed();
  if (!held || held->count() == elements) {
    resizes_.erase(name);
    return nullptr;
  }
  if (++resizes_[name] < kMaxResizesInARow) return nullptr;
  return std::make_exception_ptr(InvalidArgument(fmt::format(
      "{} has had another size {} times in a row, and each time lost what its codec held back: "
      "give each tensor a name of its own, or set error_feedback to false",
      quote_name(name), kMaxResizesInARow)));
}

void ResidualTable::forget_new_name(const std::string& name) {
  const auto node = new_names_.extract(name);
  if (!node) return;
  new_names_bytes_ -= bytes_kept_for(node.mapped());
  if (--new_names_by_size_[node.mapped()] == 0) new_names_by_size_.erase(node.mapped());
}

std::exception_ptr ResidualTable::begin_use(Operation& operation) {
  if (!operation.descriptor.compression.keeps_residual()) return nullptr;
  const std::string& name = operation.name;
  const bool tentative = sets_.contains(prefix_of(name));
  const std::size_t elements = operation.input.count();
  if (residuals_.contains(name)) {
    if (auto error = tentative ? nullptr : admit_size(name, elements)) return error;
    forget_new_name(name);
  } else if (auto error = tentative ? nullptr : admit_new_name(name, elements)) {
    return error;
  }
  find_or_make(name).begin_use(tentative);
  operation.residual = residuals_.at(name);
  return nullptr;
}

void ResidualTable::end_use(Operation& operation, bool failed) {
  const std::shared_ptr<Residual> residual = std::exchange(operation.residual, nullptr);
  if (!residual) return;
  residual->end_use(failed);
  if (!residual->committed() && !sets_.contains(prefix_of(operation.name))) {
    replace(operation.name, std::nullopt);
  }
}

ResidualTable::Arrays ResidualTable::committed(const Names& names) const {
  Arrays arrays;
  const auto add = [&](const ByName::value_type& entry) {
    const auto set = sets_.find(prefix_of(entry.first));
    if (set != sets_.end() && set->second.closed) return;
    if (const auto& values = entry.second->committed()) arrays.emplace(entry.first, *values);
  };
  if (!names) {
    std::ranges::for_each(residuals_, add);
    return arrays;
  }
  for (const std::string& name : *names) {
    if (const auto found = residuals_.find(name); found != residuals_.end()) add(*found);
  }
  return arrays;
}

void ResidualTable::replace(const std::string& name, Residual::Values values) {
  forget_new_name(name);
  resizes_.erase(name);
  if (const auto set = sets_.find(prefix_of(name)); set != sets_.end()) {
    set->second.now.replaced = true;
    set->second.others.reset();
    find_or_make(name).replace(std::move(values), set->second.now);
  } else if (values) {
    find_or_make(name).replace(std::move(values), {});
  } else {
    residuals_.erase(name);
  }
}

std::string ResidualTable::open(const std::string& kind) {
  std::string prefix = fmt::format("{}{}/", kind, sets_opened_[kind]++);
  sets_.emplace(prefix, Set{{.joins = joins_}});
  return prefix;
}

void ResidualTable::commit(const std::string& prefix, float weight) {
  Set& set = sets_[prefix];
  const Moment last = std::exchange(set.now, {joins_, set.now.commits + 1}).commit();
  set.others.reset();
  auto [next, end] = under(prefix);
  while (next != end) {
    next->second->commit(set.now, weight);
    next = next->second->is_empty_before(last) ? residuals_.erase(next) : std::next(next);
  }
}

void ResidualTable::drop(const std::string& prefix, const Names& names) {
  if (!names) {
    for (const auto& [name, residual] : under(prefix)) residual->drop();
    return;
  }
  for (const std::string& name : *names) {
    const auto found = residuals_.find(prefix + name);
    if (found != residuals_.end()) found->second->drop();
  }
}

void ResidualTable::release(const std::string& prefix, const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (residuals_.contains(prefix + name)) replace(prefix + name, std::nullopt);
  }
}

void ResidualTable::load(const std::string& prefix, const Arrays& own,
                         std::shared_ptr<const CompressionState> others) {
  for (const auto& [name, residual] : under(prefix)) replace(name, std::nullopt);
  for (const auto& [name, values] : own) replace(prefix + name, values);
  sets_[prefix].others = std::move(others);
}

std::shared_ptr<const CompressionState> ResidualTable::others(const std::string& prefix) const {
  return sets_.at(prefix).others;
}

void ResidualTable::erase(const std::string& prefix) {
  const auto [first, end] = under(prefix);
  residuals_.erase(first, end);
  sets_.erase(prefix);
}

void ResidualTable::count_join() {
  ++joins_;
  for (auto& [prefix, set] : sets_) set = {{.joins = joins_}, set.closed};
}

Moment ResidualTable::now(const std::string& prefix) const {
  const auto set = sets_.find(prefix);
  return set == sets_.end() ? Moment{.joins = joins_} : set->second.now;
}

bool ResidualTable::has_reached(const std::string& prefix, Moment moment) const {
  const auto set = sets_.find(prefix);
  return now(prefix) >= moment.commit() || (set != sets_.end() && set->second.closed);
}

bool ResidualTable::lags_behind(const std::string& prefix, Moment moment) const {
  return std::ranges::any_of(under(prefix),
                             [&](const auto& entry) { return entry.second->lags_behind(moment); });
}

std::optional<ResidualTable::Arrays> ResidualTable::at(const std::string& prefix,
                                                       Moment moment) const {
  Arrays arrays;
  for (const auto& [name, residual] : under(prefix)) {
    const Residual::Values* const found = residual->at(moment);
    if (found == nullptr) return std::nullopt;
    if (const Residual::Values& values = *found)
      arrays.emplace(name.substr(prefix.size()), *values);
  }
  return arrays;
}

const Residual::Values* ResidualTable::at(const std::string& prefix, const std::string& name,
                                          Moment moment) const {
  static const Residual::Values kZeros;
  const auto found = residuals_.find(prefix + name);
  return found == residuals_.end() ? &kZeros : found->second->at(moment);
}

}  // namespace gradwire
