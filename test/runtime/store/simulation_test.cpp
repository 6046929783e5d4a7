// Random jobs on a synchronous store, checked against a plain model of its rounds. Workers run far
// ahead of one another, mix every kind of push and pull, have uneven data, join and close.
// In some jobs a rank stops.
#include <gmock/gmock.h>

#include <functional>
#include <numeric>
#include <set>

#include "test/runtime/store/store_cluster.hpp"
#include "test/support/seeds.hpp"

namespace gradwire::store {
namespace {

using namespace std::chrono_literals;

using Values = std::vector<float>;
using Ids = std::vector<std::int64_t>;

/// SGD with a rate and a momentum of 1 keeps small integers exact, and shows a row that was updated
/// once too often or too seldom.
struct ModelKey {
  const KeyInfo* info;
  Values values;
  Values momentum;
  /// By rank, what 2-bit compression has kept back.
  std::vector<Values> residuals;
};

class RandomJob {
 public:
  explicit RandomJob(unsigned seed)
      : random_(seed),
        ranks_(1 + below(5)),
        cluster_(ranks_, seed, {},
                 {.pace = {.slice_bytes = 64U << below(4), .window_bytes = 100U << below(6)},
                  .stall_warning = 0s,
                  .timeout = 1s}),
        scripts_(ranks_) {
    cluster_.set_optimizer({.lr = 1, .momentum = 1});
    add_key("scalar", {}, false);
    add_key("vector", {below(300)}, false);
    add_key("matrix", {1 + below(12), 1 + below(50)}, false);
    add_key("table", {1 + below(40), 1 + below(9)}, true);
    for (int epochs = 1 + below(3); epochs-- > 0;) {
      for (ModelKey& key : keys_) write_epoch(key);
      for (int rank = 0; rank < ranks_; ++rank) end_epoch(rank, epochs == 0);
    }
  }

  void run() {
    if (ranks_ > 1 && below(8) == 0) {
      silent_ = below(ranks_);
      cluster_.stop(*silent_, std::chrono::microseconds(below(20000)));
    }
    for (std::size_t left = 1; left > 0;) {
      const int rank = below(ranks_);
      for (int burst = below(6); burst > 0 && !scripts_[rank].empty(); --burst) {
        scripts_[rank].front()();
        scripts_[rank].pop_front();
      }
      for (int ticks = below(8); ticks > 0; --ticks) cluster_.tick();
      left = 0;
      for (const auto& script : scripts_) left += script.size();
    }
    if (silent_) return check_silence();
    cluster_.settle();
    for (const auto& [rank, completion, expected] : accesses_) {
      ASSERT_TRUE(completion->done() && !completion->error());
      if (expected) {
        ASSERT_EQ(result_of(completion), *expected);
      }
    }
    for (int rank = 0; rank < ranks_; ++rank) {
      ASSERT_EQ(cluster_.log(rank), "");
      ASSERT_TRUE(cluster_[rank].finished());
    }
  }

 private:
  struct Step {
    std::size_t key;
    Transfer transfer;
  };

  struct Access {
    int rank;
    Pending completion;
    /// Of a pull.
    std::optional<Values> expected;
  };

  // Whatever needs the stopped rank times out, the ranks' shutdown at the latest.
  void check_silence() {
    cluster_.stop(*silent_);
    for (int rank = 0; rank < ranks_; ++rank) cluster_.coordinator(rank).leave();
    for (int rank = 0; rank < ranks_; ++rank) {
      if (rank == silent_) continue;
      const std::exception_ptr& failure = cluster_.coordinator(rank).failure();
      ASSERT_TRUE(cluster_.run_until([&] { return bool(failure); }, 3s));
      ASSERT_THAT([&] { std::rethrow_exception(failure); },
                  testing::ThrowsMessage<TimeoutError>(
                      testing::HasSubstr("no answer from rank " + std::to_string(*silent_) + " ")));
    }
    for (const auto& [rank, completion, expected] : accesses_) {
      if (rank == silent_) continue;
      ASSERT_TRUE(completion->done());
      if (expected && completion->error() != cluster_.coordinator(rank).failure()) {
        ASSERT_EQ(result_of(completion), *expected);
      }
    }
  }

