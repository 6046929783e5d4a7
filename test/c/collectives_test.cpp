// The C ABI's collectives, handles and checks, on real ranks.
#include <atomic>
#include <future>
#include <string>
#include <thread>

#include "test/c/job.hpp"

namespace gradwire::c_test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Collectives = Job;

TEST_F(Collectives, AllreduceScalesAStridedViewInPlace) {
  Floats x{1, -7, static_cast<float>(rank), -7};
  const std::int64_t stride = 2;
  x.length = 2;
  x.tensor.strides = &stride;
  gw_op_options options = GW_OP_OPTIONS_INIT;
  options.op = GW_MAX;
  options.prescale = 2;
  options.postscale = 5;
  ASSERT_THAT(gw_allreduce(world, &x.tensor, &x.tensor, &options, nullptr), Succeeds());
  EXPECT_THAT(x.values, ElementsAre(10, -7, 10 * (size - 1), -7));

  ASSERT_THAT(gw_allreduce(world, &x.tensor, &x.tensor, &options, nullptr), Succeeds());
  gw_stats stats = GW_STATS_INIT;
  ASSERT_THAT(gw_get_stats(runtime, &stats), Succeeds());
  EXPECT_GT(stats.operations, 0);
  EXPECT_THAT(stats.most_often_last, testing::AllOf(testing::Ge(0), testing::Lt(size)));
  EXPECT_THAT(stats.share_last, testing::AllOf(testing::Ge(1.0 / size), testing::Le(1)));
  EXPECT_EQ(gw_local_rank(runtime), rank);
  EXPECT_EQ(gw_local_size(runtime) * gw_cross_size(runtime) + gw_cross_rank(runtime), size);
}

TEST_F(Collectives, ASendReachesTheNextRankWhichLearnsItsSender) {
  const Floats mine{3, static_cast<float>(rank)};
  Floats theirs{0, 0};
  const int before = (rank + size - 1) % size;
  gw_handle* receiving = nullptr;
  ASSERT_THAT(gw_set_timeout(world, 90), Succeeds());
  ASSERT_THAT(gw_recv(world, &theirs.tensor, GW_ANY_RANK, 4, &receiving), Succeeds());
  ASSERT_THAT(gw_send(world, &mine.tensor, (rank + 1) % size, 4, 0, nullptr), Succeeds());
  int sender = -1;
  EXPECT_THAT(gw_handle_sender(receiving, &sender), Succeeds());
  gw_handle_destroy(receiving);
  EXPECT_EQ(sender, before);
  EXPECT_THAT(theirs.values, ElementsAre(3, before));
  EXPECT_EQ(gw_send(world, &mine.tensor, size, 0, 0, nullptr), GW_INVALID_ARGUMENT);
}

TEST_F(Collectives, ANormCoversATensorAndASketch) {
  const Floats x{3, static_cast<float>(rank)};
  const Floats y{-2};
  Floats sketch{};
  sketch.values.resize(GW_SKETCH_SIZE);
  sketch.length = GW_SKETCH_SIZE;
  sketch.tensor.data = sketch.values.data();
  ASSERT_THAT(gw_add_to_sketch(world, &sketch.tensor, &y.tensor, 1), Succeeds());
  const char* const names[] = {"x", "sketch"};
  gw_op_options options = GW_OP_OPTIONS_INIT;
  for (const int i : {0, 1}) {
    options.name = names[i];
    const gw_tensor* const tensor = i == 0 ? &x.tensor : &sketch.tensor;
    ASSERT_THAT(gw_allreduce_in_norm(world, tensor, tensor, &options, nullptr), Succeeds());
  }
  double squares = 0;
  const gw_tensor out = GW_TENSOR_INIT(&squares, GW_FLOAT64, 0, nullptr);
  ASSERT_THAT(gw_squared_norm(world, names, 2, nullptr, &out, nullptr), Succeeds());
  EXPECT_EQ(squares, 13 * size * size + rank_sum * rank_sum);
  EXPECT_THAT(gw_squared_norm(world, nullptr, 2, nullptr, &out, nullptr), IsRefusedFor("members"));
}

