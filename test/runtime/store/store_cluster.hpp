// A store on every rank of a simulated job, each rank on a host of its own.
#pragma once

#include <vector>

#include "runtime/store/model/optimizer.hpp"
#include "runtime/store/service/store_service.hpp"
#include "runtime/store/service/worker/access.hpp"
#include "test/support/cluster.hpp"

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

class StoreCluster : public test::Cluster {
 public:
  StoreCluster(int ranks, unsigned seed, StoreOptions options = {}, const Settings& settings = {})
      : Cluster(test::own_hosts(ranks), settings, seed),
        fragment_bytes_(store::fragment_bytes(settings.pace, false, ranks)) {
    open_stores(options);
  }
  /// For timing.
  StoreCluster(int ranks, const test::LinkModel& model)
      : Cluster(test::own_hosts(ranks), {}, model),
        fragment_bytes_(store::fragment_bytes({}, false, ranks)) {
    open_stores({});
  }

  StoreService& operator[](int rank) { return *services_[rank]; }
  std::uint64_t bytes_sent(int rank) { return coordinator(rank).stats().bytes_sent; }

  /// Before any key.
  void set_optimizer(const Optimizer& optimizer) {
    optimizer_ = std::make_shared<const Optimizer>(resolve(optimizer));
  }

  /// A float32 key of zeros.
  const KeyInfo& add_key(const Key& name, const Shape& shape, bool table = false) {
    const std::size_t id = keys_.size();
    const Layout layout = table
                              ? Layout::table(shape[0], shape[1], size())
                              : Layout::dense(element_count(shape), size(),
                                              static_cast<int>(id) % size(), fragment_bytes() / 4);
    return install({{name, DType::kFloat32, shape, table}, id, layout}, {});
  }
  const KeyInfo& add_unbounded(const Key& name, std::int64_t width, const RowLimits& limits) {
    return install({{name, DType::kFloat32, {0, width}, true, true},
                    keys_.size(),
                    Layout::table(0, width, size())},
                   limits);
  }

  [[nodiscard]] std::size_t fragment_bytes() const { return fragment_bytes_; }
  [[nodiscard]] Transfer whole(const KeyInfo& key, Verb verb, const std::vector<float>& gradient,
                               const AccessOptions& options = {}) const {
    return whole_transfer(key, verb, writes(verb) ? tensor_of(gradient, key.shape) : TensorView{},
                          options, fragment_bytes());
  }
  Pending submit(int rank, Transfer transfer) {
    Pending pending = transfer.completion;
    std::vector<Transfer> call{std::move(transfer)};
    run(rank, [&] { services_[rank]->submit(std::move(call)); });
    return pending;
  }
  Pending push(int rank, const KeyInfo& key, const std::vector<float>& gradient) {
    return submit(rank, whole(key, Verb::kPush, gradient));
  }
  Pending pull(int rank, const KeyInfo& key) { return submit(rank, whole(key, Verb::kPull, {})); }

 private:
  const KeyInfo& install(KeyInfo info, const RowLimits& limits) {
    keys_.push_back(std::make_shared<KeyInfo>(std::move(info)));
    for (int rank = 0; rank < size(); ++rank) {
      KeyShard key_shard(keys_.back(), rank);
      std::memset(key_shard.values().row(0), 0, key_shard.values().view().bytes());
      key_shard.reset_state(key_shard.set_optimizer(optimizer_));
      if (key_shard.unbounded) key_shard.unbounded->set_limits(limits);
      services_[rank]->install(std::move(key_shard));
    }
    return *keys_.back();
  }

  void open_stores(StoreOptions options) {
    for (int rank = 0; rank < size(); ++rank) {
      const Channel channel = coordinator(rank).reserve_channel();
      services_.push_back(std::make_shared<StoreService>(coordinator(rank), channel, options));
      coordinator(rank).open(channel, services_.back());
    }
  }

  std::size_t fragment_bytes_;
  std::vector<std::shared_ptr<StoreService>> services_;
  std::vector<std::shared_ptr<const KeyInfo>> keys_;
  OptimizerPointer optimizer_;
};

}  // namespace gradwire::store