  int below(int limit) { return static_cast<int>(random_() % limit); }

  void add_key(const char* name, const Shape& shape, bool table) {
    const Values zeros(element_count(shape));
    keys_.push_back({&cluster_.add_key(name, shape, table), zeros, zeros, {}});
    keys_.back().residuals.assign(ranks_, zeros);
  }

  Values draw(std::size_t count) {
    Values values(count);
    for (float& value : values) value = static_cast<float>(below(9) - 4);
    return values;
  }
  Ids draw_ids(const KeyInfo& key) {
    Ids ids(below(7));
    for (std::int64_t& id : ids) id = below(static_cast<int>(key.shape[0]));
    return ids;
  }

  void write_epoch(ModelKey& key) {
    std::vector<int> rounds(ranks_);
    for (int rank = 0; rank < ranks_; ++rank) {
      rounds[rank] = below(6);
      maybe_pull(rank, key);
    }
    for (int round = 0; round < *std::max_element(rounds.begin(), rounds.end()); ++round) {
      Values sum(key.values.size());
      std::vector<bool> touched(sum.size());
      std::vector<Access> pushpulls;
      for (int rank = 0; rank < ranks_; ++rank) {
        if (round >= rounds[rank]) continue;
        Transfer push = draw_push(rank, key, sum, touched);
        (push.verb == Verb::kPush ? accesses_ : pushpulls).push_back({rank, push.completion, {}});
        steps_[rank].push_back({key.info->id, std::move(push)});
      }
      for (std::size_t i = 0; i < sum.size(); ++i) {
        if (touched[i]) key.values[i] -= key.momentum[i] += sum[i];
      }
      for (const Access& one : pushpulls)
        accesses_.push_back({one.rank, one.completion, key.values});
      for (int rank = 0; rank < ranks_; ++rank) {
        if (round < rounds[rank]) maybe_pull(rank, key);
      }
    }
  }

  Transfer draw_push(int rank, ModelKey& key, Values& sum, std::vector<bool>& touched) {
    const KeyInfo& info = *key.info;
    AccessOptions options{.priority = below(3)};
    if (below(8) == 0) return empty_push_transfer(info, options);
    if (info.shape.size() == 2 && below(4) > 0) {
      const Ids ids = draw_ids(info);
      const std::size_t width = info.row_width();
      const Values rows = draw(ids.size() * width);
      for (std::size_t i = 0; i < rows.size(); ++i) {
        sum[ids[i / width] * width + i % width] += rows[i];
        touched[ids[i / width] * width + i % width] = true;
      }
      return row_push_transfer(info, view(ids), tensor_of(rows, {std::ssize(ids), info.shape[1]}),
                               options, cluster_.fragment_bytes());
    }
    const Values gradient = draw(sum.size());
    if (!info.table && below(3) == 0) options.compression = Compression{CodecKind::kTwoBit, 3};
    for (std::size_t i = 0; i < sum.size(); ++i) {
      float sent = gradient[i];
      if (options.compression) {
        float& residual = key.residuals[rank][i] += sent;
        sent = residual >= 3 ? 3.0F : residual <= -3 ? -3.0F : 0.0F;
        residual -= sent;
      }
      sum[i] += sent;
      touched[i] = true;
    }
    return cluster_.whole(info, info.table || below(2) ? Verb::kPush : Verb::kPushPull, gradient,
                          options);
  }

