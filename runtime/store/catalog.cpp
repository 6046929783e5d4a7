#include "runtime/store/catalog.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace gradwire::store {
namespace {

void count_elements(const KeyInfo& key, std::vector<std::size_t>& elements) {
  if (key.table) return;
  for (int shard = 0; shard < std::ssize(elements); ++shard) {
    elements[shard] += key.layout.elements_on(shard);
  }
}

}  // namespace

std::vector<KeyPointer> Catalog::place(const std::vector<KeyDescription>& keys) const {
  const std::lock_guard lock(mutex_);
  std::vector<std::size_t> elements = elements_;
  std::vector<KeyPointer> placed;
  for (const KeyDescription& key : keys) {
    const auto emptiest = std::min_element(elements.begin(), elements.end()) - elements.begin();
    const Layout layout =
        key.table ? Layout::table(key.shape[0], key.shape[1], ranks_)
                  : Layout::dense(element_count(key.shape), ranks_, static_cast<int>(emptiest),
                                  fragment_bytes_ / size_of(key.dtype));
    placed.push_back(
        std::make_shared<KeyInfo>(KeyInfo{key, by_id_.size() + placed.size(), layout}));
    count_elements(*placed.back(), elements);
  }
  return placed;
}

void Catalog::add(const KeyPointer& key) {
  const std::lock_guard lock(mutex_);
  by_name_.emplace(key->key, key);
  by_id_.push_back(key);
  count_elements(*key, elements_);
}

KeyPointer Catalog::find(const Key& key) const {
  const std::lock_guard lock(mutex_);
  const auto found = by_name_.find(key);
  return found == by_name_.end() ? nullptr : found->second;
}

KeyPointer Catalog::at(const Key& key) const {
  if (KeyPointer found = find(key)) return found;
  throw InvalidArgument(
      fmt::format("the store has no key {}: make it with init or init_rows first", to_string(key)));
}

std::vector<KeyPointer> Catalog::keys() const {
  const std::lock_guard lock(mutex_);
  return by_id_;
}

std::vector<KeyPointer> Catalog::keys(const std::optional<std::vector<Key>>& names) const {
  if (!names) return keys();
  std::vector<KeyPointer> found;
  for (const Key& name : *names) found.push_back(at(name));
  return found;
}

OptimizerPointer Catalog::optimizer(const KeyInfo& key) const {
  const OptimizerPointer own = chosen_optimizer(&key);
  return own ? own : chosen_optimizer(nullptr);
}

OptimizerPointer Catalog::chosen_optimizer(const KeyInfo* key) const {
  const std::lock_guard lock(mutex_);
  if (key == nullptr) return optimizer_;
  const auto own = optimizer_by_id_.find(key->id);
  return own == optimizer_by_id_.end() ? nullptr : own->second;
}

void Catalog::set_optimizer(const KeyInfo* key, OptimizerPointer optimizer) {
  const std::lock_guard lock(mutex_);
  (key == nullptr ? optimizer_ : optimizer_by_id_[key->id]) = std::move(optimizer);
}

Compression Catalog::compression(const KeyInfo& key) const {
  const std::lock_guard lock(mutex_);
  const auto own = compression_by_id_.find(key.id);
  if (own != compression_by_id_.end()) return own->second;
  return key.table ? Compression{} : compression_.value_or(Compression{});
}

bool Catalog::has_own_codec(const KeyInfo& key) const {
  return chosen_compression(&key).value_or(Compression{}).enabled();
}

std::optional<Compression> Catalog::chosen_compression(const KeyInfo* key) const {
  const std::lock_guard lock(mutex_);
  if (key == nullptr) return compression_;
  const auto own = compression_by_id_.find(key->id);
  return own == compression_by_id_.end() ? std::nullopt : std::optional(own->second);
}

void Catalog::set_compression(const Compression& compression,
                              const std::optional<std::vector<KeyPointer>>& keys) {
  const std::lock_guard lock(mutex_);
  if (!keys) {
    compression_ = compression;
    return compression_by_id_.clear();
  }
  for (const KeyPointer& key : *keys) compression_by_id_[key->id] = compression;
}

}  // namespace gradwire::store
