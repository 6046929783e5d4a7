// The C ABI's parameter server, on real ranks.
#include "gradwire/store.h"

#include <unistd.h>

#include <array>
#include <filesystem>
#include <string>

#include "test/c/job.hpp"

namespace gradwire::c_test {
namespace {

using testing::ElementsAre;

constexpr gw_key kWeights{"w", 0};
constexpr gw_key kSeven{nullptr, 7};

class Store : public Job {
 protected:
  void SetUp() override {
    ASSERT_THAT(gw_store_create(runtime, nullptr, &store), Succeeds());
    ASSERT_THAT(gw_store_set_optimizer(store, R"({"type": "sgd", "lr": 0.5})"), Succeeds());
    const Floats initial{10.0F + rank, 20};
    ASSERT_THAT(gw_store_init(store, kWeights, &initial.tensor), Succeeds());
  }
  void TearDown() override {
    EXPECT_THAT(gw_store_close(store), Succeeds());
    gw_store_destroy(store);
  }

 public:
  std::vector<float> pull(gw_key key) const {
    const gw_access access = GW_ACCESS_INIT(key, nullptr, nullptr);
    gw_handle* handle = nullptr;
    EXPECT_THAT(gw_store_pull(store, &access, 1, &handle), Succeeds());
    return take_output(handle);
  }

