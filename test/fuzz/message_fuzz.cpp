// One control message of a running job is damaged: a ballot, a store's request or reply, a roll
// call, a chunk of residuals. Whatever it then says, no rank touches memory that it should not, and
// every operation ends.

#include <gtest/gtest.h>

#include <cstring>
#include <deque>

#include "runtime/api/messages.hpp"
#include "runtime/api/operations.hpp"
#include "runtime/coordinator.hpp"
#include "runtime/lane/lane.hpp"
#include "runtime/store/catalog.hpp"
#include "runtime/store/model/optimizer.hpp"
#include "runtime/store/service/store_service.hpp"
#include "runtime/store/service/worker/access.hpp"
#include "test/fuzz/mutator.hpp"
#include "test/support/cluster.hpp"

namespace gradwire::test {
namespace {

using namespace std::chrono_literals;
using Letter = std::vector<std::byte>;
using Tamper = std::function<void(Letter&)>;
using Completions = std::vector<std::shared_ptr<Completion>>;

constexpr std::size_t kSliceBytes = 256;

class TamperingTransport final : public Transport {
 public:
  TamperingTransport(Transport& real, Tamper tamper) : real_(real), tamper_(std::move(tamper)) {}

  void post(int peer, Letter message) override {
    tamper_(message);
    real_.post(peer, std::move(message));
  }

  [[nodiscard]] int rank() const override { return real_.rank(); }
  [[nodiscard]] int max_tag() const override { return real_.max_tag(); }
  void send(int peer, int tag, ConstBytes bytes, Pending& pending) override {
    real_.send(peer, tag, bytes, pending);
  }
  void receive(int peer, int tag, Bytes room, std::size_t& length, Pending& pending) override {
    real_.receive(peer, tag, room, length, pending);
  }
  void allreduce(Bytes values, DType dtype, ReduceOp op, Pending& pending) override {
    real_.allreduce(values, dtype, op, pending);
  }
  bool poll(const Deliver& deliver) override { return real_.poll(deliver); }
  [[nodiscard]] std::uint64_t messages_from(int peer) const override {
    return real_.messages_from(peer);
  }
  [[nodiscard]] bool flushed() const override { return real_.flushed(); }
  void wake(int peer) override { real_.wake(peer); }

 private:
  Transport& real_;
  Tamper tamper_;
};

TensorView ones(Shape shape) {
  TensorView tensor = allocate(DType::kFloat32, std::move(shape));
  std::ranges::fill(tensor.values<float>(), 1);
  return tensor;
}

/// Ranks on hosts of their own, each with a lane and a store.
class Job {
 public:
  Job(int ranks, StoreOptions options, const Tamper& tamper)
      : network_(ranks, 0, 1ms), members_(own_hosts(ranks)), catalog_(ranks, kSliceBytes) {
    Settings settings;
    settings.pace.slice_bytes = kSliceBytes;
    settings.stall_warning = 400ms;
    settings.timeout = 2s;
    for (const int rank : members_) {
      Coordinator& added = coordinators_.emplace_back(
          transports_.emplace_back(network_.endpoint(rank), tamper), Placement{members_}, settings,
          [](Severity, std::string_view) {});
      lanes_.push_back(added.open_lane(added.reserve_channel(), members_, 0));
      const Channel channel = added.reserve_channel();
      stores_.push_back(std::make_shared<store::StoreService>(added, channel, options));
      added.open(channel, stores_.back());
    }
  }

  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }

  store::KeyPointer add_key(const KeyDescription& description, const Optimizer& optimizer) {
    store::KeyPointer key = catalog_.place({description}).front();
    catalog_.add(key);
    for (const int rank : members_) {
      store::KeyShard key_shard(key, rank);
      std::memset(key_shard.values().row(0), 0, key_shard.values().view().bytes());
      key_shard.reset_state(key_shard.set_optimizer(std::make_shared<Optimizer>(optimizer)));
      if (key_shard.unbounded) key_shard.unbounded->set_limits({.admit_after = 2, .max_rows = 15});
      stores_[rank]->install(std::move(key_shard));
    }
    return key;
  }

  void submit(int rank, const OperationPtr& request) {
    lanes_[rank]->names().claim(request->name);
    start(rank, request, [&] { lanes_[rank]->submit(request); });
  }
  void submit(int rank, store::Transfer transfer) {
    start(rank, transfer.completion, [&] { stores_[rank]->submit({std::move(transfer)}); });
  }
  void submit(int rank, const std::shared_ptr<Message>& message) {
    start(rank, message, [&] { lanes_[rank]->submit(message); });
  }
  [[nodiscard]] gpu::Port& gpu(int rank) { return coordinators_[rank].gpu(); }
  void join(int rank) {
    const auto joined = std::make_shared<Completion>();
    start(rank, joined, [&] { lanes_[rank]->join(joined); });
  }
  [[nodiscard]] Lane& lane(int rank) { return *lanes_[rank]; }
  void collect(int rank, const std::string& prefix) {
    if (coordinators_[rank].failure()) return;
    coordinators_[rank].run(
        now_, [&] { pending_.push_back(lane(rank).collector().collect(prefix, true)); });
  }
  void meet(int rank) {
    if (coordinators_[rank].failure()) return;
    const auto allgather = std::make_shared<store::Allgather>(store::Allgather{"save", "a word"});
    start(rank, allgather->completion, [&] { stores_[rank]->contribute(allgather); });
  }

