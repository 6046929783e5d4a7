// Each limit that the manual states: a call at it works, one beyond it is refused at once, and the
// job goes on. Runs on two ranks.

#include "gradwire/limits.hpp"

#include <gmock/gmock.h>
#include <mpi.h>

#include "gradwire/gradwire.hpp"
#include "test/runtime/ramps.hpp"

// Offers the fewest tags that the MPI standard allows.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): each MPI has its own names
extern "C" int MPI_Comm_get_attr(MPI_Comm comm, int key, void* value, int* found) {
  static int highest_tag = 32767;
  const int code = PMPI_Comm_get_attr(comm, key, value, found);
  if (key == MPI_TAG_UB) *static_cast<int**>(value) = &highest_tag;
  return code;
}

namespace gradwire::test {
namespace {

auto is_refused(const std::string& why) {
  return testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr(why));
}

class Limit : public testing::Test {
 protected:
  Runtime runtime_{{.timeout_seconds = 120}};
  KVStore store_{runtime_};
  TensorView one_ = ramp(1, runtime_.rank());
};

TEST_F(Limit, OnTheLengthOfNamesAndKeys) {
  const std::string longest(kMaxNameBytes, 'n');
  EXPECT_THAT([&] { runtime_.allreduce_async(one_, {.name = longest + "n"}); }, is_refused("4096"));
  EXPECT_THAT([&] { runtime_.allreduce_async(one_, {.name = {"a\0b", 3}}); }, is_refused("NUL"));
  EXPECT_THAT([&] { store_.init(longest + "n", one_); }, is_refused("4096"));
  EXPECT_TRUE(is_sum_of_ramps(runtime_.allreduce(one_, {.name = longest}), 2));
  store_.init(longest, one_);
  EXPECT_TRUE(is_sum_of_ramps(store_.pushpull(longest, one_), 2));
}

TEST_F(Limit, OnDimensionsAndElements) {
  TensorView tensor = one_;
  tensor.shape.assign(kMaxDimensions + 1, 1);
  EXPECT_THAT([&] { runtime_.allreduce_async(tensor); }, is_refused("64 dimensions"));
  EXPECT_THAT([&] { store_.init("w", tensor); }, is_refused("64 dimensions"));
  tensor.shape = {1 << 28, (1 << 28) + 1};
  EXPECT_THAT([&] { runtime_.allreduce_async(tensor); }, is_refused("too large"));
  tensor.shape.assign(kMaxDimensions, 1);
  EXPECT_TRUE(is_sum_of_ramps(runtime_.allreduce(tensor), 2));
  store_.init("w", tensor);
  EXPECT_TRUE(is_sum_of_ramps(store_.pushpull("w", tensor), 2));
}

TEST_F(Limit, OnAGroupsPendingOperations) {
  Group group = runtime_.new_group({0, 1});
  const auto fill = [&] {
    for (std::size_t i = 0; i < kMaxPendingOperations; ++i) group.barrier_async();
  };
  if (runtime_.rank() == 0) {
    fill();
    EXPECT_THAT([&] { group.barrier_async(); }, is_refused("1048576 operations pending"));
  }
  runtime_.barrier();
  if (runtime_.rank() == 1) fill();
  group.join();
  EXPECT_TRUE(is_sum_of_ramps(group.allreduce(one_), 2));
}

TEST_F(Limit, OnAStoresPendingOperations) {
  store_.init("w", one_);
  std::optional<Handle> last;
  if (runtime_.rank() == 0) {
    store_.push("w", one_);  // the pulls wait for this round
    for (std::size_t i = 0; i < kMaxPendingOperations; ++i) last = store_.pull_async("w");
    EXPECT_THAT([&] { store_.pull_async("w"); }, is_refused("at most 1048576"));
  }
  runtime_.barrier();
  last ? void(last->wait()) : store_.push("w", one_);
  EXPECT_TRUE(is_sum_of_ramps(store_.pull("w"), 2));
}

TEST_F(Limit, OnLiveGroups) {
  std::vector<Group> groups;
  while (groups.size() < 126) groups.push_back(runtime_.new_group({0}));
  EXPECT_THAT([&] { runtime_.new_group({0, 1}); }, is_refused("tags for 127 groups"));
  runtime_.remove_group(groups.back());
  EXPECT_TRUE(is_sum_of_ramps(runtime_.new_group({0, 1}).allreduce(one_), 2));
}

}  // namespace
}  // namespace gradwire::test
