// The timeline and the search for a straggler, on simulated ranks whose clocks differ by minutes.

#include <gmock/gmock.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "runtime/timeline/trace_file.hpp"
#include "test/runtime/store/store_cluster.hpp"

namespace gradwire::test {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;

/// A span of the trace, with its times in microseconds.
struct Span {
  int rank = 0;
  std::string name{};
  std::vector<std::string> stages{};
  double begin = 0;
  double end = 0;
};

class Trace {
 public:
  explicit Trace(Cluster& cluster) : file_(std::make_shared<TraceFile>(path_, cluster.size())) {
    for (int rank = 0; rank < cluster.size(); ++rank) {
      Coordinator& coordinator = cluster.coordinator(rank);
      coordinator.run(cluster.now(rank), [&] {
        coordinator.open_timeline(coordinator.reserve_channel(), rank == 0 ? file_ : nullptr,
                                  [&cluster, rank] { return cluster.now(rank); });
      });
    }
    cluster.run_for(50ms);
  }
  ~Trace() { std::filesystem::remove(path_); }

  [[nodiscard]] bool is_written() const { return file_->idle(); }

  /// Those that have reached rank 0. Throws if the file is not JSON.
  [[nodiscard]] std::vector<Span> spans(const std::string& name) const {
    file_->drain();
    std::map<std::string, Span> by_track;
    for (const auto& event : nlohmann::json::parse(std::ifstream(path_))) {
      if (event.at("ph") == "M") continue;
      const double time = event.at("ts");
      const auto [track, is_new] = by_track.try_emplace(
          event.at("id2").at("local"), Span{event.at("pid"), event.at("name"), {}, time, time});
      if (!is_new && event.at("ph") == "b") track->second.stages.push_back(event.at("name"));
      EXPECT_GE(time, std::exchange(track->second.end, time)) << "time runs backwards";
    }
    std::vector<Span> found;
    for (const auto& [track, span] : by_track) {
      if (span.name == name) found.push_back(span);
    }
    return found;
  }

 private:
  std::string path_ = testing::TempDir() + "gradwire-trace-" + std::to_string(getpid()) + ".json";
  std::shared_ptr<TraceFile> file_;
};

auto has_stages(const std::vector<std::string>& stages) {
  return testing::Field(&Span::stages, stages);
}

OperationPtr sum(Cluster& cluster, int rank, const std::string& name, const char* codec = "none") {
  return cluster.submit(rank,
                        make_allreduce(store::tensor_of(std::vector<float>(5000, 1), {5000}),
                                       {.name = name, .compression = Compression::parse(codec)}));
}

TEST(Timeline, PutsAllRanksOnOneClock) {
  Cluster cluster({0, 1, 2}, {});
  const Trace trace(cluster);
  for (const int rank : {0, 1, 2}) {
    sum(cluster, rank, "w");
    cluster.run_for(10ms);
  }
  cluster.run_for(300ms);
  const std::vector<Span> spans = trace.spans("w");
  ASSERT_EQ(spans.size(), 3);
  for (const Span& span : spans) EXPECT_NEAR(span.begin, 50000 + 10000 * span.rank, 300);
}

TEST(Timeline, ShowsEncodingWhereThereIsACodec) {
  store::StoreCluster cluster(2, /*seed=*/0);
  const store::KeyInfo& key = cluster.add_key("k", {500});
  const Trace trace(cluster);
  for (const int rank : {0, 1}) {
    sum(cluster, rank, "plain");
    sum(cluster, rank, "coded", "2bit:0.5");
    cluster.submit(rank, cluster.whole(key, store::Verb::kPushPull, std::vector<float>(500, 1),
                                       {.compression = Compression::parse("fp16")}));
  }
  cluster.run_for(300ms);
  const auto plain =
      has_stages({"waiting for other ranks", "negotiating", "queued", "in transfer"});
  EXPECT_THAT(trace.spans("plain"), ElementsAre(plain, plain));
  const auto coded =
      has_stages({"waiting for other ranks", "negotiating", "queued", "encoding", "in transfer"});
  EXPECT_THAT(trace.spans("coded"), ElementsAre(coded, coded));
  const auto whole = has_stages({});
  const auto encoded = has_stages({"encoding", "in transfer"});
  EXPECT_THAT(trace.spans("slice"), testing::IsSupersetOf({whole, whole, encoded, encoded}));
  const auto stored = has_stages({"queued", "encoding", "in transfer", "waiting for shards"});
  EXPECT_THAT(trace.spans("store 'k'"), ElementsAre(stored, stored));
}

TEST(Timeline, StaysJsonWhateverBytesANameHas) {
  Cluster cluster({0, 1}, {});
  const Trace trace(cluster);
  for (int byte = 1; byte < 256; ++byte) {
    for (const int rank : {0, 1}) sum(cluster, rank, {'{', static_cast<char>(byte)});
  }
  cluster.run_for(300ms);
  EXPECT_EQ(trace.spans("{\"").size(), 2);
  EXPECT_EQ(trace.spans("{\x01").size(), 2);
  EXPECT_EQ(trace.spans("{\uFFFD").size(), 2 * 128) << "what is not UTF-8 is replaced";
}

TEST(Timeline, OfAFailedJobOpensAndShowsWhatWasStuck) {
  Cluster cluster({0, 1, 2}, {.timeout = 1s});
  const Trace trace(cluster);
  cluster.stop(2);
  const OperationPtr first = sum(cluster, 1, "stuck");
  cluster.run_for(500ms);
  const OperationPtr second = sum(cluster, 0, "stuck");
  EXPECT_THAT(trace.spans("stuck"), testing::IsEmpty());
  ASSERT_TRUE(cluster.run_until([&] { return first->done() && second->done(); }));
  EXPECT_TRUE(trace.is_written()) << "before the error reaches the program";
  const auto stuck = has_stages({"waiting for other ranks"});
  EXPECT_THAT(trace.spans("stuck"), ElementsAre(stuck, stuck));
}

TEST(Timeline, EndsWithAnErrorInTheLogWhenTheDiskIsFullAndTheJobGoesOn) {
  Cluster cluster({0}, {});
  const Trace trace(cluster);
  rlimit usual{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &usual), 0);
  const rlimit full{0, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &full);
  sum(cluster, 0, "lost");
  cluster.run_for(300ms);
  const std::vector<Span> spans = trace.spans("lost");
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);

  EXPECT_THAT(spans, testing::IsEmpty());
  const OperationPtr later = sum(cluster, 0, "later");
  cluster.settle();
  EXPECT_TRUE(later->done() && !later->error());
  EXPECT_THAT(cluster.log(0), testing::HasSubstr("cannot write the timeline any more"));
}

