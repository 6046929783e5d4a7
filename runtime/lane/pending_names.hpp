// The names of a group's unfinished operations. It has its own lock, so that a caller learns of a
// duplicate at once and never waits for a step of the coordinator.
#pragma once

#include <cstddef>
#include <mutex>
#include <string>
#include <unordered_set>

#include "gradwire/error.hpp"
#include "gradwire/limits.hpp"
#include "runtime/negotiation/descriptor.hpp"

namespace gradwire {

class PendingNames {
 public:
  /// `name` is empty for an unnamed operation. Throws InvalidArgument.
  void claim(const std::string& name) {
    const std::lock_guard lock(mutex_);
    if (is_void_) return;
    if (count_ == kMaxPendingOperations) {
      throw InvalidArgument("this rank has " + std::to_string(count_) +
                            " operations pending, which is the limit: wait for some first");
    }
    if (!name.empty() && !names_.insert(name).second) {
      throw InvalidArgument(quote_name(name) +
                            " is still pending on this rank: wait for it, or use another name");
    }
    ++count_;
  }

  /// Lets the name be claimed again, though its operation still counts as pending.
  void free(const std::string& name) {
    const std::lock_guard lock(mutex_);
    names_.erase(name);
  }

  /// `name` is empty if it has been freed.
  void release(const std::string& name) {
    const std::lock_guard lock(mutex_);
    names_.erase(name);
    --count_;
  }

  /// The job has failed, which is what every later operation must say, whatever its name.
  void make_void() {
    const std::lock_guard lock(mutex_);
    names_.clear();
    is_void_ = true;
  }

  [[nodiscard]] bool contains(const std::string& name) const {
    const std::lock_guard lock(mutex_);
    return names_.contains(name);
  }

 private:
  mutable std::mutex mutex_;
  std::unordered_set<std::string> names_;
  std::size_t count_ = 0;
  bool is_void_ = false;
};

}  // namespace gradwire
