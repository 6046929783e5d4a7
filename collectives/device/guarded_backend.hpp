// Puts a deadline on every call to CUDA and NCCL.
//
// Any of them can block: freeing memory or loading a kernel waits for the whole device, and holds
// up the process's other threads meanwhile. If the device is running an NCCL kernel whose peer is
// gone, that lasts for ever, and the coordinator cannot notice its own timeout. So a thread that
// never calls CUDA watches the calls. It aborts the communicators, which ends their kernels, and
// the late call then throws TimeoutError. A call that stays blocked even so ends the process.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "collectives/device/backend.hpp"

namespace gradwire::gpu {

class GuardedBackend final : public Backend {
 public:
  /// A `limit` of zero means never.
  GuardedBackend(std::unique_ptr<Backend> inner, Duration limit);
  ~GuardedBackend() override;
  GuardedBackend(const GuardedBackend&) = delete;
  GuardedBackend& operator=(const GuardedBackend&) = delete;

  [[nodiscard]] bool has_communicators() const { return !communicators().empty(); }
  /// Aborts every communicator, and returns whether they ended within `limit`. The job has failed
  /// by then, so calls are let through again, for the sake of cleaning up.
  bool abort_nccl(Duration limit);

  [[nodiscard]] std::string identity() const override { return inner_->identity(); }
  std::byte* allocate(Space space, std::size_t bytes) override;
  void free(Space space, std::byte* memory) noexcept override;
  RawEvent create_event() override;
  void destroy_event(RawEvent event) noexcept override;
  void record(RawEvent event, Stream stream) override;
  bool has_happened(RawEvent event) override;
  void wait(Stream stream, RawEvent event) override;
  [[nodiscard]] Stream stream(Queue queue) const override { return inner_->stream(queue); }
  bool is_capturing(Stream stream) override;
  void copy(Stream stream, const std::byte* from, std::byte* to, std::size_t bytes) override;
  void launch(Stream stream, const Launch& launch) override;
  std::string nccl_problem() override { return inner_->nccl_problem(); }
  NcclId new_nccl_id() override;
  /// The communicator must not outlive this.
  std::unique_ptr<NcclCommunicator> start_nccl(const NcclMember& member) override;

 private:
  class Call;
  class Communicator;

  template <class Function>
  auto guard(const char* doing, Function function);
  void throw_if_late() const;
  [[nodiscard]] std::vector<std::shared_ptr<NcclCommunicator>> communicators() const;
  void watch();

  std::unique_ptr<Backend> inner_;
  Duration limit_;

  mutable std::mutex mutex_;  // guards the rest, and is never held across a call
  std::vector<Call*> calls_;
  std::vector<std::weak_ptr<NcclCommunicator>> communicators_;
  /// Set once a call has been late. What the aborted kernels have left is no result.
  std::string complaint_;
  bool stopping_ = false;
  std::condition_variable stop_;
  std::thread watcher_;
};

}  // namespace gradwire::gpu