TEST_F(Collectives, HandlesHoldAllocatedResults) {
  const auto mine = static_cast<float>(rank);
  const Floats x{mine, 10 + mine, 20 + mine, 30 + mine, 40 + mine, 50 + mine};
  gw_handle* handle = nullptr;

  ASSERT_THAT(gw_broadcast(world, &x.tensor, nullptr, size - 1, nullptr, &handle), Succeeds());
  EXPECT_EQ(take_output(handle).at(2), 20 + size - 1);
  ASSERT_THAT(gw_allgather(world, &x.tensor, nullptr, nullptr, &handle), Succeeds());
  EXPECT_EQ(take_output(handle).at(6 * size - 1), 50 + size - 1);
  ASSERT_THAT(gw_reduce_scatter(world, &x.tensor, nullptr, nullptr, &handle), Succeeds());
  EXPECT_EQ(take_output(handle).at(0), 60 * rank + rank_sum);

  std::vector<std::int64_t> splits(size, 0);
  splits[(rank + 1) % size] = 6;
  ASSERT_THAT(gw_alltoall(world, &x.tensor, nullptr, splits.data(), nullptr, &handle), Succeeds());
  const int previous = (rank + size - 1) % size;
  EXPECT_THAT(gw_handle_received_splits(handle, splits.data(), size + 1), IsRefusedFor("splits"));
  ASSERT_THAT(gw_handle_received_splits(handle, splits.data(), size), Succeeds());
  EXPECT_EQ(splits[previous], 6);
  int done = 0;
  ASSERT_THAT(gw_handle_test(handle, &done), Succeeds());
  EXPECT_EQ(done, 1);
  EXPECT_EQ(take_output(handle).at(1), 10 + previous);
}

std::pair<gw_status, std::string> outcome_by_callback(gw_handle* handle) {
  using Promise = std::promise<std::pair<gw_status, std::string>>;
  auto* promise = new Promise;
  auto outcome = promise->get_future();
  const gw_callback fulfil = [](gw_status status, const char* message, void* context) {
    std::unique_ptr<Promise>(static_cast<Promise*>(context))->set_value({status, message});
  };
  EXPECT_THAT(gw_handle_on_done(handle, fulfil, promise), Succeeds());
  gw_handle_destroy(handle);
  return outcome.get();
}

TEST_F(Collectives, ACallbackOutlivesItsHandleAndGetsTheOutcome) {
  Floats x{1, static_cast<float>(rank)};
  gw_op_options options = GW_OP_OPTIONS_INIT;
  options.name = "watched";
  gw_handle* handle = nullptr;
  ASSERT_THAT(gw_allreduce(world, &x.tensor, &x.tensor, &options, &handle), Succeeds());
  EXPECT_THAT(outcome_by_callback(handle), testing::Pair(GW_OK, ""));
  EXPECT_THAT(x.values, ElementsAre(size, rank_sum));

  if (size == 1) return;
  if (rank == 0) x.length = 1;
  ASSERT_THAT(gw_allreduce(world, &x.tensor, &x.tensor, &options, &handle), Succeeds());
  EXPECT_THAT(outcome_by_callback(handle), testing::Pair(GW_MISMATCH_ERROR, HasSubstr("watched")));
}

