// The public C++ API on real ranks. Every rank of an mpirun runs this suite.

#include <gmock/gmock.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <thread>

#include "gradwire/gradwire.hpp"
#include "test/runtime/ramps.hpp"
#include "test/support/calls.hpp"
#include "test/support/norms.hpp"

namespace gradwire::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using testing::ThrowsMessage;

Options patient(Options options = {}) {
  options.timeout_seconds = 120;
  return options;
}

std::vector<int> host_ids(const Runtime& runtime, const Group& group) {
  const std::vector<std::string> hosts = runtime.info().hosts;
  std::vector<int> ids;
  for (const int rank : group.ranks()) {
    ids.push_back(
        static_cast<int>(std::find(hosts.begin(), hosts.end(), hosts[rank]) - hosts.begin()));
  }
  return ids;
}

// Each case has a thread of its own, which starts it after a delay that differs by rank.
void run_cases(Group& group, CaseMaker& maker, int present) {
  std::vector<Case> cases;
  cases.reserve(12);
  for (int i = 0; i < 12; ++i)
    cases.push_back(maker.make(i == 0 ? "" : std::to_string(i), present));
  if (group.rank() >= present) return;
  std::mt19937 random(group.rank());
  std::vector<std::jthread> threads;
  threads.reserve(cases.size());
  for (const Case& made : cases) {
    threads.emplace_back([&group, &made, delay = random() % 3000 * 1us] {
      std::this_thread::sleep_for(delay);
      EXPECT_EQ(difference(start_case(group, made).wait(), made.calls[group.rank()].expected), "")
          << made.description;
    });
  }
}

TEST(Job, EverySliceSizeGivesTheReferenceBits) {
  for (const Options& options : {Options{}, Options{.slice_bytes = 5000, .schedule = "fifo"},
                                 Options{.slice_bytes = 1 << 20, .shared_memory = false}}) {
    Runtime runtime(patient(options));
    CaseMaker maker(host_ids(runtime, runtime), 1, 150000);
    for (int step = 0; step < 3; ++step) run_cases(runtime, maker, runtime.size());
    run_cases(runtime, maker, std::max(runtime.size() - 1, 1));
    runtime.join();
  }
}

TEST(Job, ANormIsThatOfItsMembersResultsAlsoOnceARankHasJoined) {
  Runtime runtime(patient());
  CaseMaker maker(host_ids(runtime, runtime), 2, 150000);
  const std::vector<std::string> names = {"a", "b", "c", "d", "e", "f"};
  for (const int present : {runtime.size(), runtime.size(), std::max(runtime.size() - 1, 1)}) {
    if (runtime.rank() >= present) break;
    std::vector<std::pair<Case, Handle>> members;
    long double squares = 0;
    for (const std::string& name : names) {
      const Case made = make_member(maker, name, present);
      squares += squares_in(made.calls[0].expected);
      members.emplace_back(made, start_case(runtime, made));
    }
    expect_norm(runtime.squared_norm(names), squares);
    for (const auto& [made, handle] : members) {
      EXPECT_EQ(difference(handle.wait(), made.calls[0].expected), "") << made.description;
    }
  }
  runtime.join();
}

// Its result is written past the cache, by stores that have rules of alignment of their own.
TEST(Job, ATensorLargerThanTheCacheArrivesWholeAtAnyAlignment) {
  Runtime runtime(patient());
  constexpr std::int64_t kCount = (3 << 20) + 5;
  const TensorView input = ramp(kCount, runtime.rank());
  for (const std::int64_t margin : {1, 16}) {
    std::vector<std::int32_t> room(kCount + 2 * margin, -1);
    const TensorView out{.data = &room[margin], .dtype = DType::kInt32, .shape = {kCount}};
    runtime.allreduce(input, {.out = out});
    EXPECT_TRUE(is_sum_of_ramps(out, runtime.size()));
    EXPECT_EQ(std::ranges::count(room, -1), 2 * margin);
  }
}

TEST(Job, TheLibrarysAllreduceCanBeChosen) {
  Runtime runtime(patient({.algorithm = "mpi"}));
  CaseMaker maker(host_ids(runtime, runtime), 2, 50000, /*exact_sums=*/true);
  for (int step = 0; step < 3; ++step) run_cases(runtime, maker, runtime.size());
}

TEST(Job, AGroupWorksWhileTheWholeJobWaits) {
  Runtime runtime(patient());
  std::vector<int> most(std::max(runtime.size() - 1, 1));
  std::iota(most.begin(), most.end(), runtime.size() - std::ssize(most));
  for (unsigned seed = 0; seed < 2; ++seed) {
    Group group = runtime.new_group(most);
    if (group.rank() >= 0) {
      CaseMaker maker(host_ids(runtime, group), seed, 50000);
      run_cases(group, maker, group.size());
    } else {
      EXPECT_THROW(group.barrier(), InvalidArgument);
    }
    runtime.barrier();
    runtime.remove_group(group);
    EXPECT_THROW(group.barrier(), Error);
  }
  if (runtime.size() > 1) {
    EXPECT_THROW(runtime.new_group({runtime.rank()}), MismatchError);
  }
}

