// Memory that grows without a second copy of what it holds, and how much more a process can have.
#pragma once

#include <cstddef>
#include <filesystem>

#include "common/memory.hpp"

namespace gradwire {

class GrowingMemory {
 public:
  explicit GrowingMemory(std::size_t bytes) { reserve(bytes); }
  ~GrowingMemory() { release(); }
  GrowingMemory(const GrowingMemory&) = delete;
  GrowingMemory& operator=(const GrowingMemory&) = delete;

  /// Never null, and aligned like allocate_bytes. It may move in reserve.
  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  /// Keeps the contents, also if it throws AllocationFailure.
  void reserve(std::size_t bytes);

 private:
  void release();

  std::byte* data_ = nullptr;
  std::size_t bytes_ = 0;
};

/// What is left under the tightest of the host's memory, the limits of this process's cgroups and
/// `ulimit -v`. Past the first two an allocation succeeds, and the kernel kills whoever uses it.
std::size_t available_memory_bytes(const std::filesystem::path& root = "/");

}  // namespace gradwire
