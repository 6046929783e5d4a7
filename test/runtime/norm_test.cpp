// Norms, and the two halves of an allreduce, on simulated ranks. See docs/simulation.md.

#include <gmock/gmock.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "runtime/lane/lane.hpp"
#include "test/support/calls.hpp"
#include "test/support/cluster.hpp"
#include "test/support/norms.hpp"
#include "test/support/seeds.hpp"

namespace gradwire::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;
using Operations = std::vector<OperationPtr>;

template <class Completions>
bool finish(Cluster& cluster, const Completions& all) {
  return cluster.run_until(
      [&] { return std::ranges::all_of(all, [](const auto& one) { return one->done(); }); });
}

double value_of(const OperationPtr& norm) { return norm->result.values<double>()[0]; }

/// The seed decides what is submitted. The timing decides the rest, and must not show.
class ClippedJob {
 public:
  ClippedJob(unsigned seed, unsigned timing)
      : script_(seed),
        timing_(timing),
        host_ids_(random_placement()),
        cluster_(host_ids_, random_settings(), timing),
        maker_(host_ids_, seed, host_ids_.size() > 9 ? 45000 : 14000) {}

  /// Returns the bits of each norm.
  std::vector<std::uint64_t> run() {
    const int size = cluster_.size();
    for (int step = 0; step < (size > 9 ? 1 : 4) && !testing::Test::HasFailure(); ++step) {
      const int present = script_() % 4 == 0 ? 1 + static_cast<int>(script_() % size) : size;
      std::vector<std::shared_ptr<Completion>> joins;
      for (int rank = present; rank < size; ++rank) joins.push_back(cluster_.join(rank));
      run_step(present);
      for (int rank = 0; rank < present && present < size; ++rank) {
        joins.push_back(cluster_.join(rank));
      }
      EXPECT_TRUE(finish(cluster_, joins));
    }
    return norms_;
  }

 private:
  static constexpr int kMembers = 5;
  struct Pass {
    std::vector<Case> cases{};
    /// By member, then by rank.
    std::vector<Operations> sums{};
    Operations norms{};
    long double squares = 0;
  };

  std::vector<int> random_placement() {
    if (script_() % 25 == 0) return own_hosts(Topology::kMostLoneRanks + 1 + script_() % 4);
    std::vector<int> host_ids(1 + script_() % 7);
    const unsigned hosts = 1 + script_() % 6;
    for (int& id : host_ids) id = static_cast<int>(script_() % hosts);
    return host_ids;
  }

  Settings random_settings() {
    Settings settings;
    if (timing_() % 4 != 0) settings.pace.slice_bytes = 256 + timing_() % 30000;
    if (timing_() % 3 == 0) settings.pace.fusion_bytes = timing_() % 2 * 9000;
    if (timing_() % 2 == 0) settings.pace.window_bytes = 1 + timing_() % 1000000;
    settings.policy = timing_() % 4 == 0 ? Policy::kFifo : Policy::kPriority;
    settings.shared_memory = timing_() % 2 == 0;
    return settings;
  }

  // A second pass reduces some of the names again, as soon as each rank has their first results and
  // whether or not it has the first norm. Either pass may be dropped, with no norm taken.
  void run_step(int present) {
    std::vector<long double> latest(kMembers);
    std::vector<Pass> passes(2);
    for (std::size_t number = 0; number < passes.size(); ++number) {
      Pass& pass = passes[number];
      for (std::size_t i = 0; i < (number == 0 ? kMembers : 2); ++i) {
        const Case& made = pass.cases.emplace_back(make_member(maker_, std::to_string(i), present));
        latest[i] = squares_in(made.calls[0].expected);
      }
      pass.squares = std::accumulate(latest.begin(), latest.end(), 0.0L);
      submit(pass, number == 0 ? nullptr : passes.data(), present, script_() % 4 != 0);
    }
    for (const Pass& pass : passes) ASSERT_NO_FATAL_FAILURE(check(pass));
  }

