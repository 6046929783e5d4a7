// The tensors that the ranks have agreed on before, each in a slot whose number stands for it in
// later votes. Only the outcomes of votes change it, so it is the same on every rank.
#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/negotiation/descriptor.hpp"

namespace gradwire {

class TensorCache {
 public:
  /// Bounds the memory that ever-changing names can take.
  static constexpr std::size_t kCapacity = 16384;

  struct Entry {
    std::string name;
    std::shared_ptr<const Versions> versions;
    std::list<std::size_t>::iterator use;
  };

  [[nodiscard]] std::optional<std::size_t> find(const std::string& name) const {
    if (is_unnamed(name)) return std::nullopt;
    const auto found = slots_.find(name);
    return found == slots_.end() ? std::nullopt : std::optional(found->second);
  }
  /// Quicker if the name is at the `likely` slot.
  [[nodiscard]] std::optional<std::size_t> find(const std::string& name, std::size_t likely) const {
    return holds(likely) && entries_[likely].name == name ? likely : find(name);
  }
  [[nodiscard]] bool holds(std::size_t slot) const {
    return slot < entries_.size() && entries_[slot].versions;
  }
  [[nodiscard]] const Entry& at(std::size_t slot) const { return entries_[slot]; }

  [[nodiscard]] bool full() const { return slots_.size() == kCapacity; }
  [[nodiscard]] std::size_t least_recently_used() const { return uses_.front(); }
  void touch(std::size_t slot) { uses_.splice(uses_.end(), uses_, entries_[slot].use); }

  /// Takes the lowest free slot, which keeps the bits of a model in few words.
  void insert(const std::string& name, std::shared_ptr<const Versions> versions) {
    const std::size_t slot = free_.empty() ? entries_.size() : free_.extract(free_.begin()).value();
    if (slot == entries_.size()) entries_.emplace_back();
    entries_[slot] = {name, std::move(versions), uses_.insert(uses_.end(), slot)};
    slots_.emplace(name, slot);
  }

  void erase(std::size_t slot) {
    slots_.erase(entries_[slot].name);
    uses_.erase(entries_[slot].use);
    entries_[slot] = {};
    free_.insert(slot);
  }

 private:
  std::vector<Entry> entries_;
  std::unordered_map<std::string, std::size_t> slots_;
  std::list<std::size_t> uses_;
  std::set<std::size_t> free_;
};

}  // namespace gradwire
