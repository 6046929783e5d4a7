#include "test/device/fake_gpus.hpp"

#include <sys/mman.h>

#include <cstring>
#include <thread>

#include "gradwire/error.hpp"
#include "test/device/fake_nccl.hpp"
#include "test/device/host_team.hpp"

namespace gradwire::test {
namespace {

constexpr std::size_t kArenaBytes = std::size_t{4} << 30;
constexpr std::size_t kPageBytes = 4096;
constexpr int kGarbage = 0xdb;

/// Its latest recording. A wait keeps the one that it saw, as in CUDA. Null if it was captured.
using FakeEvent = std::shared_ptr<bool>;

FakeEvent& recording_of(gpu::RawEvent event) { return *static_cast<FakeEvent*>(event); }

}  // namespace

class FakeBackend final : public gpu::Backend {
 public:
  FakeBackend(FakeGpus& gpus, std::string identity, std::string nccl_problem)
      : gpus_(gpus), identity_(std::move(identity)), nccl_problem_(std::move(nccl_problem)) {
    for (gpu::Stream& stream : streams_) stream = &gpus.streams_.emplace_back();
  }

  [[nodiscard]] std::string identity() const override { return identity_; }

  std::byte* allocate(gpu::Space space, std::size_t bytes) override {
    return gpus_.allocate(space, bytes);
  }
  void free(gpu::Space space, std::byte* memory) noexcept override { gpus_.free(space, memory); }

  gpu::RawEvent create_event() override {
    const std::lock_guard lock(gpus_.mutex_);
    ++gpus_.allocations_;
    return new FakeEvent(std::make_shared<bool>(true));
  }
  void destroy_event(gpu::RawEvent event) noexcept override { delete &recording_of(event); }

  void record(gpu::RawEvent event, gpu::Stream stream) override {
    const std::lock_guard lock(gpus_.mutex_);
    if (is_capturing(stream)) return recording_of(event).reset();
    recording_of(event) = std::make_shared<bool>(false);
    gpus_.enqueue(stream, [happened = recording_of(event)] { return *happened = true; });
  }

  bool has_happened(gpu::RawEvent event) override {
    const std::lock_guard lock(gpus_.mutex_);
    if (gpus_.broken_)
      throw TransportError("CUDA failed: an illegal memory access was encountered");
    if (!recording_of(event)) throw TransportError("CUDA failed: the event was captured");
    if (!*recording_of(event)) gpus_.advance();
    return *recording_of(event);
  }

  void wait(gpu::Stream stream, gpu::RawEvent event) override {
    const std::lock_guard lock(gpus_.mutex_);
    gpus_.enqueue(stream, [happened = recording_of(event)] { return *happened; });
  }

  [[nodiscard]] gpu::Stream stream(gpu::Queue queue) const override {
    return streams_.at(static_cast<std::size_t>(queue));
  }

  bool is_capturing(gpu::Stream stream) override {
    const std::lock_guard lock(gpus_.mutex_);
    return gpus_.capturing_.contains(stream);
  }

  void copy(gpu::Stream stream, const std::byte* from, std::byte* to, std::size_t bytes) override {
    gpus_.enqueue(stream, [&gpus = gpus_, from, to, bytes] {
      gpus.expose_device_memory(true);
      std::memcpy(to, from, bytes);
      gpus.bytes_copied_ += bytes;
      return true;
    });
  }

  void launch(gpu::Stream stream, const gpu::Launch& launch) override {
    gpus_.enqueue(stream, [&gpus = gpus_, launch] {
      gpus.expose_device_memory(true);
      run_kernels(launch, gpus.random_);
      ++gpus.launches_;
      return true;
    });
  }

  std::string nccl_problem() override { return nccl_problem_; }
  gpu::NcclId new_nccl_id() override { return gpus_.nccl().new_id(); }
  std::unique_ptr<gpu::NcclCommunicator> start_nccl(const gpu::NcclMember& member) override {
    return gpus_.nccl().start(member, stream(gpu::Queue::kWire));
  }

 private:
  FakeGpus& gpus_;
  std::string identity_;
  std::string nccl_problem_;
  std::array<gpu::Stream, gpu::kQueues.size()> streams_{};
};

FakeGpus::FakeGpus(unsigned seed)
    : random_(seed),
      arena_(static_cast<std::byte*>(mmap(nullptr, kArenaBytes, PROT_NONE,
                                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))),
      nccl_(std::make_unique<FakeNccl>(*this)) {}

FakeGpus::~FakeGpus() { munmap(arena_, kArenaBytes); }

std::unique_ptr<gpu::Backend> FakeGpus::open(std::string identity, std::string nccl_problem) {
  const std::lock_guard lock(mutex_);
  return std::make_unique<FakeBackend>(*this, std::move(identity), std::move(nccl_problem));
}

void FakeGpus::expose_device_memory(bool exposed) {
  if (std::exchange(exposed_, exposed) == exposed) return;
  mprotect(arena_, round_up(arena_used_, kPageBytes), exposed ? PROT_READ | PROT_WRITE : PROT_NONE);
}

void FakeGpus::set_capturing(gpu::Stream stream, bool is_capturing) {
  const std::lock_guard lock(mutex_);
  if (is_capturing) {
    capturing_.insert(stream);
  } else {
    capturing_.erase(stream);
  }
}

bool FakeGpus::is_dry(gpu::Stream stream) {
  const std::lock_guard lock(mutex_);
  advance();
  return static_cast<Works*>(stream)->empty();
}

void FakeGpus::free(gpu::Space space, std::byte* memory) {
  if (space == gpu::Space::kPinned) return std::free(memory);
  const std::lock_guard lock(mutex_);
  allocated_bytes_ -= allocated_.extract(memory).mapped();
}

std::byte* FakeGpus::allocate(gpu::Space space, std::size_t bytes) {
  while (allocates_behind_ != nullptr && !is_dry(allocates_behind_)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  const std::lock_guard lock(mutex_);
  ++allocations_;
  bytes = round_up(bytes, 256);
  if (space == gpu::Space::kPinned) {
    return static_cast<std::byte*>(std::memset(std::aligned_alloc(256, bytes), kGarbage, bytes));
  }
  if (arena_used_ + bytes > kArenaBytes || allocated_bytes_ + bytes > capacity_bytes_)
    return nullptr;
  std::byte* const memory = arena_ + std::exchange(arena_used_, arena_used_ + bytes);
  allocated_bytes_ += allocated_[memory] = bytes;
  expose_device_memory(true);
  std::memset(memory, kGarbage, bytes);
  expose_device_memory(false);
  return memory;
}

void FakeGpus::enqueue(gpu::Stream stream, std::function<bool()> work) {
  const std::lock_guard lock(mutex_);
  (stream == nullptr ? streams_.front() : *static_cast<Works*>(stream)).push_back(std::move(work));
}

std::shared_ptr<bool> FakeGpus::block(gpu::Stream stream) {
  auto open = std::make_shared<bool>(false);
  enqueue(stream, [open] { return *open; });
  return open;
}

void FakeGpus::advance() {
  const std::lock_guard lock(mutex_);
  for (Works& works : streams_) {
    if (works.empty() || random_() % 6 != 0) continue;
    for (unsigned most = 1 + random_() % 6; most > 0 && !works.empty() && works.front()(); --most) {
      works.pop_front();
    }
  }
  expose_device_memory(false);
}

}  // namespace gradwire::test
