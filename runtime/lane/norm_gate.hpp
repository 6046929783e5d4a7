// Keeps a norm in its place among the allreduces of its members. The ranks may agree on operations
// in another order than they were submitted in, so a norm is kept from negotiation until the
// members before it are agreed, and a later allreduce of a member until the norm is.
#pragma once

#include <memory>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "runtime/operation.hpp"

namespace gradwire {

/// It ignores operations that have nothing to do with a norm.
class NormGate {
 public:
  using Operations = std::vector<std::shared_ptr<Operation>>;

  /// In the order of submission.
  void add(const Operation& operation);
  /// The operation is otherwise ready for negotiation. Returns whether it is kept for now.
  bool keeps(const std::shared_ptr<Operation>& operation);
  /// It is agreed, or has ended. May be repeated.
  void settle(const Operation& operation);

  /// Whether none is kept, or waits to be taken.
  [[nodiscard]] bool empty() const { return blocked_.empty(); }
  /// Removes and returns those that were kept, and may now be negotiated.
  Operations take_ready();
  [[nodiscard]] Operations waiting() const;

 private:
  using Set = std::unordered_set<const Operation*>;
  struct Blocked {
    const Operation* operation;
    Set behind;
    std::shared_ptr<Operation> kept{};
  };

  // Those that are not settled.
  std::unordered_map<std::string, const Operation*> members_;
  Set norms_;
  std::vector<Blocked> blocked_;
};

}  // namespace gradwire
