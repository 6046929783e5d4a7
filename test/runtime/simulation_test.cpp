// Random jobs on simulated ranks, with joins, mismatches and silent ranks. See docs/simulation.md.

#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>

#include "runtime/lane/lane.hpp"
#include "test/support/calls.hpp"
#include "test/support/cluster.hpp"
#include "test/support/norms.hpp"
#include "test/support/seeds.hpp"

namespace gradwire::test {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int kSteps = 4;
constexpr int kTensors = 8;
constexpr int kNobody = -1;

/// Changes one term of the rank's call: its codec, root, operator, kind or shape.
void spoil(Case& made, int rank, unsigned choice, int size) {
  Call& call = made.calls[rank];
  call.options.out.reset();
  if (choice == 0 && call.options.compression.enabled()) {
    call.options.compression = {};
  } else if (choice == 0 && made.kind == OpKind::kBroadcast) {
    made.root = (made.root + 1) % size;
  } else if (choice == 1 && made.kind == OpKind::kReduceScatter) {
    call.options.op = call.options.op == ReduceOp::kMin ? ReduceOp::kMax : ReduceOp::kMin;
  } else if (choice == 1) {
    made.kind = made.kind == OpKind::kAllgather ? OpKind::kBroadcast : OpKind::kAllgather;
  } else {
    call.input = allocate(call.input.dtype, {call.input.shape[0], call.input.shape[1] + 1});
  }
}

std::vector<int> random_placement(std::mt19937& random) {
  if (random() % 50 == 0) return own_hosts(Topology::kMostLoneRanks + 1 + random() % 8);
  std::vector<int> host_ids(1 + random() % 9);
  const unsigned hosts = 1 + random() % 6;
  for (int& id : host_ids) id = static_cast<int>(random() % hosts);
  return host_ids;
}

Settings random_settings(std::mt19937& random) {
  Settings settings{.stall_warning = 0s, .timeout = 400ms};
  if (random() % 4 != 0) settings.pace.slice_bytes = 256 + random() % 20000;
  if (random() % 3 == 0) settings.pace.fusion_bytes = random() % 2 * 9000;
  if (random() % 2 == 0) settings.pace.window_bytes = 1 + random() % 100000;
  settings.policy = random() % 4 == 0 ? Policy::kFifo : Policy::kPriority;
  settings.shared_memory = random() % 3 != 0;
  return settings;
}

class RandomJob {
 public:
  explicit RandomJob(unsigned seed)
      : random_(seed),
        host_ids_(random_placement(random_)),
        size_(static_cast<int>(host_ids_.size())),
        cluster_(host_ids_, random_settings(random_), seed),
        maker_(host_ids_, seed, size_ <= 9 && below(3) == 0 ? 12000 : 3000),
        tensors_(kTensors),
        issued_(size_) {
    for (int rank = 0; rank < size_; ++rank) {
      cluster_.lane(rank).executor().watch([this, rank](const RunningSlice& slice) {
        for (const auto& [running, units] : slice.segments) {
          issued_[rank].push_back({running->agreed.name, units.offset, units.count,
                                   slice.segments.size(), slice.stage});
        }
      });
    }
  }

  void run() {
    for (int step = 1; step <= kSteps && !testing::Test::HasFailure(); ++step) {
      if (step == kSteps && size_ > 1 && below(4) == 0) silent_ = below(size_);
      run_step(below(4) == 0 ? 1 + below(size_) : size_);
    }
    if (!testing::Test::HasFailure()) leave();
    check_orders();
  }

 private:
  struct Tensor {
    Case made;
    /// The rank that describes it otherwise.
    int dissenter = kNobody;
  };
  struct Submission {
    const Tensor* tensor;  // null for a join
    int rank;
    std::shared_ptr<Completion> completion;
  };
  struct IssuedSegment {
    std::string name;
    std::size_t offset;
    std::size_t units;
    std::size_t segments_in_slice;
    Stage stage;
    bool operator==(const IssuedSegment&) const = default;
  };

  int below(int limit) { return static_cast<int>(random_() % limit); }

  // A mismatch repeats the tensor's last call, so that the other ranks find it in their caches.
  void draw_tensors(int present) {
    for (int i = 0; i < kTensors; ++i) {
      const bool repeatable = present > 1 && std::ssize(tensors_[i].made.calls) == present;
      if (repeatable && below(8) == 0) {
        tensors_[i].dissenter = below(present);
      } else {
        tensors_[i] = {maker_.make(i == 0 ? "" : std::to_string(i), present)};
        if (below(2) == 0) enrol(tensors_[i].made);
      }
    }
  }

  void submit(const Tensor& tensor, int rank) {
    std::optional<Case> spoilt;
    if (rank == tensor.dissenter) spoil(spoilt.emplace(tensor.made), rank, below(3), size_);
    const OperationPtr made = operation_for(spoilt ? *spoilt : tensor.made, rank, size_);
    submissions_.push_back({&tensor, rank, cluster_.submit(rank, made)});
  }
  void join(int rank) { submissions_.push_back({nullptr, rank, cluster_.join(rank)}); }

