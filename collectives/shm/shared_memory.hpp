// A mapping that the ranks of a host share. It is a System V segment that is marked for removal as
// it is made, so nothing is left however the job ends, and freeing it waits for no peer.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

namespace gradwire {

class SharedMemory {
 public:
  /// Creates a zeroed segment. Both report a failure through problem().
  explicit SharedMemory(std::size_t bytes);
  /// Attaches to the segment that has this key(), while its creator holds it.
  SharedMemory(std::size_t bytes, const std::string& key);

  /// Null after a failure.
  [[nodiscard]] const std::shared_ptr<void>& mapping() const { return mapping_; }
  /// Empty after a failure.
  [[nodiscard]] const std::string& key() const { return key_; }
  /// Why there is no mapping, or empty.
  [[nodiscard]] const std::string& problem() const { return problem_; }

 private:
  void attach(int id);

  std::shared_ptr<void> mapping_;
  std::string key_;
  std::string problem_;
};

}  // namespace gradwire
