#include "runtime/negotiation/waiting_room.hpp"

#include <utility>

namespace gradwire {
namespace {

std::uint64_t bit_of(std::size_t slot) { return std::uint64_t{1} << (slot % SlotWord::kSlots); }

}  // namespace

void WaitingRoom::put(Pointer operation) {
  Pointer& place = by_name_[operation->name];
  place = std::move(operation);
}

void WaitingRoom::put(Pointer operation, std::size_t slot) {
  if (slot >= by_slot_.size()) {
    bits_.resize(slot / SlotWord::kSlots + 1);
    by_slot_.resize(bits_.size() * SlotWord::kSlots);
  }
  by_slot_[slot] = std::move(operation);
  bits_[slot / SlotWord::kSlots] |= bit_of(slot);
  ++slots_in_use_;
}

WaitingRoom::Pointer WaitingRoom::take(const std::string& name) {
  auto node = by_name_.extract(name);
  return node.empty() ? nullptr : std::move(node.mapped());
}

WaitingRoom::Pointer WaitingRoom::take(std::size_t slot) {
  if (slot >= by_slot_.size() || !by_slot_[slot]) return nullptr;
  bits_[slot / SlotWord::kSlots] &= ~bit_of(slot);
  --slots_in_use_;
  return std::exchange(by_slot_[slot], nullptr);
}

std::vector<SlotWord> WaitingRoom::slots_in_use() const {
  std::vector<SlotWord> words;
  for (std::size_t index = 0; index < bits_.size(); ++index) {
    if (bits_[index] != 0) words.push_back({index, bits_[index]});
  }
  return words;
}

std::vector<WaitingRoom::Pointer> WaitingRoom::all() const {
  std::vector<Pointer> operations;
  operations.reserve(by_name_.size() + slots_in_use_);
  for (const auto& [name, operation] : by_name_) operations.push_back(operation);
  for_each_slot(slots_in_use(), [&](std::size_t slot) { operations.push_back(by_slot_[slot]); });
  return operations;
}

}  // namespace gradwire
