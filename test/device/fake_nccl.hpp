// NCCL for FakeGpus, as strict as the real one may be. A call holds its stream until every peer's
// matching call heads theirs, so ranks that cross their orders hang. Calls that do not match are an
// error, and a call reaches its stream only some polls after it was issued.
#pragma once

#include <memory>
#include <vector>

#include "collectives/device/backend.hpp"

namespace gradwire::test {

class FakeGpus;

class FakeNccl {
 public:
  explicit FakeNccl(FakeGpus& gpus) : gpus_(gpus) {}

  gpu::NcclId new_id();
  std::unique_ptr<gpu::NcclCommunicator> start(const gpu::NcclMember& member, gpu::Stream stream);

  /// From now on this rank's calls never end, and its communicators report an error.
  void cut_off(int rank) { cut_off_ = rank; }
  /// This rank's communicators fail to start, so the other members' never become ready.
  void fail_to_start(int rank) { fails_to_start_ = rank; }
  [[nodiscard]] int started() const { return started_; }
  [[nodiscard]] int aborted() const { return aborted_; }
  [[nodiscard]] int closed() const { return closed_; }
  /// The groups of calls that have been issued, by all ranks.
  [[nodiscard]] int issued() const { return issued_; }

 private:
  struct Clique;
  class Communicator;

  FakeGpus& gpus_;
  std::vector<std::shared_ptr<Clique>> cliques_;
  int cut_off_ = -1;
  int fails_to_start_ = -1;
  int started_ = 0;
  int aborted_ = 0;
  int closed_ = 0;
  int issued_ = 0;
};

}  // namespace gradwire::test