  void run_for(Duration time) {
    run_until(time, [] { return false; });
  }
  void finish_pending() {
    EXPECT_TRUE(run_until(10s, [&] { return std::ranges::all_of(pending_, &Completion::done); }));
  }

  /// Every rank leaves. Returns whether the job has done without a fatal error.
  bool end() {
    for (Coordinator& coordinator : coordinators_)
      coordinator.run(now_, [&] { coordinator.leave(); });
    run_for(20ms);
    return std::ranges::none_of(coordinators_, [](auto& one) { return bool(one.failure()); });
  }
  [[nodiscard]] bool had_errors() const {
    return std::ranges::any_of(pending_, [](const auto& one) { return bool(one->error()); });
  }

 private:
  void start(int rank, std::shared_ptr<Completion> completion, const std::function<void()>& how) {
    pending_.push_back(std::move(completion));
    coordinators_[rank].run(now_, how);
  }

  bool run_until(Duration limit, const std::function<bool()>& done) {
    Duration tick = 500us;
    for (const TimePoint end = now_ + limit; now_ < end && !done();) {
      now_ += tick;
      try {
        network_.advance(now_);
      } catch (const TransportError&) {  // a message was longer than its receiver expected
        for (Coordinator& coordinator : coordinators_) coordinator.fail(std::current_exception());
      }
      bool moved = false;
      for (Coordinator& coordinator : coordinators_) moved |= coordinator.step(now_);
      tick = moved ? 500us : std::min<Duration>(2 * tick, 20ms);
    }
    return done();
  }

