// KVStore's collective calls that make keys and change settings.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "gradwire/limits.hpp"
#include "runtime/store/checkpoint/manifest.hpp"
#include "runtime/store/collective_call.hpp"
#include "runtime/store/model/optimizer.hpp"
#include "runtime/store/model/row_init.hpp"
#include "runtime/store/service/access.hpp"
#include "runtime/store/service/device_leg.hpp"

namespace gradwire {

using store::CollectiveCall;
using store::KeyPointer;
using store::KeyShard;
using store::StoreService;

namespace {

constexpr auto kMayBeOpen = CollectiveCall::Rounds::kMayBeOpen;

KeyPointer place_new_key(const store::Catalog& catalog, const KeyDescription& key) {
  const auto* name = std::get_if<std::string>(&key.key.name);
  if (name != nullptr && (name->size() > kMaxNameBytes || !store::fits_manifest(*name))) {
    throw InvalidArgument(fmt::format("a key must be UTF-8 of at most {} bytes", kMaxNameBytes));
  }
  if (catalog.find(key.key)) {
    throw InvalidArgument(fmt::format("the store already has the key {}", to_string(key.key)));
  }
  if (key.dtype == DType::kBool || (key.table && !is_floating(key.dtype))) {
    throw InvalidArgument(fmt::format("{} cannot be {}", to_string(key.key), store::describe(key)));
  }
  std::uint64_t anything = 0;
  validate(TensorView{.data = &anything, .shape = key.shape});
  return catalog.place({key}).front();
}

/// Puts the key on every shard, with the values that `fill` and then `send` give it, or on none.
template <class Fill, class Send>
void make_key(store::Client& client, CollectiveCall& call, const KeyPointer& key, Fill fill,
              Send send) {
  try {
    call.together([&] {
      KeyShard key_shard(key, client.rank);
      const std::optional<Optimizer> optimizer = client.catalog.optimizer();
      key_shard.allocate_state(optimizer);
      if (optimizer) key_shard.reset_state(*optimizer);
      fill(key_shard.values);
      client.with_service([&](StoreService& service) { service.install(std::move(key_shard)); });
    });
  } catch (const InvalidArgument&) {
    client.with_service([&](StoreService& service) { service.truncate(key->id); });
    throw;
  }
  send();
  client.catalog.add(key);
}

std::vector<KeyPointer> find_keys(const store::Catalog& catalog, const std::vector<Key>& keys,
                                  std::string& arguments) {
  std::vector<KeyPointer> found;
  for (const Key& key : keys) {
    found.push_back(catalog.at(key));
    arguments += ", " + to_string(key);
  }
  return found;
}

}  // namespace

TensorView draw_row(std::int64_t row, std::int64_t width, const TableOptions& options) {
  if (row < 0 || width < 0 || !is_floating(options.dtype)) {
    throw InvalidArgument(
        fmt::format("no {} table of width {} has a row {}", to_string(options.dtype), width, row));
  }
  const TensorView drawn = allocate(store::master_type(options.dtype), {width});
  store::RowInitializer(options.init, options.seed)
      .fill({.first = static_cast<std::size_t>(row), .count = 1}, width, drawn.dtype,
            store::address(drawn));
  TensorView values = allocate(options.dtype, {width});
  store::convert(drawn.dtype, store::address(drawn), values.dtype, store::address(values), width);
  return values;
}

void KVStore::init(const Key& key, const TensorView& value) {
  validate(value);
  const TensorView on_host = store::fetch(value, client_->gpu());
  CollectiveCall call(*client_, "init");
  const KeyPointer info = place_new_key(client_->catalog, {key, value.dtype, value.shape});
  call.agree(fmt::format("{}, {}", to_string(key), describe(*info)));

  const auto send = [&] {
    if (client_->rank == 0) {
      std::vector<store::Transfer> transfers;
      transfers.push_back(whole_transfer(*info, store::Verb::kAssign, on_host, {},
                                         client_->catalog.fragment_bytes()));
      const auto assigned = transfers.front().completion;
      client_->with_service(
          [&](StoreService& service) { service.worker().submit(std::move(transfers), false); });
      call.wait(assigned);
    }
    call.together([] {});
  };
  make_key(
      *client_, call, info, [](const TensorView&) {}, send);
}

void KVStore::init_rows(const Key& key, std::int64_t rows, std::int64_t width,
                        const TableOptions& options) {
  const store::RowInitializer initializer(options.init, options.seed);
  const std::optional<std::int64_t> zero_row = options.zero_row;
  if (zero_row && (*zero_row < 0 || *zero_row >= rows)) {
    throw InvalidArgument(fmt::format("the row {} is out of range for {} rows", *zero_row, rows));
  }
  CollectiveCall call(*client_, "init_rows");
  const KeyPointer info =
      place_new_key(client_->catalog, {key, options.dtype, {rows, width}, true});
  call.agree(fmt::format("{}, {}, {}{}", to_string(key), describe(*info), initializer.describe(),
                         zero_row ? fmt::format(", zeros in row {}", *zero_row) : ""));

  const auto fill = [&](const TensorView& values) {
    initializer.fill(info->layout.part(client_->rank), width, values.dtype, store::address(values));
    if (zero_row && *zero_row % client_->size == client_->rank) {
      std::fill_n(store::address(values, *zero_row / client_->size * width),
                  width * size_of(values.dtype), std::byte{});
    }
  };
  make_key(*client_, call, info, fill, [] {});
}

void KVStore::set_optimizer(const Optimizer& optimizer) {
  const Optimizer resolved = store::resolve(optimizer);
  client_->require_supported(resolved);
  CollectiveCall call(*client_, "set_optimizer");
  call.agree_and_settle(to_string(resolved), kMayBeOpen);

  const std::optional<Optimizer> previous = client_->catalog.optimizer();
  std::vector<KeyShard> key_shards = call.key_shards();
  call.together([&] {
    for (KeyShard& key_shard : key_shards) key_shard.allocate_state(resolved);
  });
  call.together([&] {
    for (KeyShard& key_shard : key_shards) {
      key_shard.reset_state(resolved, store::state_arrays_kept(previous, resolved));
    }
    client_->install(std::move(key_shards), resolved);
  });
}

void KVStore::set_learning_rate(double lr) {
  store::require_non_negative("the learning rate", lr);
  CollectiveCall call(*client_, "set_learning_rate");
  std::optional<Optimizer> optimizer = client_->catalog.optimizer();
  if (!optimizer)
    throw StateError("set_learning_rate needs an optimizer: call set_optimizer first");
  optimizer->lr = lr;
  call.agree_and_settle(fmt::format("{}", lr), kMayBeOpen);
  call.together([&] { client_->install({}, optimizer); });
}

void KVStore::set_multipliers(const std::vector<Key>& keys, Multipliers multipliers) {
  store::require_non_negative("the multiplier of lr", multipliers.lr);
  store::require_non_negative("the multiplier of weight_decay", multipliers.weight_decay);
  auto arguments = fmt::format("lr={}, weight_decay={}", multipliers.lr, multipliers.weight_decay);
  const std::vector<KeyPointer> found = find_keys(client_->catalog, keys, arguments);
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
  std::string arguments = to_string(compression);
  std::optional<std::vector<KeyPointer>> found;
  if (keys) {
    found = find_keys(client_->catalog, *keys, arguments += " for");
    for (const KeyPointer& key : *found) {
      if (compression.enabled()) require_compressible(*key);
    }
  }
  // Each push carries its codec, so the shards need not know.
  CollectiveCall call(*client_, "set_gradient_compression");
  call.agree(arguments);
  client_->catalog.set_compression(compression, found);
}

}  // namespace gradwire