TEST(Job, BadInputIsRefusedAndTheRuntimeStaysUsable) {
  Runtime runtime(patient());
  std::vector<float> values = {1.0F + static_cast<float>(runtime.rank()), 2};
  const std::vector<float> constant(2);
  std::vector<float> longer(3);
  std::vector<std::int32_t> whole(2);
  const auto refused = [&](const TensorView& input, const ReduceOptions& options, const char* why) {
    EXPECT_THAT([&] { runtime.allreduce(input, options); },
                ThrowsMessage<InvalidArgument>(HasSubstr(why)));
  };
  const Compression two_bit = Compression::parse("2bit");
  refused(view(values), {.name = "w", .out = view(constant)}, "'w': the output is read-only");
  refused(view(values), {.out = view(longer)}, "shape [3]");
  refused(view(values), {.out = view(whole)}, "int32");
  refused(view(whole), {.prescale = 2}, "floating-point");
  refused(view(values), {.compression = two_bit}, "give it a name");
  refused(view(whole), {.name = "w", .compression = two_bit}, "not int32");
  refused(view(values), {.name = "w", .op = ReduceOp::kMax, .compression = two_bit}, "not max");
  refused(view(values), {.name = std::string(kMaxNameBytes + 1, 'x')}, "at most");
  EXPECT_THROW(runtime.broadcast(view(values), runtime.size()), InvalidArgument);
  EXPECT_THROW(runtime.alltoall(view(values), {5}), InvalidArgument);
  EXPECT_THROW(runtime.allgather(view(values), {.out = view(longer)}), InvalidArgument);

  const TensorView most = runtime.allreduce(view(values), {.name = "w", .op = ReduceOp::kMax});
  EXPECT_EQ(most.values<float>()[0], runtime.size());
  runtime.shutdown();
  EXPECT_THROW(runtime.barrier(), StateError);
}

TEST(Job, TheBackgroundThreadFinishesWhatNobodyWaitsFor) {
  Runtime runtime(patient());
  std::vector<std::int64_t> values(100000, runtime.rank() + 1);
  std::atomic<bool> called = false;
  runtime.allreduce_async(view(values), {.out = view(values), .op = ReduceOp::kMax})
      .on_done([&](const std::exception_ptr& error) { called = !error; });
  for (int nap = 0; nap < 60000 && !called; ++nap) std::this_thread::sleep_for(1ms);
  EXPECT_TRUE(called);
  EXPECT_EQ(values.back(), runtime.size());
}

TEST(Job, ResidualsAreGatheredAndSplitOverAnotherNumberOfRanks) {
  Runtime runtime(patient());
  std::vector<float> gradient = {0.125F, static_cast<float>(runtime.rank()) + 0.5F};
  runtime.allreduce(view(gradient), {.name = "w", .compression = Compression::parse("2bit:0.5")});
  std::vector<CompressionState> states = runtime.gather_compression_state();
  ASSERT_EQ(states.size(), runtime.size());
  EXPECT_THAT(states.back().at("w"), testing::ElementsAre(0.125F, runtime.size() - 1));
  runtime.release_compression_state();
  EXPECT_TRUE(runtime.compression_state().empty());

  states.push_back({{"w", {static_cast<float>(runtime.size()), 0}}});
  runtime.load_gathered_compression_state(states);
  EXPECT_THAT(runtime.compression_state().at("w"),
              testing::ElementsAre(1.125F, static_cast<float>(runtime.size() - 1) / 2));
}

TEST(Job, TheTimelineShowsEveryRanksTensorsUnderAnyName) {
  const std::string path = testing::TempDir() + "gradwire-" + std::to_string(getpid()) + ".json";
  const std::string name = "a \"quoted\"\\\n\xff name";
  Runtime runtime(patient());
  EXPECT_THROW(runtime.start_timeline(path + "/no/such/folder"), InvalidArgument);
  runtime.start_timeline(path);
  std::vector<float> values(10000);
  runtime.allreduce(view(values), {.name = name});
  runtime.stop_timeline();
  if (runtime.rank() != 0) return;

  std::set<int> ranks;
  std::set<std::string> names;
  for (const auto& event : nlohmann::json::parse(std::ifstream(path))) {
    names.insert(event.at("name").get<std::string>());
    if (event.at("name").get<std::string>().starts_with("a \"quoted\"\\\n")) {
      ranks.insert(event.at("pid").get<int>());
    }
  }
  std::filesystem::remove(path);
  EXPECT_EQ(ranks.size(), runtime.size());
  EXPECT_THAT(names, testing::IsSupersetOf({"negotiating", "queued", "in transfer", "slice"}));
}

}  // namespace
}  // namespace gradwire::test
