// The store's results on their way up to a fake GPU.

#include <gmock/gmock.h>

#include "gradwire/error.hpp"
#include "runtime/store/service/worker/device_leg.hpp"
#include "test/device/fake_gpus.hpp"
#include "test/device/trainer.hpp"
#include "test/runtime/store/store_cluster.hpp"

namespace gradwire::store {
namespace {

using namespace std::chrono_literals;
using gpu::Queue;
using Ids = std::vector<std::int64_t>;

/// Rank 0 reads rows of two elements to its GPU, whose stream for that does not run at first.
class GpuStore : public testing::Test {
 protected:
  GpuStore() {
    cluster_.set_optimizer({.lr = 1});
    table_ = &cluster_.add_unbounded("table", 2, {.max_rows = 8});
    port().open_with([this](int /*index*/) { return gpus_.open("gpu"); });
    may_copy_ = gpus_.block(port().bind(0)->stream(Queue::kIn));
  }

  gpu::Port& port() { return cluster_.coordinator(0).gpu(); }

  static Ids ids_on(std::size_t shard, std::size_t count) {
    Ids ids;
    for (std::int64_t id = 0; ids.size() < count; ++id) {
      if (shard_of_id(id, 2) == shard) ids.push_back(id);
    }
    return ids;
  }

  void push(Ids ids, const std::vector<float>& values) {
    const TensorView rows = tensor_of(values, {std::ssize(ids), 2});
    cluster_.submit(0, row_push_transfer(*table_, view(ids), rows, {}, cluster_.fragment_bytes()));
  }

  Pending pull(Ids ids) {
    Transfer transfer = row_pull_transfer(*table_, view(ids), {}, cluster_.fragment_bytes()).second;
    const TensorView like = trainer_.compute(view(ids));
    add_device_leg(transfer, port(), &like);
    return cluster_.submit(0, std::move(transfer));
  }

  test::FakeGpus gpus_{0};
  test::Trainer trainer_{gpus_.open("gpu")};
  StoreCluster cluster_{2, 0, {StoreMode::kAsync}};
  const KeyInfo* table_ = nullptr;
  std::shared_ptr<bool> may_copy_;
};

TEST_F(GpuStore, AStreamCanQueueBehindRowsThatAreNotUpYet) {
  push(ids_on(1, 2), {1, 2, 3, 4});
  const Pending rows = pull(ids_on(1, 2));
  ASSERT_TRUE(cluster_.run_until([&] { return rows->hold_up != nullptr; }));

  gpu::Context& consumer = trainer_.context();
  rows->hold_up(consumer.stream(Queue::kOut));
  const TensorView seen = consumer.allocate_pinned(DType::kFloat32, {2, 2});
  consumer.copy(Queue::kOut, rows->result, seen);
  const gpu::Event consumed = consumer.mark(Queue::kOut);
  cluster_.run_for(100ms);
  EXPECT_FALSE(rows->done() || consumer.has_happened(consumed));
  *may_copy_ = true;
  consumer.wait(consumed);
  EXPECT_THAT(seen.values<float>(), testing::ElementsAre(-1, -2, -3, -4));
}

TEST_F(GpuStore, APushThatFailsAfterAReadWasHandedToAStreamFailsTheNextRead) {
  cluster_.stop(1);
  push(ids_on(1, 20), std::vector<float>(40, 1));
  const Pending handed_over = pull(ids_on(0, 1));
  ASSERT_TRUE(cluster_.run_until([&] { return handed_over->hold_up != nullptr; }));
  cluster_.stop(1, 1h);
  cluster_.run_for(1s);
  *may_copy_ = true;
  ASSERT_TRUE(cluster_.run_until([&] { return handed_over->done(); }));
  EXPECT_FALSE(handed_over->error());

  const Pending next = pull(ids_on(0, 1));
  ASSERT_TRUE(cluster_.run_until([&] { return next->done(); }));
  EXPECT_THAT([&] { result_of(next); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("max_rows")));
  EXPECT_EQ(next->hold_up, nullptr);
}

}  // namespace
}  // namespace gradwire::store
