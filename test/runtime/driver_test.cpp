// The caller's threads against the driver's, and a forked child. ThreadSanitizer runs this suite.

#include <gmock/gmock.h>
#include <mpi.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <future>
#include <thread>

#include "gradwire/gradwire.hpp"
#include "test/runtime/ramps.hpp"

namespace {

constexpr int kChildCalledMpi = 99;
bool in_child = false;

}  // namespace

// These stand between gradwire and the calls with which it polls, sends and ends.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are parameter lists
#define FORBID_IN_CHILD(name, parameters, arguments) \
  extern "C" int MPI_##name parameters {             \
    if (in_child) _exit(kChildCalledMpi);            \
    return PMPI_##name arguments;                    \
  }
// NOLINTEND(bugprone-macro-parentheses)
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): each MPI has its own names
FORBID_IN_CHILD(Testsome, (int n, MPI_Request* all, int* count, int* ended, MPI_Status* statuses),
                (n, all, count, ended, statuses))
FORBID_IN_CHILD(Isend,
                (const void* data, int n, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
                 MPI_Request* operation),
                (data, n, type, peer, tag, comm, operation))
FORBID_IN_CHILD(Comm_free, (MPI_Comm * comm), (comm))
FORBID_IN_CHILD(Finalized, (int* flag), (flag))
FORBID_IN_CHILD(Finalize, (), ())
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace gradwire::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using testing::ThrowsMessage;

const Options kPatient{.timeout_seconds = 120};

TEST(Driver, ThreadsBlockPollAndReadCountersAtOnce) {
  Runtime runtime(kPatient);
  on_threads(4, [&](int thread) {
    for (int step = 0; step < 60; ++step) {
      const int count = step % 10 == 0 ? 300'000 : 1 + step + thread;
      const Handle handle =
          runtime.allreduce_async(ramp(count, runtime.rank()), {.name = std::to_string(thread)});
      while (thread == 0 && !handle.done()) std::this_thread::yield();
      while (thread == 1 && !handle.wait_for(50us)) std::ignore = runtime.stats();
      EXPECT_TRUE(is_sum_of_ramps(handle.wait(), runtime.size()));
    }
  });
  EXPECT_GE(runtime.stats().operations, 4 * 60);
}

TEST(Driver, CallbacksChainOperationsWhileOtherThreadsWait) {
  std::promise<void> ended;
  std::function<void(int)> submit;
  Runtime runtime(kPatient);
  submit = [&](int left) {
    const Handle handle = runtime.allreduce_async(ramp(left, runtime.rank()), {.name = "chain"});
    handle.on_done([&, handle, left](const std::exception_ptr& error) {
      EXPECT_TRUE(!error && is_sum_of_ramps(handle.wait(), runtime.size()));
      left == 1 ? ended.set_value() : submit(left - 1);
    });
  };
  submit(100);
  on_threads(2, [&](int thread) {
    for (int step = 0; step < 50; ++step) {
      runtime.allreduce(ramp(5, 0), {.name = std::to_string(thread)});
    }
  });
  EXPECT_EQ(ended.get_future().wait_for(60s), std::future_status::ready);
}

TEST(Driver, AStoreGroupsAndATimelineComeAndGoBesideOtherThreadsWork) {
  const std::string trace = testing::TempDir() + "gradwire-driver-" + std::to_string(getpid());
  Runtime runtime(kPatient);
  KVStore store(runtime);
  for (const int key : {0, 1}) store.init(key, ramp(40'000, 0));
  on_threads(4, [&](int thread) {
    for (int step = 0; step < 10; ++step) {
      if (thread < 2) {
        const TensorView sum = store.pushpull(thread, ramp(40'000, runtime.rank()));
        EXPECT_TRUE(is_sum_of_ramps(sum, runtime.size()));
      } else if (thread == 2) {
        const TensorView sum = runtime.allreduce(ramp(40'000, runtime.rank()), {.name = "w"});
        EXPECT_TRUE(is_sum_of_ramps(sum, runtime.size()));
      } else {
        runtime.start_timeline(trace);
        Group group = runtime.new_group(runtime.ranks());
        store.init_rows(2 + step, 10, 4);
        group.barrier();
        runtime.remove_group(group);
        runtime.stop_timeline();
        std::filesystem::remove(trace);
      }
    }
  });
  EXPECT_EQ(store.keys().size(), 12);
}

TEST(Driver, ShutdownAmongBusyThreadsEndsEveryOperation) {
  for (int attempt = 0; attempt < 10; ++attempt) {
    Runtime runtime(kPatient);
    KVStore store(runtime);
    store.init("w", ramp(9000, 0));
    std::atomic<int> steps = 0;
    on_threads(5, [&](int thread) {
      if (thread < 2) {
        while (steps < 3 * attempt) std::this_thread::yield();
        return runtime.shutdown();
      }
      try {
        for (;; ++steps) {
          const TensorView values = ramp(9000, runtime.rank());
          const TensorView sum = thread == 2
                                     ? store.pushpull("w", values)
                                     : runtime.allreduce(values, {.name = std::to_string(thread)});
          ASSERT_TRUE(is_sum_of_ramps(sum, runtime.size()));
        }
      } catch (const Error& error) {
        EXPECT_THAT(error.what(), testing::ContainsRegex("shut down|has left"));
        steps = 1000;
      }
    });
  }
}

TEST(Driver, AForkedChildIsRefusedAndExitsWithNoCallToMpi) {
  auto runtime = std::make_unique<Runtime>(kPatient);
  auto store = std::make_unique<KVStore>(*runtime);
  store->init("w", ramp(9, 0));
  const auto name = [&](int offset) { return std::to_string((runtime->rank() + offset) % 2); };
  const Handle pending = runtime->allreduce_async(ramp(9, runtime->rank()), {.name = name(0)});

  const pid_t child = fork();
  if (child == 0) {
    in_child = true;
    const auto is_refused = ThrowsMessage<StateError>(HasSubstr("forked"));
    EXPECT_THAT([&] { runtime->barrier(); }, is_refused);
    EXPECT_THAT([&] { store->pull("w"); }, is_refused);
    EXPECT_THAT([] { const Runtime another; }, is_refused);
    if (!pending.done()) {
      EXPECT_THAT([&] { pending.wait(); }, is_refused);
    }
    store.reset();
    runtime.reset();
    std::exit(HasFailure() ? 1 : 0);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0) << "exit code " << kChildCalledMpi << " means a call to MPI";

  runtime->barrier();
  if (runtime->size() > 1) runtime->allreduce(ramp(9, runtime->rank()), {.name = name(1)});
  EXPECT_TRUE(is_sum_of_ramps(pending.wait(), runtime->size()));
}

}  // namespace
}  // namespace gradwire::test
