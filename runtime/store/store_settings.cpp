// KVStore's collective calls that change settings.
#include <fmt/format.h>

#include <map>

#include "runtime/store/collective_call.hpp"
#include "runtime/store/model/optimizer.hpp"
#include "runtime/store/service/worker/access.hpp"

namespace gradwire {

using store::CollectiveCall;
using store::KeyPointer;
using store::KeyShard;
using store::OptimizerPointer;
using store::StoreService;

namespace {

constexpr auto kMayBeOpen = CollectiveCall::Rounds::kMayBeOpen;

/// For the arguments that ranks compare.
std::string list_keys(const std::optional<std::vector<Key>>& keys) {
  if (!keys) return "";
  std::string text = " for";
  for (const Key& key : *keys) text += ", " + to_string(key);
  return text;
}

/// Makes next(key) the own optimizer of each of `keys`, or with none next(null) the store's.
template <class Next>
void change_optimizers(store::Client& client, const std::string& call_name,
                       const std::string& arguments, const std::optional<std::vector<Key>>& keys,
                       Next next) {
  CollectiveCall call(client, call_name);
  store::Catalog& catalog = client.catalog;
  const OptimizerPointer for_all = keys ? nullptr : next(nullptr);
  std::map<std::size_t, OptimizerPointer> by_id;
  for (const KeyPointer& key : catalog.keys(keys)) {
    if (keys || !catalog.chosen_optimizer(key.get()))
      by_id[key->id] = keys ? next(key.get()) : for_all;
  }
  call.agree_and_settle(arguments + list_keys(keys), kMayBeOpen);

  std::vector<KeyShard> key_shards = call.key_shards();
  std::erase_if(key_shards, [&](const KeyShard& each) { return !by_id.contains(each.info->id); });
  std::vector<std::size_t> kept;
  call.together([&] {
    for (KeyShard& each : key_shards) kept.push_back(each.set_optimizer(by_id.at(each.info->id)));
  });
  call.together([&] {
    for (std::size_t i = 0; i < key_shards.size(); ++i) {
      KeyShard& key_shard = key_shards[i];
      key_shard.reset_state(kept[i]);
      if (keys) catalog.set_optimizer(key_shard.info.get(), key_shard.optimizer);
    }
    client.install(std::move(key_shards));
    if (!keys) catalog.set_optimizer(nullptr, for_all);
  });
}

}  // namespace

void KVStore::set_optimizer(const Optimizer& optimizer,
                            const std::optional<std::vector<Key>>& keys) {
  const auto resolved = std::make_shared<const Optimizer>(store::resolve(optimizer));
  client_->require_supported(*resolved);
  change_optimizers(*client_, "set_optimizer", to_string(*resolved), keys,
                    [&](const store::KeyInfo* key) {
                      if (key != nullptr) store::require_updatable(*key, *resolved);
                      return OptimizerPointer(resolved);
                    });
}

void KVStore::set_learning_rate(double lr, const std::optional<std::vector<Key>>& keys) {
  store::require_non_negative("the learning rate", lr);
  const store::Catalog& catalog = client_->catalog;
  const auto at_new_rate = [&](const store::KeyInfo* key) {
    const auto old = key != nullptr ? catalog.optimizer(*key) : catalog.chosen_optimizer(nullptr);
    if (!old) {
      throw StateError(
          "set_learning_rate needs an optimizer: call set_optimizer first, or name the keys that "
          "have their own");
    }
    Optimizer changed = *old;
    changed.lr = lr;
    return std::make_shared<const Optimizer>(std::move(changed));
  };
  change_optimizers(*client_, "set_learning_rate", fmt::format("{}", lr), keys, at_new_rate);
}

void KVStore::set_row_limits(const Key& key, const RowLimits& limits) {
  const KeyPointer table = client_->catalog.at(key);
  store::validate(*table, limits);
  CollectiveCall call(*client_, "set_row_limits");
  call.agree_and_settle(fmt::format("{}, {}", to_string(key), store::to_string(limits)),
                        kMayBeOpen);
  const auto rows = call.key_shards()[table->id].unbounded;
  // Only the sorting can fail, and it changes no result.
  call.together([&] { rows->prepare_for(limits); });
  call.together([&] { rows->set_limits(limits); });
}

RowLimits KVStore::row_limits(const Key& key) {
  const KeyPointer table = client_->catalog.at(key);
  const std::scoped_lock unchanging(client_->collective_mutex);
  RowLimits limits;
  client_->with_service([&](StoreService& service) {
    if (table->unbounded) limits = service.server().key_shard(table->id).unbounded->limits();
  });
  return limits;
}

void KVStore::set_multipliers(const std::vector<Key>& keys, Multipliers multipliers) {
  store::require_non_negative("the multiplier of lr", multipliers.lr);
  store::require_non_negative("the multiplier of weight_decay", multipliers.weight_decay);
  const auto arguments = fmt::format("lr={}, weight_decay={}{}", multipliers.lr,
                                     multipliers.weight_decay, list_keys(keys));
  const std::vector<KeyPointer> found = client_->catalog.keys(keys);
  CollectiveCall call(*client_, "set_multipliers");
  call.agree_and_settle(arguments, kMayBeOpen);
  call.together([&] {
    client_->with_service([&](StoreService& service) {
      for (const KeyPointer& key : found) {
        KeyShard key_shard = service.server().key_shard(key->id);
        key_shard.multipliers = multipliers;
        service.install(std::move(key_shard));
      }
    });
  });
}

void KVStore::set_gradient_compression(const Compression& compression,
                                       const std::optional<std::vector<Key>>& keys) {
  validate(compression);
  std::optional<std::vector<KeyPointer>> found;
  if (keys) {
    found = client_->catalog.keys(keys);
    for (const KeyPointer& key : *found) {
      if (compression.enabled()) require_compressible(*key);
    }
  }
  // Each push carries its codec, so the shards need not know.
  CollectiveCall call(*client_, "set_gradient_compression");
  call.agree(to_string(compression) + list_keys(keys));
  client_->catalog.set_compression(compression, found);
}

}  // namespace gradwire
