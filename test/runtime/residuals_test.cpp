// Simulated ranks train at their own pace, drop passes, run out of data, and save at any point.

#include <gmock/gmock.h>

#include <deque>
#include <random>

#include "runtime/lane/lane.hpp"
#include "test/support/cluster.hpp"
#include "test/support/seeds.hpp"

namespace gradwire::test {
namespace {

constexpr int kSteps = 6;
/// More than one chunk.
constexpr std::size_t kElements = 15'000;
/// It lets nothing through, so a residual is the sum of the gradients that counted.
constexpr Compression kHoldAll{CodecKind::kThreshold, 1e9};

float gradient(int rank, int step, std::size_t index) {
  return static_cast<float>((index + 31 * static_cast<std::size_t>(rank)) % 97 << step);
}

class Training {
 public:
  explicit Training(unsigned seed) : random_(seed), cluster_(own_hosts(2 + seed % 4), {}, seed) {
    for (int step = 0; step < kSteps; ++step) is_taken_.push_back(random_() % 4 != 0);
    for (int rank = 0; rank < cluster_.size(); ++rank) {
      prefix_ = cluster_.lane(rank).residuals().open("test");
      steps_.push_back(random_() % 3 == 0 ? static_cast<int>(random_() % kSteps) : kSteps);
      programs_.push_back(write_program(rank));
    }
  }

  void run() {
    std::vector<std::shared_ptr<Completion>> awaited(programs_.size());
    const auto act = [&] {
      bool is_over = true;
      for (std::size_t rank = 0; rank < programs_.size(); ++rank) {
        const bool is_free = !awaited[rank] || awaited[rank]->done();
        is_over = is_over && is_free && programs_[rank].empty();
        if (!is_free || programs_[rank].empty() || random_() % (2 + 9 * rank) != 0) continue;
        awaited[rank] = programs_[rank].front()();
        programs_[rank].pop_front();
      }
      return is_over;
    };
    ASSERT_TRUE(cluster_.run_until(act));
    for (const auto& [rank, steps, collection] : saves_) {
      if (collection->error()) std::rethrow_exception(collection->error());
      std::vector<float> own(kElements);
      if (collection->own.contains("w")) copy(collection->own.at("w"), view(own));
      collection->others["w"].resize(kElements);
      ASSERT_TRUE(own == held(RankSet::only(rank), steps));
      ASSERT_TRUE(collection->others["w"] ==
                  held(RankSet::all(cluster_.size()) - RankSet::only(rank), steps));
    }
  }

 private:
  /// Returns what the rank then waits for, if anything.
  using Action = std::function<std::shared_ptr<Completion>()>;
  struct Save {
    int rank;
    int steps;
    std::shared_ptr<Collection> collection;
  };

  std::deque<Action> write_program(int rank) {
    std::deque<Action> program;
    const auto maybe_save = [&](int steps) {
      if (random_() % 3 == 0) program.emplace_back([=, this] { return save(rank, steps); });
    };
    for (int step = 0; step < steps_[rank]; ++step) {
      const OperationPtr operation = allreduce(rank, step);
      const bool overlaps = random_() % 2 == 0;
      program.emplace_back([=, this] {
        cluster_.submit(rank, operation);
        return overlaps ? nullptr : operation;
      });
      maybe_save(step);
      program.emplace_back([=, this] {
        ResidualTable& table = cluster_.lane(rank).residuals();
        is_taken_[step] ? table.commit(prefix_, 1) : table.drop(prefix_, std::nullopt);
        return nullptr;
      });
      maybe_save(step + 1);
      program.emplace_back([operation] { return OperationPtr(operation); });
    }
    program.emplace_back([=, this] { return cluster_.join(rank); });
    program.emplace_back([=, this] { return save(rank, kSteps); });
    return program;
  }

  [[nodiscard]] OperationPtr allreduce(int rank, int step) const {
    const TensorView tensor = allocate(DType::kFloat32, {kElements});
    for (std::size_t i = 0; i < kElements; ++i) tensor.values<float>()[i] = gradient(rank, step, i);
    return make_allreduce(tensor, {.name = prefix_ + "w", .compression = kHoldAll});
  }

  std::shared_ptr<Completion> save(int rank, int steps) {
    cluster_.coordinator(rank).run(cluster_.now(rank), [&] {
      saves_.push_back({rank, steps, cluster_.lane(rank).collector().collect(prefix_, true)});
    });
    return saves_.back().collection;
  }

  [[nodiscard]] std::vector<float> held(const RankSet& ranks, int steps) const {
    std::vector<float> sum(kElements);
    for (const int rank : ranks.ranks()) {
      for (int step = 0; step < std::min(steps, steps_[rank]); ++step) {
        for (std::size_t i = 0; is_taken_[step] && i < kElements; ++i)
          sum[i] += gradient(rank, step, i);
      }
    }
    return sum;
  }

  std::mt19937 random_;
  Cluster cluster_;
  std::string prefix_;
  std::vector<bool> is_taken_;
  /// How many steps each rank has data for.
  std::vector<int> steps_;
  std::vector<std::deque<Action>> programs_;
  std::vector<Save> saves_;
};

TEST(Residuals, ASaveHoldsExactlyTheStepsThatItsRankHasTaken) {
  for_each_seed(40, [](unsigned seed) { Training(seed).run(); });
}

}  // namespace
}  // namespace gradwire::test
