// GPUs and NCCL in one process, behind the seam. No call does its work: it waits on a stream, and
// streams advance at random while somebody polls. Device memory is out of the host's reach, and
// begins and ends as garbage.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <vector>

#include "collectives/device/backend.hpp"

namespace gradwire::test {

class FakeNccl;

class FakeGpus {
 public:
  explicit FakeGpus(unsigned seed);
  ~FakeGpus();
  FakeGpus(const FakeGpus&) = delete;
  FakeGpus& operator=(const FakeGpus&) = delete;

  /// Each has three streams of its own.
  std::unique_ptr<gpu::Backend> open(std::string identity, std::string nccl_problem = {});

  /// Queues `work`, which is tried again until it returns true.
  void enqueue(gpu::Stream stream, std::function<bool()> work);
  /// Holds the stream up until the flag is set.
  std::shared_ptr<bool> block(gpu::Stream stream);
  /// Runs the next work of a few streams.
  void advance();

  [[nodiscard]] FakeNccl& nccl() { return *nccl_; }
  /// Of memory and of events.
  [[nodiscard]] std::size_t allocations() const { return allocations_; }
  [[nodiscard]] std::size_t bytes_copied() const { return bytes_copied_; }
  [[nodiscard]] std::size_t launches() const { return launches_; }
  /// From now on every poll throws, as after a fault in a kernel.
  void break_down() { broken_ = true; }
  /// Leaves only so much device memory, beyond what is allocated now.
  void limit_memory(std::size_t free_bytes) { capacity_bytes_ = allocated_bytes_ + free_bytes; }
  /// From now on an allocation returns only once this stream has run dry, as CUDA's may.
  void allocate_behind(gpu::Stream stream) { allocates_behind_ = stream; }
  /// While a graph captures a stream, an event that is recorded on it cannot be asked after.
  void set_capturing(gpu::Stream stream, bool is_capturing);

 private:
  friend class FakeBackend;
  friend class FakeNccl;
  using Works = std::deque<std::function<bool()>>;

  std::byte* allocate(gpu::Space space, std::size_t bytes);
  void free(gpu::Space space, std::byte* memory);
  bool is_dry(gpu::Stream stream);
  void expose_device_memory(bool exposed);

  std::recursive_mutex mutex_;
  std::mt19937 random_;
  /// The first is the default stream.
  std::deque<Works> streams_{1};
  std::byte* arena_;
  std::size_t arena_used_ = 0;
  std::map<std::byte*, std::size_t> allocated_;
  std::size_t allocated_bytes_ = 0;
  std::size_t capacity_bytes_ = SIZE_MAX;
  std::atomic<gpu::Stream> allocates_behind_ = nullptr;
  std::set<gpu::Stream> capturing_;
  bool exposed_ = false;
  std::size_t allocations_ = 0;
  std::size_t bytes_copied_ = 0;
  std::size_t launches_ = 0;
  bool broken_ = false;
  std::unique_ptr<FakeNccl> nccl_;
};

}  // namespace gradwire::test