  void submit(Pass& pass, const Pass* before, int present, bool takes_norm) {
    pass.sums.assign(pass.cases.size(), Operations(present));
    std::vector<std::size_t> order(pass.cases.size());
    std::iota(order.begin(), order.end(), 0);
    std::vector<std::string> names = {"0", "1", "2", "3", "4"};
    for (int rank = 0; rank < present; ++rank) {
      std::shuffle(order.begin(), order.end(), timing_);
      for (const std::size_t i : order) {
        if (before != nullptr) {
          ASSERT_TRUE(cluster_.run_until([&] { return before->sums[i][rank]->done(); }));
        }
        pass.sums[i][rank] =
            cluster_.submit(rank, operation_for(pass.cases[i], rank, cluster_.size()));
        if (timing_() % 2 == 0) cluster_.tick();
      }
      std::shuffle(names.begin(), names.end(), timing_);
      const char* const name = before == nullptr ? "first" : "second";
      if (takes_norm) pass.norms.push_back(cluster_.submit(rank, make_norm(names, name, {})));
    }
  }

  void check(const Pass& pass) {
    for (std::size_t i = 0; i < pass.cases.size(); ++i) {
      ASSERT_TRUE(finish(cluster_, pass.sums[i])) << pass.cases[i].description;
      for (const OperationPtr& sum : pass.sums[i]) {
        ASSERT_FALSE(sum->error()) << message_of(sum->error());
        ASSERT_EQ(difference(sum->result, pass.cases[i].calls[0].expected), "")
            << pass.cases[i].description;
      }
    }
    ASSERT_TRUE(finish(cluster_, pass.norms));
    for (const OperationPtr& norm : pass.norms) {
      ASSERT_FALSE(norm->error()) << message_of(norm->error());
      expect_norm(value_of(norm), pass.squares);
      norms_.push_back(std::bit_cast<std::uint64_t>(value_of(norm)));
      ASSERT_EQ(norms_.back(), std::bit_cast<std::uint64_t>(value_of(pass.norms[0])));
    }
  }

  std::mt19937 script_;
  std::mt19937 timing_;
  std::vector<int> host_ids_;
  Cluster cluster_;
  CaseMaker maker_;
  std::vector<std::uint64_t> norms_;
};

TEST(NormSimulation, GivesTheReferenceNormWithTheSameBitsWhateverTheSlicingAndTiming) {
  for_each_seed(60, [](unsigned seed) {
    EXPECT_EQ(ClippedJob(seed, 2 * seed).run(), ClippedJob(seed, 2 * seed + 1).run());
  });
}

/// Element i is i % 7 + rank, in place.
Operations sum_everywhere(Cluster& cluster, std::int64_t count, ReduceOptions options) {
  Operations all;
  for (int rank = 0; rank < cluster.size(); ++rank) {
    options.out = allocate(DType::kFloat32, {count});
    int position = 0;
    for (float& value : options.out->values<float>()) {
      value = static_cast<float>(position++ % 7 + rank);
    }
    all.push_back(cluster.submit(rank, make_allreduce(*options.out, options)));
  }
  return all;
}

Operations norm_everywhere(Cluster& cluster, const std::vector<std::string>& members) {
  Operations all;
  all.reserve(cluster.size());
  for (int rank = 0; rank < cluster.size(); ++rank) {
    all.push_back(cluster.submit(rank, make_norm(members, "norm", {})));
  }
  return all;
}

class Halves : public testing::TestWithParam<std::vector<int>> {};
INSTANTIATE_TEST_SUITE_P(Norm, Halves,
                         testing::Values(own_hosts(2), own_hosts(5), std::vector{0, 0, 1, 1, 1},
                                         own_hosts(34)));