  Network network_;
  std::vector<int> members_;
  store::Catalog catalog_;
  TimePoint now_{};
  std::deque<TamperingTransport> transports_;
  std::deque<Coordinator> coordinators_;
  std::vector<std::shared_ptr<Lane>> lanes_;
  std::vector<std::shared_ptr<store::StoreService>> stores_;
  Completions pending_;
};

// The second step finds its names in the cache, and in the third rank 0 has joined.
void run_collectives(Job& job) {
  const int size = job.size();
  for (int step = 0; step < 3; ++step) {
    if (step == 2) job.join(0);
    for (int rank = step == 2 ? 1 : 0; rank < size; ++rank) {
      const Compression top_k{CodecKind::kTopK, 0.2};
      job.submit(rank, make_allreduce(ones({20, 5}), {.name = "w", .priority = -1}));
      job.submit(rank, make_allreduce(ones({90}), {.name = "c", .compression = top_k}));
      job.submit(rank, make_allgather(ones({rank + 1, 3}), {.name = "g"}));
      job.submit(rank, make_broadcast(ones({7}), 1, size, {}));
      job.submit(rank, make_reduce_scatter(ones({7, 2}), rank, size, {.name = "s"}));
      if (step == 2) {
        job.join(rank);
      } else {
        job.submit(rank, make_alltoall(ones({2 * size, 2}), {}, size, {.name = "a"}));
      }
    }
    job.finish_pending();
  }
}

void run_sends(Job& job) {
  const int size = job.size();
  for (const int elements : {0, 7, 300}) {
    for (int rank = 0; rank < size; ++rank) {
      const auto from = elements == 7 ? std::nullopt : std::optional((rank + size - 1) % size);
      job.submit(rank,
                 make_send(ones({elements}), (rank + 1) % size, size, {.tag = 3}, job.gpu(rank)));
      job.submit(rank, make_recv(ones({elements}), from, size, 3, job.gpu(rank)));
    }
    job.finish_pending();
  }
}

// Every rank saves, twice: the second time a question has to wait for the last rank's commit.
void run_residuals(Job& job) {
  std::string prefix;
  for (int rank = 0; rank < job.size(); ++rank) {
    prefix = job.lane(rank).residuals().open("set");
    job.lane(rank).residuals().load(prefix, {{"a", ones({3})}, {"b", ones({rank + 1})}}, nullptr);
  }
  for (int step = 0; step < 2; ++step) {
    for (int rank = 0; rank < job.size(); ++rank) {
      if (step == 1 && rank == job.size() - 1) job.run_for(10ms);
      job.lane(rank).residuals().commit(prefix, 1);
      job.collect(rank, prefix);
    }
    job.finish_pending();
  }
  for (int rank = 0; rank < job.size(); ++rank) job.lane(rank).collector().close(prefix);
}

// The last rank is late for the second step, so that the others call the roll and ask the shards.
void run_store(Job& job, StoreMode mode) {
  using store::Verb;
  const auto clip_norm = mode == StoreMode::kSync ? std::optional(1.0) : std::nullopt;
  const Optimizer adam = store::resolve({.kind = OptimizerKind::kAdam, .clip_norm = clip_norm});
  const store::KeyPointer dense = job.add_key({"dense", DType::kFloat32, {30, 5}}, adam);
  const store::KeyPointer table = job.add_key({"table", DType::kFloat32, {9, 2}, true}, adam);
  const store::KeyPointer any = job.add_key({"any", DType::kFloat32, {0, 2}, true, true}, adam);
  const std::vector<std::int64_t> ids{1, 8, 3};
  for (const char* codec : {"none", "threshold:0.5", "2bit", "int4"}) {
    const AccessOptions options{.compression = Compression::parse(codec)};
    for (int rank = 0; rank < job.size(); ++rank) {
      if (options.compression->kind == CodecKind::kThreshold && rank == job.size() - 1) {
        job.run_for(500ms);
      }
      job.submit(rank,
                 whole_transfer(*dense, Verb::kPushPull, ones({30, 5}), options, kSliceBytes));
      for (const store::KeyPointer& key : {dense, table, any}) {
        const TensorView rows = ones({3, key->shape[1]});
        job.submit(rank, row_push_transfer(*key, view(ids), rows, {}, kSliceBytes));
        job.submit(rank, row_pull_transfer(*key, view(ids), {}, kSliceBytes).second);
      }
      job.submit(rank, number_transfer(*dense, Verb::kRate));
      job.submit(rank, number_transfer(*dense, Verb::kWaiting));
      job.submit(rank, number_transfer(*any, Verb::kRowCounts));
      job.submit(rank, ids_transfer(*any, std::vector<std::size_t>(job.size(), 2), kSliceBytes));
      for (const Verb verb : {Verb::kOverwrite, Verb::kStage}) {
        job.submit(rank, whole_transfer(*dense, verb, ones({30, 5}), {}, kSliceBytes));
      }
      for (const Verb verb : {Verb::kPreview, Verb::kPushPull}) {
        if (verb == Verb::kPreview && mode != StoreMode::kSync) continue;
        job.submit(rank,
                   whole_transfer(*dense, verb, {}, {.kind = PushKind::kStaged, .keep_sum = true},
                                  kSliceBytes));
      }
      job.submit(rank, whole_transfer(*dense, Verb::kSum, {}, {}, kSliceBytes));
    }
    job.finish_pending();
  }
  for (int rank = 0; rank < job.size(); ++rank) job.meet(rank);
  job.finish_pending();
}

void fuzz_messages(std::uint64_t seeds, StoreOptions options,
                   const std::function<void(Job&)>& run) {
  std::map<int, std::size_t> messages;
  for (const int ranks : {2, 3, 5}) {
    Job undamaged(ranks, options, [&](Letter&) { ++messages[ranks]; });
    run(undamaged);
    ASSERT_TRUE(undamaged.end());
    ASSERT_FALSE(undamaged.had_errors());
  }
  fuzz(seeds, [&](Mutator& mutator) {
    const auto [ranks, count] = mutator.pick(messages);
    std::size_t before_damage = mutator.below(count);
    Job job(ranks, options, [&](Letter& message) {
      if (before_damage-- != 0) return;
      // A message for an unknown channel is dropped unread, so the channel is mostly spared.
      const std::size_t spared = mutator.below(16) == 0 ? 0 : sizeof(Channel);
      const std::string body = mutator.damage_bytes(
          {reinterpret_cast<const char*>(message.data()) + spared, message.size() - spared});
      message.resize(spared + body.size());
      std::ranges::copy(std::as_bytes(std::span(body)), std::span(message).subspan(spared).begin());
      message.shrink_to_fit();  // for a sanitizer to see a read beyond it
    });
    run(job);
    return job.end();
  });
}

TEST(Fuzz, NegotiationMessages) { fuzz_messages(1500, {}, run_collectives); }

TEST(Fuzz, PointToPointMessages) { fuzz_messages(1500, {}, run_sends); }

TEST(Fuzz, ResidualMessages) { fuzz_messages(1500, {}, run_residuals); }

TEST(Fuzz, SyncStoreMessages) {
  fuzz_messages(1000, {}, [](Job& job) { run_store(job, StoreMode::kSync); });
}

TEST(Fuzz, AsyncStoreMessages) {
  fuzz_messages(1000, {StoreMode::kAsync, 1}, [](Job& job) { run_store(job, StoreMode::kAsync); });
}

}  // namespace
}  // namespace gradwire::test
