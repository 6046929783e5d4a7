// Each allocation that one rank makes in a job fails in turn. Every operation must still end, on
// every rank, and the error must say that memory ran out.

#include <gmock/gmock.h>

#include <cstdlib>

#include "runtime/lane/lane.hpp"
#include "test/runtime/store/store_cluster.hpp"
#include "test/support/allocations.hpp"

namespace {

constexpr int kVictim = 1;
/// The victim's allocations until the one that fails. Negative once it has.
std::int64_t countdown = -1;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

void* try_to_allocate(std::size_t alignment, std::size_t bytes) {
  if (gradwire::test::Allocating::rank() == kVictim && countdown-- == 0) return nullptr;
  void* memory = nullptr;
  return posix_memalign(&memory, alignment, bytes) == 0 ? memory : nullptr;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" void* aligned_alloc(std::size_t alignment, std::size_t bytes) noexcept {
  return try_to_allocate(alignment, bytes);
}
void* operator new(std::size_t bytes) {
  if (void* memory = try_to_allocate(alignof(std::max_align_t), bytes)) return memory;
  throw std::bad_alloc();
}
void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return std::malloc(bytes);
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept {
  std::free(memory);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace gradwire::test {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::Contains;
using testing::HasSubstr;
using testing::ThrowsMessage;
using Completions = std::vector<std::shared_ptr<Completion>>;

const Settings kSettings{.pace = {.slice_bytes = 1024}, .stall_warning = 0s, .timeout = 0s};

TensorView ones(Shape shape) {
  TensorView tensor = allocate(DType::kFloat32, std::move(shape));
  std::ranges::fill(tensor.values<float>(), 1);
  return tensor;
}

/// `submit` makes a step's calls on one rank. Returns the victim's errors.
template <class Make, class Submit>
std::set<std::string> fail_each_allocation(Make make, Submit submit) {
  std::set<std::string> errors;
  for (std::int64_t failing = 0; !testing::Test::HasFailure(); ++failing) {
    SCOPED_TRACE("allocation " + std::to_string(failing));
    const auto cluster = make();
    countdown = failing;
    int callbacks_due = 0;
    for (int step = 0; step < 2; ++step) {
      Completions all;
      for (int rank = 0; rank < cluster->size(); ++rank) submit(*cluster, rank, all);
      for (const auto& one : all) {
        ++callbacks_due;
        one->on_done([&](const std::exception_ptr&) { --callbacks_due; });
      }
      EXPECT_TRUE(
          cluster->run_until([&] { return std::ranges::all_of(all, &Completion::done); }, 1s));
      for (const auto& one : all) {
        if (!one->error()) continue;
        EXPECT_THAT(message_of(one->error()), HasSubstr("out of memory"));
      }
    }
    const bool has_failed = std::exchange(countdown, -1) < 0;
    cluster->run_for(2ms);
    const std::exception_ptr failure = cluster->coordinator(kVictim).failure();
    if (failure) {
      EXPECT_THROW(std::rethrow_exception(failure), OutOfMemory);
      errors.insert(message_of(failure));
    }
    for (int rank = 0; rank < cluster->size(); ++rank) {
      Coordinator& coordinator = cluster->coordinator(rank);
      for (const auto& [callback, error] : coordinator.take_callbacks()) callback(error);
      if (!failure || rank == kVictim) continue;
      EXPECT_THAT(
          [&] {
            if (coordinator.failure()) std::rethrow_exception(coordinator.failure());
          },
          ThrowsMessage<PeerError>(HasSubstr("rank 1 failed: out of memory")));
    }
    EXPECT_EQ(callbacks_due, 0);
    if (!has_failed) break;
  }
  return errors;
}

TEST(OutOfMemory, EndsEveryCollectiveAndSendOnEveryRankAndNamesTheTensor) {
  const auto errors = fail_each_allocation(
      [] {
        return std::make_unique<Cluster>(std::vector{0, 0, 1}, kSettings);
      },
      [](Cluster& cluster, int rank, Completions& all) {
        const Compression int4 = Compression::parse("int4");
        for (const OperationPtr& operation :
             {make_allreduce(ones({600}), {.name = "w"}),
              make_allreduce(ones({3}), {.name = "small"}),
              make_allreduce(ones({300}), {.name = "coded", .compression = int4}),
              make_allreduce(ones({300}), {.name = "clipped", .in_norm = true}),
              make_norm({"clipped"}, "norm", {}), make_allgather(ones({100, 3}), {.name = "g"}),
              make_broadcast(ones({300}), 1, 3, {}), make_reduce_scatter(ones({30}), rank, 3, {}),
              make_alltoall(ones({6}), {}, 3, {})}) {
          all.push_back(cluster.submit(rank, operation));
        }
        all.push_back(cluster.send(rank, ones({400}), (rank + 1) % 3));
        all.push_back(cluster.recv(rank, ones({400}), std::nullopt));
      });
  EXPECT_THAT(errors, Contains(AllOf(HasSubstr("3600 bytes"),
                                     HasSubstr("'g' (allgather of float32 [100, 3])"))));
}

TEST(OutOfMemory, EndsEveryPushAndPullOnEveryRank) {
  const store::KeyInfo* key = nullptr;
  const auto errors = fail_each_allocation(
      [&] {
        auto cluster = std::make_unique<store::StoreCluster>(2, 0, StoreOptions{}, kSettings);
        cluster->set_optimizer({.kind = OptimizerKind::kAdam, .clip_norm = 1});
        key = &cluster->add_key("w", {700});
        return cluster;
      },
      [&](store::StoreCluster& cluster, int rank, Completions& all) {
        all.push_back(cluster.push(rank, *key, std::vector<float>(700, 1)));
        all.push_back(cluster.pull(rank, *key));
      });
  EXPECT_FALSE(errors.empty());
}

}  // namespace
}  // namespace gradwire::test