  gw_store* store = nullptr;
};

TEST_F(Store, AnUnboundedTableKeepsItsNewestRowsUnderItsOwnOptimizer) {
  ASSERT_THAT(gw_store_init_rows(store, kSeven, GW_UNBOUNDED, 1, GW_FLOAT32, "zeros", 0),
              Succeeds());
  ASSERT_THAT(gw_store_set_row_limits(store, kSeven, 1, GW_UNBOUNDED, 1), Succeeds());
  ASSERT_THAT(gw_store_set_key_optimizer(store, kSeven, R"({"type": "rowwise_adagrad", "lr": 2})"),
              Succeeds());
  std::int64_t id = 0;
  const std::array<std::int64_t, 2> shape{1, 1};
  Floats gradient{3};
  gradient.tensor.ndim = 2;
  gradient.tensor.shape = shape.data();
  gw_tensor ids = gradient.tensor;
  ids.data = &id;
  ids.dtype = GW_INT64;
  ids.ndim = 1;
  const gw_access access = GW_ACCESS_INIT(kSeven, &gradient.tensor, nullptr);
  for (const std::int64_t next : {INT64_MAX, INT64_MIN}) {
    id = next;
    ASSERT_THAT(gw_store_row_sparse_push(store, &access, &ids, nullptr), Succeeds());
  }
  gw_handle* handle = nullptr;
  ASSERT_THAT(gw_store_row_sparse_pull(store, &access, &ids, &handle), Succeeds());
  EXPECT_THAT(take_output(handle), ElementsAre(testing::FloatEq(-2)));
  std::array<std::int64_t, 3> counts{};
  ASSERT_THAT(gw_store_row_counts(store, kSeven, counts.data(), &counts[1], &counts[2]),
              Succeeds());
  EXPECT_THAT(counts, ElementsAre(1, 2, 1));

  const auto path =
      std::filesystem::temp_directory_path() / ("gradwire-values-" + std::to_string(getpid()));
  ASSERT_THAT(gw_store_export_values(store, path.c_str()), Succeeds());
  EXPECT_TRUE(std::filesystem::remove(path));
}

TEST_F(Store, AListOfKeysIsUpdatedOnTheServers) {
  Floats other{100};
  ASSERT_THAT(gw_store_init(store, kSeven, &other.tensor), Succeeds());
  ASSERT_THAT(gw_store_set_learning_rate(store, 1), Succeeds());
  ASSERT_THAT(gw_store_set_multipliers(store, kSeven, 2, 1), Succeeds());

  Floats gradient{1, static_cast<float>(rank)};
  other.values[0] = 3;
  const std::array<gw_access, 2> accesses{
      {GW_ACCESS_INIT(kWeights, &gradient.tensor, &gradient.tensor),
       GW_ACCESS_INIT(kSeven, &other.tensor, &other.tensor)}};
  ASSERT_THAT(gw_store_pushpull(store, accesses.data(), 2, nullptr), Succeeds());
  EXPECT_THAT(gradient.values, ElementsAre(10 - size, 20 - rank_sum));
  EXPECT_THAT(other.values, ElementsAre(100 - 6 * size));

  double lr = 0;
  ASSERT_THAT(gw_store_learning_rate(store, kWeights, &lr), Succeeds());
  EXPECT_EQ(lr, 1);
}

TEST_F(Store, ACheckpointUndoesACompressedPush) {
  Floats process{static_cast<float>(getpid())};
  ASSERT_THAT(gw_broadcast(world, &process.tensor, &process.tensor, 0, nullptr, nullptr),
              Succeeds());
  const std::string folder = testing::TempDir() + "gradwire-c-" + std::to_string(process.values[0]);
  EXPECT_EQ(gw_store_load(store, folder.c_str()), GW_CHECKPOINT_ERROR);
  ASSERT_THAT(gw_store_save(store, folder.c_str()), Succeeds());

  ASSERT_THAT(gw_store_set_gradient_compression(store, "2bit:2"), Succeeds());
  const Floats gradient{3, 1};
  const gw_access access = GW_ACCESS_INIT(kWeights, &gradient.tensor, nullptr);
  ASSERT_THAT(gw_store_push(store, &access, 1, nullptr), Succeeds());
  EXPECT_THAT(pull(kWeights), ElementsAre(10 - size, 20));

  ASSERT_THAT(gw_store_init_rows(store, kSeven, 3, 1, GW_FLOAT32, "zeros", 0), Succeeds());
  EXPECT_EQ(gw_store_load(store, folder.c_str()), GW_CHECKPOINT_ERROR);
  ASSERT_THAT(gw_store_load_with(store, folder.c_str(), 0), Succeeds());
  EXPECT_THAT(pull(kWeights), ElementsAre(10, 20));

  gw_store* other = nullptr;
  ASSERT_THAT(gw_store_create(runtime, nullptr, &other), Succeeds());
  EXPECT_EQ(gw_store_save(other, folder.c_str()), GW_CHECKPOINT_ERROR);
  EXPECT_THAT(gw_store_save_with(other, folder.c_str(), 1), Succeeds());
  gw_store_destroy(other);
  ASSERT_THAT(gw_barrier(world, nullptr), Succeeds());
  if (rank == 0) std::filesystem::remove_all(folder);
}

TEST_F(Store, AStoreAndASetOfResidualsMayOutliveTheirRuntime) {
  gw_runtime* brief = nullptr;
  ASSERT_THAT(gw_init(nullptr, &brief), Succeeds());
  gw_store* late = nullptr;
  gw_residual_set* set = nullptr;
  ASSERT_THAT(gw_store_create(brief, nullptr, &late), Succeeds());
  ASSERT_THAT(gw_residual_set_create(gw_world(brief), "late", &set), Succeeds());
  gw_runtime_destroy(brief);
  EXPECT_EQ(gw_store_set_optimizer(late, R"({"type": "sgd"})"), GW_STATE_ERROR);
  EXPECT_EQ(gw_residual_set_commit(set, 1), GW_STATE_ERROR);
  gw_store_destroy(late);
  gw_residual_set_destroy(set);
}

TEST_F(Store, RowsArePushedAndPulledSortedAndUnique) {
  ASSERT_THAT(gw_store_init_rows(store, kSeven, 1000, 1, GW_FLOAT32, "zeros", 0), Succeeds());
  std::array<std::int64_t, 3> ids{900, 3, 900};
  const std::array<std::int64_t, 2> shape{3, 1};
  const gw_tensor row_ids = GW_TENSOR_INIT(ids.data(), GW_INT64, 1, shape.data());
  std::array<float, 3> values{2, 4, 6};
  const gw_tensor rows = GW_TENSOR_INIT(values.data(), GW_FLOAT32, 2, shape.data());
  const gw_access access = GW_ACCESS_INIT(kSeven, &rows, nullptr);
  ASSERT_THAT(gw_store_row_sparse_push(store, &access, &row_ids, nullptr), Succeeds());

  gw_handle* handle = nullptr;
  ASSERT_THAT(gw_store_row_sparse_pull(store, &access, &row_ids, &handle), Succeeds());
  gw_tensor pulled_ids = GW_TENSOR_INIT(nullptr, 0, 0, nullptr);
  ASSERT_THAT(gw_handle_row_ids(handle, &pulled_ids), Succeeds());
  EXPECT_THAT(elements<std::int64_t>(pulled_ids), ElementsAre(3, 900));
  EXPECT_THAT(take_output(handle), ElementsAre(-2 * size, -4 * size));
}

TEST_F(Store, BadArgumentsAreRefusedAndChangeNothing) {
  const Floats gradient{1, 1};
  const std::array<gw_access, 2> accesses{{GW_ACCESS_INIT(kWeights, &gradient.tensor, nullptr),
                                           GW_ACCESS_INIT(kSeven, &gradient.tensor, nullptr)}};
  EXPECT_THAT(gw_store_push(store, accesses.data(), 2, nullptr), IsRefusedFor("7"));
  EXPECT_THAT(gw_store_pull(store, accesses.data(), 1, nullptr), IsRefusedFor("out"));
  EXPECT_THAT(gw_store_push(store, nullptr, 1, nullptr), IsRefusedFor("access"));
  EXPECT_THAT(gw_store_set_optimizer(store, "sgd"), IsRefusedFor("JSON"));
  gw_store_options options = GW_STORE_OPTIONS_INIT;
  options.mode = 2;
  gw_store* other = nullptr;
  EXPECT_THAT(gw_store_create(runtime, &options, &other), IsRefusedFor("mode"));
  EXPECT_THAT(pull(kWeights), ElementsAre(10, 20));
}

}  // namespace
}  // namespace gradwire::c_test
