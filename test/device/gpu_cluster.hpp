// A simulated job in which each rank has a fake GPU, and a trainer on it.
#pragma once

#include <gmock/gmock.h>

#include <numeric>

#include "runtime/lane/lane.hpp"
#include "test/device/fake_gpus.hpp"
#include "test/device/fake_nccl.hpp"
#include "test/device/trainer.hpp"
#include "test/support/cluster.hpp"

namespace gradwire::test {

struct Hardware {
  bool shared_gpu = false;
  std::string nccl_problem{};
};

class GpuCluster {
 public:
  GpuCluster(const std::vector<int>& host_ids, const Settings& settings, unsigned seed = 0,
             const Hardware& hardware = {})
      : gpus_(seed), cluster_(host_ids, settings, seed) {
    for (int rank = 0; rank < cluster_.size(); ++rank) {
      const std::string identity = hardware.shared_gpu ? "shared" : std::to_string(rank);
      trainers_.emplace_back(gpus_.open(identity));
      cluster_.coordinator(rank).gpu().open_with([this, identity, hardware](int /*index*/) {
        return gpus_.open(identity, hardware.nccl_problem);
      });
    }
  }

  Cluster* operator->() { return &cluster_; }
  FakeGpus& gpus() { return gpus_; }
  Trainer& trainer(int rank) { return trainers_.at(rank); }

  /// Element i is i + 1000 * rank.
  TensorView counting(int rank, std::int64_t count, gpu::Queue queue = gpu::Queue::kWire) {
    std::vector<float> values(count);
    std::iota(values.begin(), values.end(), 1000.0F * static_cast<float>(rank));
    return trainer(rank).compute(view(values), queue);
  }

  OperationPtr sum(int rank, const TensorView& tensor, ReduceOptions options) {
    return cluster_.submit(rank, make_allreduce(tensor, std::move(options)));
  }

  std::vector<OperationPtr> sum_everywhere(std::int64_t count, const ReduceOptions& options) {
    std::vector<OperationPtr> operations;
    operations.reserve(cluster_.size());
    for (int rank = 0; rank < cluster_.size(); ++rank)
      operations.push_back(sum(rank, counting(rank, count), options));
    return operations;
  }

  template <class Completions>
  [[nodiscard]] bool finish(const Completions& all) {
    return cluster_.run_until(
        [&] { return std::ranges::all_of(all, [](const auto& one) { return one->done(); }); });
  }

  /// Does what wait_on does, and returns whether that would have returned within 100 ms.
  [[nodiscard]] bool queues_soon(const std::vector<OperationPtr>& all) {
    for (const OperationPtr& operation : all) {
      if (operation->hurry) operation->hurry();
    }
    cluster_.run_for(std::chrono::milliseconds(100));
    return std::ranges::all_of(all,
                               [](const OperationPtr& one) { return one->hold_up != nullptr; });
  }

  /// That the operation has given the sum of `counting` over `ranks`.
  void expect_sum(int rank, const OperationPtr& operation, const std::vector<int>& ranks) {
    ASSERT_TRUE(operation->done());
    ASSERT_FALSE(operation->error()) << message_of(operation->error());
    const TensorView expected = allocate(DType::kFloat32, operation->descriptor.shape);
    for (std::size_t i = 0; i < expected.count(); ++i) {
      expected.values<float>()[i] = static_cast<float>(
          i * ranks.size() + 1000 * std::reduce(ranks.begin(), ranks.end(), std::size_t{0}));
    }
    EXPECT_EQ(difference(trainer(rank).read(operation->result), expected), "");
  }

 private:
  FakeGpus gpus_;
  std::deque<Trainer> trainers_;
  Cluster cluster_;
};

inline Settings impatient(gpu::Route route = gpu::Route::kAuto) {
  using namespace std::chrono_literals;
  return {.pace = {.slice_bytes = 4096}, .gpu_route = route, .stall_warning = 1s, .timeout = 3s};
}

template <class Error, class Matcher>
void expect_error(const OperationPtr& operation, const Matcher& matcher) {
  ASSERT_TRUE(operation->error());
  EXPECT_THAT([&] { std::rethrow_exception(operation->error()); },
              testing::ThrowsMessage<Error>(matcher));
}

inline std::shared_ptr<bool> block(GpuCluster& cluster, int rank, gpu::Queue queue) {
  return cluster.gpus().block(cluster.trainer(rank).context().stream(queue));
}

}  // namespace gradwire::test