TEST_F(Collectives, EveryRetainIsReleasedWhetherOrNotTheCallSucceeds) {
  static std::atomic<int> references = 0;
  Floats x{1, 2};
  x.tensor.owner = &references;
  x.tensor.retain = [](void* owner) { ++*static_cast<std::atomic<int>*>(owner); };
  x.tensor.release = [](void* owner) { --*static_cast<std::atomic<int>*>(owner); };

  EXPECT_THAT(gw_broadcast(world, &x.tensor, &x.tensor, -1, nullptr, nullptr),
              IsRefusedFor("root"));
  EXPECT_EQ(references, 0);
  gw_handle* handle = nullptr;
  ASSERT_THAT(gw_allreduce(world, &x.tensor, &x.tensor, nullptr, &handle), Succeeds());
  EXPECT_GT(references, 0);
  EXPECT_THAT(take_output(handle), ElementsAre(size, 2 * size));
  ASSERT_THAT(gw_barrier(world, nullptr), Succeeds());
  for (int tries = 0; references > 0 && tries < 10'000; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  EXPECT_EQ(references, 0);
}

TEST_F(Collectives, AGroupReducesAmongItsMembersUntilRemoved) {
  const int last = size - 1;
  gw_group* group = nullptr;
  ASSERT_THAT(gw_new_group(runtime, &last, 1, &group), Succeeds());
  EXPECT_EQ(gw_rank(group), rank == last ? 0 : -1);
  Floats x{3};
  EXPECT_EQ(gw_allreduce(group, &x.tensor, &x.tensor, nullptr, nullptr) == GW_OK, rank == last);
  EXPECT_THAT(x.values, ElementsAre(3));
  ASSERT_THAT(gw_remove_group(runtime, group), Succeeds());
  EXPECT_NE(gw_barrier(group, nullptr), GW_OK);
  gw_group_destroy(group);
  gw_group_destroy(world);
}

TEST_F(Collectives, JoinStandsInForARankWithNoMoreData) {
  Floats x{1};
  if (rank == 0) {
    ASSERT_THAT(gw_allreduce(world, &x.tensor, &x.tensor, nullptr, nullptr), Succeeds());
  }
  int last_rank = -1;
  ASSERT_THAT(gw_join(world, &last_rank), Succeeds());
  EXPECT_EQ(last_rank, 0);
  EXPECT_THAT(x.values, ElementsAre(1));
}

TEST_F(Collectives, ResidualsAreRestoredSavedAndReleased) {
  const std::vector<float> saved{0.25, -0.125};
  ASSERT_THAT(gw_set_residual(world, "g", saved.data(), 2), Succeeds());
  Floats x{0.375, -0.125};
  gw_op_options options = GW_OP_OPTIONS_INIT;
  options.name = "g";
  options.compression = "2bit:0.5";
  ASSERT_THAT(gw_allreduce(world, &x.tensor, &x.tensor, &options, nullptr), Succeeds());
  EXPECT_THAT(x.values, ElementsAre(0.5 * size, 0));

  std::size_t count = 0;
  EXPECT_THAT(gw_get_residual(world, "g", x.values.data(), 1, &count), IsRefusedFor("room"));
  ASSERT_THAT(gw_get_residual(world, "g", x.values.data(), count, &count), Succeeds());
  EXPECT_THAT(x.values, ElementsAre(0.125, -0.25));
  ASSERT_THAT(gw_release_residual(world, nullptr), Succeeds());
  ASSERT_THAT(gw_get_residual(world, "g", nullptr, 0, &count), Succeeds());
  EXPECT_EQ(count, 0);
}

TEST_F(Collectives, ASetOfResidualsIsLoadedChangedByItsStepsAndSavedByOneRank) {
  gw_residual_set* set = nullptr;
  ASSERT_THAT(gw_residual_set_create(world, "trainer", &set), Succeeds());
  const float own = 1;
  const auto others = static_cast<float>(2 * (size - 1));
  const gw_saved_residual loaded{"w", 1, &own, &others};
  ASSERT_THAT(gw_residual_set_load(set, 0, size, &loaded, 1), Succeeds());

  const std::string name = gw_residual_set_prefix(set) + std::string("w");
  gw_op_options options = GW_OP_OPTIONS_INIT;
  options.name = name.c_str();
  options.compression = "threshold:1000";
  for (const float value : {100.0F, 4.0F}) {
    ASSERT_THAT(gw_residual_set_drop(set, "w"), Succeeds());
    Floats x{value};
    ASSERT_THAT(gw_allreduce(world, &x.tensor, &x.tensor, &options, nullptr), Succeeds());
  }
  ASSERT_THAT(gw_residual_set_commit(set, 0.5), Succeeds());

  if (rank == 0) {
    std::vector<float> saved;
    const auto keep = [](const gw_saved_residual* residual, void* context) {
      *static_cast<std::vector<float>*>(context) = {*residual->own, *residual->others};
    };
    ASSERT_THAT(gw_residual_set_save(set, keep, &saved), Succeeds());
    EXPECT_THAT(saved, ElementsAre(3, 4 * (size - 1)));
  }
  EXPECT_THAT(gw_residual_set_release(set, nullptr), Succeeds());
  std::size_t count = 1;
  ASSERT_THAT(gw_get_residual(world, name.c_str(), nullptr, 0, &count), Succeeds());
  EXPECT_EQ(count, 0);
  gw_residual_set_destroy(set);
}

TEST_F(Collectives, AStructFromANewerHeaderWorksUnlessItsNewFieldsAreSet) {
  struct {
    gw_op_options known = GW_OP_OPTIONS_INIT;
    std::int64_t added = 0;
  } newer;
  newer.known.struct_size = sizeof newer;
  Floats x{1};
  EXPECT_THAT(gw_allreduce(world, &x.tensor, &x.tensor, &newer.known, nullptr), Succeeds());
  newer.added = 1;
  EXPECT_THAT(gw_allreduce(world, &x.tensor, &x.tensor, &newer.known, nullptr),
              IsRefusedFor(gw_version()));
}

TEST_F(Collectives, BadArgumentsAreRefusedByName) {
  const Floats x{1, 2};
  const auto allreduce_with = [&](auto change) {
    gw_tensor input = x.tensor;
    gw_op_options options = GW_OP_OPTIONS_INIT;
    change(input, options);
    auto* handle = reinterpret_cast<gw_handle*>(&input);
    const gw_status status = gw_allreduce(world, &input, nullptr, &options, &handle);
    EXPECT_EQ(handle, nullptr);
    return status;
  };
  EXPECT_THAT(allreduce_with([](auto& t, auto&) { t.struct_size = 0; }), IsRefusedFor("_INIT"));
  EXPECT_THAT(allreduce_with([](auto& t, auto&) { t.dtype = 10; }), IsRefusedFor("dtype"));
  EXPECT_THAT(allreduce_with([](auto& t, auto&) { t.ndim = -1; }), IsRefusedFor("dimensions"));
  EXPECT_THAT(allreduce_with([](auto& t, auto&) { t.shape = nullptr; }), IsRefusedFor("shape"));
  EXPECT_THAT(allreduce_with([](auto& t, auto&) { t.data = nullptr; }), IsRefusedFor("data"));
  EXPECT_THAT(allreduce_with([](auto& t, auto&) { t.device_kind = 7; }), IsRefusedFor("device"));
  EXPECT_THAT(allreduce_with([](auto& t, auto&) { t.release = free; }), IsRefusedFor("retain"));
  EXPECT_THAT(allreduce_with([](auto&, auto& o) { o.op = 5; }), IsRefusedFor("GW_SUM"));
  EXPECT_THAT(allreduce_with([](auto&, auto& o) { o.compression = "zip"; }), IsRefusedFor("zip"));

  EXPECT_THAT(gw_allreduce(nullptr, &x.tensor, &x.tensor, nullptr, nullptr), IsRefusedFor("group"));
  EXPECT_THAT(gw_allreduce(world, nullptr, &x.tensor, nullptr, nullptr), IsRefusedFor("input"));
  EXPECT_THAT(gw_allgather(world, &x.tensor, nullptr, nullptr, nullptr), IsRefusedFor("out"));
  gw_op_options scaled = GW_OP_OPTIONS_INIT;
  scaled.prescale = 2;
  EXPECT_THAT(gw_broadcast(world, &x.tensor, &x.tensor, 0, &scaled, nullptr),
              IsRefusedFor("scale"));
  EXPECT_THAT(gw_handle_wait(nullptr), IsRefusedFor("handle"));
  EXPECT_EQ(gw_size(nullptr), -1);
  EXPECT_THAT(gw_barrier(world, nullptr), Succeeds());
}

TEST(Lifecycle, ABadSettingIsRefusedAndCallsAfterShutdownFail) {
  const char* const settings[] = {"slice_bytes", nullptr};
  gw_options options = GW_OPTIONS_INIT;
  options.settings = settings;
  gw_runtime* own = nullptr;
  EXPECT_THAT(gw_init(&options, &own), IsRefusedFor("name=value"));
  ASSERT_THAT(gw_init(nullptr, &own), Succeeds());
  ASSERT_THAT(gw_shutdown(own), Succeeds());
  EXPECT_EQ(gw_barrier(gw_world(own), nullptr), GW_STATE_ERROR);
  std::thread([] { EXPECT_STREQ(gw_last_error(), ""); }).join();
  gw_runtime_destroy(own);
}

}  // namespace
}  // namespace gradwire::c_test