TEST(Straggler, IsTheRankThatSubmitsLastAndEveryRankKnowsIt) {
  Cluster cluster({0, 0, 1, 2, 2}, {});
  EXPECT_EQ(cluster.coordinator(0).stats().most_often_last(), -1);
  // The last step is counted only in the round after it.
  for (const int late : {3, 1, 3, 3, 0, 3, 1, 4}) {
    for (int rank = 0; rank < cluster.size(); ++rank) {
      if (rank != late) sum(cluster, rank, "w");
    }
    cluster.run_for(10ms);
    sum(cluster, late, "w");
    cluster.settle();
  }
  for (int rank = 0; rank < cluster.size(); ++rank) {
    EXPECT_THAT(cluster.coordinator(rank).stats().times_last, ElementsAre(1, 2, 0, 4, 0));
    EXPECT_EQ(cluster.coordinator(rank).stats().most_often_last(), 3);
  }
}

TEST(Straggler, OfAStoreIsTheWorkerWhosePushEndsTheRound) {
  store::StoreCluster cluster(3, /*seed=*/0);
  const store::KeyInfo& key = cluster.add_key("k", {100000});
  for (const int late : {2, 0, 2}) {
    for (const int rank : {(late + 1) % 3, (late + 2) % 3, late}) {
      cluster.push(rank, key, std::vector<float>(100000));
      cluster.settle();
    }
  }
  for (const int rank : {0, 1, 2}) {
    EXPECT_THAT(cluster.coordinator(rank).stats().times_last, ElementsAre(1, 0, 2));
  }
}

TEST(LinkModel, AMessageTakesItsGapItsBytesAndTheLatencyAndQueuesForBothLinks) {
  const LinkModel model{.bytes_per_second = 1e6, .latency = 300us, .message_gap = 20us};
  Network network(4, std::make_unique<ModelledLinks>(std::vector{0, 0, 1, 2}, model));
  TimePoint now{};
  const auto time_of = [&](const std::vector<std::pair<int, int>>& messages) {
    const TimePoint start = now;
    for (const auto& [from, to] : messages) {
      network.endpoint(from).post(to, std::vector<std::byte>(1000 - ModelledLinks::kHeaderBytes));
    }
    while (!network.idle()) network.advance(now += 1us);
    return (now - start) / 1us;
  };
  EXPECT_EQ(time_of({{0, 2}}), 1320);
  EXPECT_EQ(time_of({{0, 2}, {2, 0}}), 1320) << "a link carries both ways at once";
  EXPECT_EQ(time_of({{0, 2}, {1, 3}}), 2320) << "two ranks share their host's link";
  EXPECT_EQ(time_of({{0, 3}, {2, 3}}), 2320) << "two senders share the receiver's link";
  EXPECT_EQ(time_of({{0, 1}, {0, 1}, {0, 1}}), 60) << "inside a host, only the gaps";
}

}  // namespace
}  // namespace gradwire::test