  void maybe_pull(int rank, const ModelKey& key) {
    if (below(2) == 0) return;
    const KeyInfo& info = *key.info;
    const AccessOptions options{.priority = below(3)};
    Transfer pull = cluster_.whole(info, Verb::kPull, {}, options);
    Values expected = key.values;
    if (info.shape.size() == 2 && below(2) == 0) {
      const Ids ids = draw_ids(info);
      pull = row_pull_transfer(info, view(ids), options, cluster_.fragment_bytes()).second;
      expected.clear();
      for (const std::int64_t id : std::set(ids.begin(), ids.end())) {
        const auto row = key.values.begin() + id * info.shape[1];
        expected.insert(expected.end(), row, row + info.shape[1]);
      }
    }
    accesses_.push_back({rank, pull.completion, expected});
    steps_[rank].push_back({info.id, std::move(pull)});
  }

  /// Each worker takes its keys in an order of its own.
  void end_epoch(int rank, bool last) {
    std::map<std::size_t, std::deque<Transfer>> by_key;
    std::vector<std::size_t> order;
    for (Step& step : std::exchange(steps_[rank], {})) {
      by_key[step.key].push_back(std::move(step.transfer));
      order.push_back(step.key);
    }
    std::shuffle(order.begin(), order.end(), random_);
    StoreService& service = cluster_[rank];
    for (const std::size_t key : order) {
      scripts_[rank].emplace_back(
          [&service, next = by_key[key].front()] { service.submit({next}); });
      by_key[key].pop_front();
    }
    scripts_[rank].emplace_back([&service, last] {
      last ? service.worker().leave(WorkerState::kClosed) : service.on_join(true);
    });
  }

  std::mt19937_64 random_;
  int ranks_;
  StoreCluster cluster_;
  std::vector<ModelKey> keys_;
  std::map<int, std::vector<Step>> steps_;
  std::vector<std::deque<std::function<void()>>> scripts_;
  std::vector<Access> accesses_;
  std::optional<int> silent_;
};

TEST(StoreSimulation, EveryPullSeesExactlyItsWorkersRoundOrNamesTheSilentRank) {
  test::for_each_seed(500, [](unsigned seed) { RandomJob(seed).run(); });
}

// Under clip_norm a worker's keys must go in one call. In some rounds one worker splits its call.
void run_clipped_rounds(unsigned seed) {
  std::mt19937 random(seed);
  const int ranks = 2 + static_cast<int>(random() % 4);
  StoreCluster cluster(ranks, seed, {}, {.pace = {.slice_bytes = 64U << random() % 4}});
  cluster.set_optimizer({.lr = 1, .clip_norm = 1e9});
  const std::array keys{&cluster.add_key("a", {1 + std::int64_t(random() % 200)}),
                        &cluster.add_key("b", {1 + std::int64_t(random() % 20)})};
  std::vector<std::pair<Pending, std::optional<float>>> pushpulls;
  float value = 0;
  for (int round = 0; round < 4; ++round) {
    const int dissenter = static_cast<int>(random() % (2 * ranks));
    if (dissenter >= ranks) value -= static_cast<float>(ranks * (ranks + 1)) / 2;
    for (int rank = 0; rank < ranks; ++rank) {
      std::vector<Transfer> call;
      for (const KeyInfo* key : keys) {
        const Values gradient(key->shape[0], static_cast<float>(rank + 1));
        call.push_back(cluster.whole(*key, Verb::kPushPull, gradient));
        pushpulls.emplace_back(call.back().completion,
                               dissenter < ranks ? std::nullopt : std::optional(value));
        if (rank == dissenter) cluster[rank].submit(std::exchange(call, {}));
      }
      cluster[rank].submit(std::move(call));
      for (unsigned ticks = random() % 8; ticks > 0; --ticks) cluster.tick();
    }
  }
  cluster.settle();
  for (const auto& [pushpull, expected] : pushpulls) {
    if (expected) {
      ASSERT_THAT(result_of(pushpull), testing::Each(*expected));
    } else {
      ASSERT_THROW(result_of(pushpull), MismatchError);
    }
  }
}

TEST(StoreSimulation, ARoundOfCallsThatDifferFailsEverywhereAndChangesNothing) {
  test::for_each_seed(200, run_clipped_rounds);
}

}  // namespace
}  // namespace gradwire::store
