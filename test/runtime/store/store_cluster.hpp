// Runs the production StoreService of several ranks in one thread. A seed decides which rank steps
// next and how long each message takes, so a failure replays.
#pragma once

#include <deque>
#include <random>
#include <vector>

#include "runtime/store/model/optimizer.hpp"
#include "runtime/store/service/access.hpp"
#include "runtime/store/service/store_service.hpp"

namespace gradwire::store {

using Pending = std::shared_ptr<Completion>;

inline TensorView tensor_of(const std::vector<float>& values, Shape shape) {
  TensorView tensor = allocate(DType::kFloat32, std::move(shape));
  std::copy(values.begin(), values.end(), tensor.values<float>().begin());
  return tensor;
}

inline std::vector<float> result_of(const Pending& pending) {
  if (!pending->done()) throw std::logic_error("the operation has not ended");
  if (pending->error()) std::rethrow_exception(pending->error());
  const auto values = pending->result.values<float>();
  return {values.begin(), values.end()};
}

class StoreCluster {
 public:
  struct Rank final : ServiceHost {
    Rank(StoreCluster& owner, int number, StoreOptions options)
        : cluster(owner), id(number), inboxes(owner.size_), service(*this, 0, options) {}

    [[nodiscard]] int rank() const override { return id; }
    [[nodiscard]] JobShape shape() const override { return {cluster.size_, cluster.size_}; }
    [[nodiscard]] bool shares_host(int peer) const override { return peer == id; }
    [[nodiscard]] PaceSettings pace_settings() const override { return cluster.pace_; }
    [[nodiscard]] Policy policy() const override { return Policy::kPriority; }
    [[nodiscard]] TimePoint now() const override { return cluster.now_; }
    Stats& stats() override { return counters; }
    void post(int peer, WireWriter message) override {
      if (peer != id) counters.bytes_sent += message.bytes().size();
      cluster[peer].inboxes[id].push_back(message.take());
    }
    void finish(Completion& completion, std::exception_ptr error) override {
      for (const auto& callback : completion.finish(error)) callback(error);
    }

    StoreCluster& cluster;
    int id;
    Stats counters{};
    bool stopped = false;
    /// By source.
    std::vector<std::deque<std::vector<std::byte>>> inboxes;
    StoreService service;
  };

  StoreCluster(int size, std::uint64_t seed, StoreOptions options = {}, PaceSettings pace = {})
      : size_(size), pace_(pace), random_(seed) {
    for (int rank = 0; rank < size; ++rank) ranks_.emplace_back(*this, rank, options);
  }

  Rank& operator[](int rank) { return ranks_[rank]; }

  /// Before any key.
  void set_optimizer(const Optimizer& optimizer) {
    optimizer_ = resolve(optimizer);
    for (Rank& rank : ranks_) rank.service.server().set_optimizer(optimizer_);
  }

  /// A float32 key of zeros.
  const KeyInfo& add_key(const Key& name, const Shape& shape, bool table = false) {
    const std::size_t id = keys_.size();
    const Layout layout = table ? Layout::table(shape[0], shape[1], size_)
                                : Layout::dense(element_count(shape), size_,
                                                static_cast<int>(id) % size_, fragment_bytes() / 4);
    keys_.push_back(
        std::make_shared<KeyInfo>(KeyInfo{{name, DType::kFloat32, shape, table}, id, layout}));
    for (Rank& rank : ranks_) {
      Holding holding(keys_.back(), rank.id);
      std::memset(holding.values.data, 0, holding.values.bytes());
      holding.allocate_state(optimizer_);
      if (optimizer_) holding.reset_state(*optimizer_);
      rank.service.install(std::move(holding));
    }
    return *keys_.back();
  }

  [[nodiscard]] std::size_t fragment_bytes() const { return store::fragment_bytes(pace_, size_); }
  [[nodiscard]] Transfer whole(const KeyInfo& key, Verb verb, const std::vector<float>& gradient,
                               const AccessOptions& options = {}) const {
    return whole_transfer(key, verb, writes(verb) ? tensor_of(gradient, key.shape) : TensorView{},
                          options, fragment_bytes());
  }
  Pending submit(int rank, Transfer transfer) {
    Pending pending = transfer.completion;
    ranks_[rank].service.submit({std::move(transfer)});
    return pending;
  }
  Pending push(int rank, const KeyInfo& key, const std::vector<float>& gradient) {
    return submit(rank, whole(key, Verb::kPush, gradient));
  }
  Pending pull(int rank, const KeyInfo& key) { return submit(rank, whole(key, Verb::kPull, {})); }

  /// One rank takes some of its messages, and steps.
  void tick() { step(ranks_[random_() % size_], 2); }

  /// Runs until nothing moves.
  void settle() {
    for (bool moved = true; moved;) {
      for (int i = 0; i < 4 * size_; ++i) tick();
      moved = false;
      for (Rank& rank : ranks_) moved = step(rank, 0) || moved;
    }
  }
  void pass(Duration time) { now_ += time; }

 private:
  /// A message is delayed with a chance of `odds` to one. Returns whether anything happened.
  bool step(Rank& rank, unsigned odds) {
    if (rank.stopped) return false;
    now_ += std::chrono::microseconds(10);
    bool moved = false;
    for (int source = 0; source < size_; ++source) {
      for (auto& inbox = rank.inboxes[source]; !inbox.empty() && random_() % (odds + 1) == 0;) {
        std::vector<std::byte> message = std::move(inbox.front());
        inbox.pop_front();
        rank.service.on_message(source, std::span(message).subspan(sizeof(Channel)));
        std::fill(message.begin(), message.end(), std::byte{0xff});  // it lasts only for the call
        moved = true;
      }
    }
    return rank.service.step() || moved;
  }

  int size_;
  PaceSettings pace_;
  std::mt19937_64 random_;
  TimePoint now_{};
  std::deque<Rank> ranks_;
  std::vector<std::shared_ptr<const KeyInfo>> keys_;
  std::optional<Optimizer> optimizer_;
};

}  // namespace gradwire::store