  // Each rank submits the tensors in its own order, at its own times. Those from `present` on join.
  // The silent rank stops at some moment, or else stays alive and never submits the last tensor.
  void run_step(int present) {
    draw_tensors(present);
    std::vector<int> order(kTensors * present);
    std::iota(order.begin(), order.end(), 0);
    forgetful_ = silent_ != kNobody && present == size_ && below(2) == 0;
    if (forgetful_) std::erase(order, (kTensors - 1) * present + silent_);
    std::shuffle(order.begin(), order.end(), random_);
    if (silent_ != kNobody && !forgetful_) {
      cluster_.stop(silent_, std::chrono::microseconds(below(150 * kTensors * present)));
    }

    submissions_.clear();
    int joined = size_;
    for (const int item : order) {
      submit(tensors_[item / present], item % present);
      if (joined > present && below(8) == 0) join(--joined);
      for (int ticks = below(3); ticks > 0; --ticks) cluster_.tick();
    }
    while (present < size_ && joined > 0) join(--joined);
    for (const Submission& one : submissions_) {
      if (one.rank == silent_) continue;
      ASSERT_TRUE(cluster_.run_until([&] { return one.completion->done(); }, 2s))
          << "an operation never ends on rank " << one.rank;
      ASSERT_NO_FATAL_FAILURE(check(one));
    }
  }

  void check(const Submission& one) {
    const std::exception_ptr error = one.completion->error();
    if (error && error == cluster_.coordinator(one.rank).failure()) return check_failure(one.rank);
    if (one.tensor != nullptr && one.tensor->dissenter != kNobody) {
      ASSERT_TRUE(error) << "a mismatch went unnoticed: " << one.tensor->made.description;
      const std::string& name = one.tensor->made.calls[0].options.name;
      ASSERT_THAT([&] { std::rethrow_exception(error); },
                  ThrowsMessage<MismatchError>(
                      AllOf(HasSubstr(name.empty() ? "unnamed" : "'" + name + "'"),
                            HasSubstr("; rank " + std::to_string(one.tensor->dissenter) + ": "))));
      return;
    }
    ASSERT_FALSE(error) << message_of(error);
    if (one.tensor == nullptr) return;
    ASSERT_EQ(difference(one.completion->result, one.tensor->made.calls[one.rank].expected), "")
        << one.tensor->made.description << " on rank " << one.rank;
  }

  void check_failure(int rank) {
    const std::exception_ptr failure = cluster_.coordinator(rank).failure();
    ASSERT_TRUE(failure) << "rank " << rank << " did not notice the silence of rank " << silent_;
    ASSERT_NE(silent_, kNobody) << message_of(failure);
    const std::string culprit = "rank " + std::to_string(silent_);
    ASSERT_THAT([&] { std::rethrow_exception(failure); },
                ThrowsMessage<TimeoutError>(
                    ContainsRegex(forgetful_ ? "'7' is ready on [^;]* missing on " + culprit + "$"
                                             : "no answer from " + culprit + " ")));
  }

  void leave() {
    if (silent_ != kNobody && !forgetful_) cluster_.stop(silent_);
    for (int rank = 0; rank < size_; ++rank) cluster_.coordinator(rank).leave();
    for (int rank = 0; rank < size_; ++rank) {
      if (rank == silent_) continue;
      const Coordinator& coordinator = cluster_.coordinator(rank);
      ASSERT_TRUE(
          cluster_.run_until([&] { return coordinator.finished() || coordinator.failure(); }, 2s))
          << "shutdown never ends on rank " << rank;
      if (silent_ != kNobody || coordinator.failure()) {
        ASSERT_NO_FATAL_FAILURE(check_failure(rank));
      }
    }
  }

  // In a job that failed, the ranks got differently far.
  void check_orders() const {
    for (int rank = 1; rank < size_; ++rank) {
      for (std::size_t i = 0; i < std::min(issued_[0].size(), issued_[rank].size()); ++i) {
        ASSERT_TRUE(issued_[0][i] == issued_[rank][i])
            << "ranks 0 and " << rank << " issued different orders, from segment " << i << " on";
      }
      if (silent_ == kNobody && !testing::Test::HasFailure()) {
        ASSERT_EQ(issued_[rank].size(), issued_[0].size());
      }
    }
  }

  std::mt19937 random_;
  std::vector<int> host_ids_;
  int size_;
  Cluster cluster_;
  CaseMaker maker_;
  std::vector<Tensor> tensors_;
  std::vector<Submission> submissions_;
  std::vector<std::vector<IssuedSegment>> issued_;
  int silent_ = kNobody;
  bool forgetful_ = false;
};

TEST(Simulation, EveryOperationEndsWithTheReferenceBitsOrNamesTheRankAtFault) {
  for_each_seed(250, [](unsigned seed) { RandomJob(seed).run(); });
}

TEST(ManyRanks, SumInGroupsToTheReferenceBits) {
  const std::vector<int> host_ids = own_hosts(151);
  Cluster cluster(host_ids, {.pace = {.slice_bytes = 50000}});
  CaseMaker maker(host_ids, /*seed=*/1, /*most_elements=*/20000);
  cluster.run_for(20ms);
  const auto pings = cluster.network().messages_sent(1);
  for (int sums = 0; sums < 2;) {
    const Case made = maker.make("", cluster.size());
    const Call& first = made.calls[0];
    if (made.kind != OpKind::kAllreduce || first.input.dtype != DType::kFloat32 ||
        first.options.op > ReduceOp::kAverage || first.input.count() < 1000) {
      continue;
    }
    ++sums;
    std::vector<OperationPtr> operations(cluster.size());
    for (int rank = 0; rank < cluster.size(); ++rank) {
      operations[rank] = cluster.submit(rank, operation_for(made, rank, cluster.size()));
    }
    for (int rank = 0; rank < cluster.size(); ++rank) {
      ASSERT_TRUE(cluster.run_until([&] { return operations[rank]->done(); }));
      ASSERT_EQ(difference(operations[rank]->result, made.calls[rank].expected), "");
    }
  }
  EXPECT_LT(cluster.network().messages_sent(1) - pings, 2 * 150)
      << "as many as one direct exchange";
}

}  // namespace
}  // namespace gradwire::test
