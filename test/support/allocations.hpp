// Says whose code is running, for a test that makes one of a rank's allocations fail.
#pragma once

#include <utility>

namespace gradwire::test {

inline constexpr int kNoRank = -1;

class Allocating {
 public:
  explicit Allocating(int rank) : outer_(std::exchange(current, rank)) {}
  ~Allocating() { current = outer_; }
  Allocating(const Allocating&) = delete;
  Allocating& operator=(const Allocating&) = delete;

  [[nodiscard]] static int rank() { return current; }

 private:
  static inline thread_local int current = kNoRank;
  int outer_;
};

}  // namespace gradwire::test
