// Lets a thread sleep until there is news, from its own process or, in shared memory, another.
// Ringing costs a system call only when somebody sleeps.
#pragma once

#include <atomic>
#include <cstdint>

#include "common/memory.hpp"
#include "common/time.hpp"

namespace gradwire {

/// Zeroed memory is a valid doorbell.
class alignas(kCacheLineBytes) Doorbell {
 public:
  /// Read this before looking for work, and pass it to sleep, so that no ring in between is lost.
  [[nodiscard]] std::uint32_t rings() const { return rings_.load(); }

  /// Returns after `limit`, or as soon as rings() differs from `seen`.
  void sleep(std::uint32_t seen, Duration limit);

  void ring() {
    rings_.fetch_add(1);
    if (sleeping_.load() != 0 && sleeping_.exchange(0) != 0) wake_sleepers();
  }

 private:
  void wake_sleepers();

  std::atomic<std::uint32_t> rings_ = 0;
  std::atomic<std::uint32_t> sleeping_ = 0;
};

}  // namespace gradwire
