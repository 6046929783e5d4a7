// What a fatal error leaves behind, on two real ranks. The process then exits non-zero whatever the
// tests found, so CTest reads the last line that main prints.

#include <gmock/gmock.h>
#include <mpi.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <deque>
#include <fstream>
#include <thread>

#include "gradwire/gradwire.hpp"
#include "test/runtime/ramps.hpp"

namespace gradwire::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using testing::ThrowsMessage;

const auto kIsAborted = ThrowsMessage<PeerError>(HasSubstr("on purpose"));

// None can start once one has failed, so each test's is started beforehand.
std::deque<std::unique_ptr<Runtime>> unused_runtimes;

std::unique_ptr<Runtime> take_runtime() {
  std::unique_ptr<Runtime> runtime = std::move(unused_runtimes.at(0));
  unused_runtimes.pop_front();
  return runtime;
}

/// The process stops itself when MPI_Isend has counted this down to zero.
std::atomic<int> sends_until_stop = 0;

void wait_until_stopped(pid_t pid) {
  const auto deadline = std::chrono::steady_clock::now() + 60s;
  for (std::string line; !line.starts_with("State:\tT"); std::this_thread::sleep_for(1ms)) {
    ASSERT_LT(std::chrono::steady_clock::now(), deadline) << "rank 1 has not stopped";
    std::ifstream status("/proc/" + std::to_string(pid) + "/status");
    while (std::getline(status, line) && !line.starts_with("State:")) {
    }
  }
}

/// Lets MPI finish the transfers that nobody waits for any more.
void let_transfers_land() {
  for (int i = 0; i < 50; ++i) MPI_Barrier(MPI_COMM_WORLD);
}

/// Rank 1 stops in mid-transfer. Rank 0 fails and calls `release`, and only then does rank 1 go on.
void fail_in_mid_transfer(TensorView tensor, const std::function<void()>& release) {
  std::unique_ptr<Runtime> runtime = take_runtime();
  const int rank = runtime->rank();
  std::vector<std::int32_t> stopped{getpid()};
  runtime->broadcast(view(stopped), 1, {.out = view(stopped)});
  {
    sends_until_stop = rank == 1 ? 8 : 0;
    const Handle handle = runtime->allreduce_async(tensor, {.out = tensor});
    tensor = {};
    if (rank == 0) {
      wait_until_stopped(stopped[0]);
      EXPECT_FALSE(handle.wait_for(200ms));
      runtime->abort("on purpose");
    }
    EXPECT_THAT([&] { handle.wait(); }, kIsAborted);
  }
  runtime.reset();
  release();
  if (rank == 0) kill(stopped[0], SIGCONT);
  let_transfers_land();
}

constexpr std::int64_t kLong = 1 << 23;

TEST(Fatal, ATensorWithNoOwnerIsNeverTouchedAgain) {
  std::vector<std::int32_t> values(kLong, 1);
  fail_in_mid_transfer(view(values), [&] { std::ranges::fill(values, -7); });
  EXPECT_EQ(std::ranges::count(values, -7), kLong);
}

TEST(Fatal, ATensorWithAnOwnerOutlivesItsHandleAndTheRuntime) {
  TensorView tensor = ramp(kLong, 0);
  const std::weak_ptr<void> watch = tensor.owner;
  fail_in_mid_transfer(std::move(tensor), [] {});
  EXPECT_FALSE(watch.expired());
}

TEST(Fatal, AnAbortReachesEveryThreadOfEveryRank) {
  const std::unique_ptr<Runtime> runtime = take_runtime();
  KVStore store(*runtime);
  store.init("w", ramp(90'000, 0));
  runtime->barrier();
  std::atomic<int> steps = 0;
  on_threads(4, [&](int thread) {
    const auto work = [&] {
      for (;; ++steps) {
        if (thread == 0 && runtime->rank() == 0 && steps > 30) runtime->abort("on purpose");
        const TensorView values = ramp(90'000, runtime->rank());
        const TensorView sum = thread == 1
                                   ? store.pushpull("w", values)
                                   : runtime->allreduce(values, {.name = std::to_string(thread)});
        EXPECT_TRUE(is_sum_of_ramps(sum, runtime->size()));
      }
    };
    EXPECT_THAT(work, kIsAborted);
  });
  let_transfers_land();
}

}  // namespace
}  // namespace gradwire::test

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): each MPI has its own names
extern "C" int MPI_Isend(const void* data, int count, MPI_Datatype type, int peer, int tag,
                         MPI_Comm communicator, MPI_Request* request) {
  const int status = PMPI_Isend(data, count, type, peer, tag, communicator, request);
  const bool is_slice = count >= 64 << 10;
  if (is_slice && --gradwire::test::sends_until_stop == 0) std::raise(SIGSTOP);
  return status;
}

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  const gradwire::Options options{
      .slice_bytes = 256 << 10, .shared_memory = false, .timeout_seconds = 60};
  for (int i = 0; i < testing::UnitTest::GetInstance()->total_test_count(); ++i) {
    gradwire::test::unused_runtimes.push_back(std::make_unique<gradwire::Runtime>(options));
  }
  int failed = RUN_ALL_TESTS();
  MPI_Allreduce(MPI_IN_PLACE, &failed, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
  std::puts(failed == 0 ? "every rank passed" : "some rank failed");
}
