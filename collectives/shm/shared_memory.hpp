// A mapping that the ranks of a host share. It has a name in /dev/shm only while they attach, so
// nothing is left there however the job ends, and freeing it waits for no peer.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

namespace gradwire {

class SharedMemory {
 public:
  /// Creates the zeroed segment `name`, or attaches to it. A failure is reported by problem().
  SharedMemory(std::string name, std::size_t bytes);
  /// Removes the name: destroy this once every rank has attached. The mapping lives on.
  ~SharedMemory();
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;

  /// Null after a failure.
  [[nodiscard]] const std::shared_ptr<void>& mapping() const { return mapping_; }
  /// Why there is no mapping, or empty.
  [[nodiscard]] const std::string& problem() const { return problem_; }

 private:
  std::string name_;
  std::shared_ptr<void> mapping_;
  std::string problem_;
};

}  // namespace gradwire