TEST_P(Halves, TheNormComesAfterHalfTheBytesAndTheUrgentResultNext) {
  constexpr std::int64_t kCount = 150'000;
  Cluster cluster(GetParam(), {.pace = {.slice_bytes = 20000, .window_bytes = 60000}});
  const auto bytes_sent = [&] {
    double bytes = 0;
    for (int rank = 0; rank < cluster.size(); ++rank) {
      bytes += static_cast<double>(cluster.coordinator(rank).stats().bytes_sent_between_hosts);
    }
    return bytes;
  };
  ASSERT_TRUE(finish(cluster, sum_everywhere(cluster, 2 * kCount, {})));
  const double plain_bytes = bytes_sent();

  const Operations late = sum_everywhere(cluster, kCount, {.name = "late", .in_norm = true});
  const Operations urgent =
      sum_everywhere(cluster, kCount, {.name = "urgent", .priority = 1, .in_norm = true});
  ASSERT_TRUE(finish(cluster, norm_everywhere(cluster, {"late", "urgent"})));
  EXPECT_LT(bytes_sent() - plain_bytes, 0.65 * plain_bytes);
  ASSERT_TRUE(finish(cluster, urgent));
  EXPECT_FALSE(late[0]->done());
  ASSERT_TRUE(finish(cluster, late));
  EXPECT_NEAR(bytes_sent() - plain_bytes, plain_bytes, 0.01 * plain_bytes);
}

TEST(Norm, IsNotFiniteOnAnyRankIfOneElementIsNot) {
  Cluster cluster(own_hosts(3), {});
  const Operations sums = sum_everywhere(cluster, 5000, {.name = "w", .in_norm = true});
  sums[1]->input.values<float>()[4999] = INFINITY;
  const Operations norms = norm_everywhere(cluster, {"w"});
  ASSERT_TRUE(finish(cluster, norms));
  for (const OperationPtr& norm : norms) EXPECT_FALSE(std::isfinite(value_of(norm)));
}

template <class Error, class Matcher>
void expect_errors(Cluster& cluster, const Operations& all, const Matcher& matcher) {
  ASSERT_TRUE(finish(cluster, all));
  for (const OperationPtr& one : all) {
    ASSERT_TRUE(one->error());
    EXPECT_THAT([&] { std::rethrow_exception(one->error()); }, ThrowsMessage<Error>(matcher));
  }
}

TEST(Norm, NamesAMemberThatWasNeverReducedOrHasJustFailed) {
  Cluster cluster(own_hosts(2), {});
  ASSERT_TRUE(finish(cluster, sum_everywhere(cluster, 9, {.name = "w", .in_norm = true})));
  ASSERT_TRUE(finish(cluster, sum_everywhere(cluster, 9, {.name = "plain"})));
  expect_errors<InvalidArgument>(cluster, norm_everywhere(cluster, {"w", "plain"}),
                                 HasSubstr("'plain', which has not been reduced with in_norm"));
  Operations unlike;
  for (const int rank : {0, 1}) {
    const TensorView tensor = allocate(DType::kFloat32, {rank});
    unlike.push_back(cluster.submit(rank, make_allreduce(tensor, {.name = "w", .in_norm = true})));
  }
  expect_errors<InvalidArgument>(cluster, norm_everywhere(cluster, {"w"}), HasSubstr("'w'"));
  expect_errors<MismatchError>(cluster, unlike, HasSubstr("'w'"));
}

TEST(Norm, RanksThatListOtherMembersAreToldSo) {
  Cluster cluster(own_hosts(2), {});
  for (const char* name : {"a", "b"}) sum_everywhere(cluster, 9, {.name = name, .in_norm = true});
  expect_errors<MismatchError>(
      cluster,
      {cluster.submit(0, make_norm({"a", "b"}, "", {})),
       cluster.submit(1, make_norm({"a"}, "", {}))},
      AllOf(HasSubstr("rank 0: squared norm of [a, b]"), HasSubstr("rank 1: squared norm of [a]")));
}

TEST(Norm, ThatWaitsForAMemberEndsWhenAPeerLeavesOrStops) {
  using namespace std::chrono_literals;
  for (const bool stops : {false, true}) {
    Cluster cluster(own_hosts(2), {.timeout = 1s});
    cluster.submit(0,
                   make_allreduce(allocate(DType::kFloat32, {0}), {.name = "w", .in_norm = true}));
    const OperationPtr norm = cluster.submit(0, make_norm({"w"}, "norm", {}));
    if (stops) {
      cluster.stop(1);
    } else {
      cluster.coordinator(1).leave();
    }
    expect_errors<Error>(cluster, {norm}, HasSubstr(stops ? "rank 1" : "'w'"));
  }
}

}  // namespace
}  // namespace gradwire::test
