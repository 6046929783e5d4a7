// This rank's operations that the ranks have not agreed on yet. One that a bit stands for is kept
// at its slot of the tensor cache, so that settling it takes no look-up by name.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/negotiation/ballot.hpp"
#include "runtime/operation.hpp"

namespace gradwire {

class WaitingRoom {
 public:
  using Pointer = std::shared_ptr<Operation>;

  void put(Pointer operation);
  void put(Pointer operation, std::size_t slot);

  /// Each finds only what was put in the same way, and otherwise returns null.
  Pointer take(const std::string& name);
  Pointer take(std::size_t slot);

  [[nodiscard]] bool empty() const { return by_name_.empty() && slots_in_use_ == 0; }
  [[nodiscard]] std::vector<SlotWord> slots_in_use() const;
  [[nodiscard]] std::vector<Pointer> all() const;

 private:
  std::unordered_map<std::string, Pointer> by_name_;
  std::vector<Pointer> by_slot_;
  std::vector<std::uint64_t> bits_;
  std::size_t slots_in_use_ = 0;
};

}  // namespace gradwire
