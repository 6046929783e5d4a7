// KVStore's collective calls that make keys.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "gradwire/limits.hpp"
#include "runtime/store/checkpoint/manifest.hpp"
#include "runtime/store/collective_call.hpp"
#include "runtime/store/service/worker/access.hpp"
#include "runtime/store/service/worker/device_leg.hpp"

namespace gradwire {

using store::CollectiveCall;
using store::KeyPointer;
using store::KeyShard;
using store::StoreService;

namespace {

KeyPointer place_new_key(const store::Catalog& catalog, const KeyDescription& key) {
  const auto* name = std::get_if<std::string>(&key.key.name);
  if (name != nullptr && (name->size() > kMaxNameBytes || !store::fits_manifest(*name))) {
    throw InvalidArgument(fmt::format("a key must be UTF-8 of at most {} bytes", kMaxNameBytes));
  }
  if (catalog.find(key.key)) {
    throw InvalidArgument(fmt::format("the store already has the key {}", to_string(key.key)));
  }
  if (key.dtype == DType::kBool || (key.table && !is_floating(key.dtype)) ||
      (key.unbounded && key.shape[1] < 1)) {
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
      try {
        KeyShard key_shard(key, client.rank);
        fill(key_shard);
        key_shard.reset_state(key_shard.set_optimizer(client.catalog.chosen_optimizer(nullptr)));
        client.install({std::move(key_shard)});
      } catch (const std::bad_alloc&) {
        throw InvalidArgument(
            fmt::format("there is not enough memory for {}", to_string(key->key)));
      }
    });
  } catch (const InvalidArgument&) {
    client.with_service([&](StoreService& service) { service.truncate(key->id); });
    throw;
  }
  send();
  client.catalog.add(key);
}

/// A table's pretrained rows. Every rank has them all and takes its own, so none travel.
class Pretrained {
 public:
  Pretrained(const store::KeyInfo& table, const TableOptions& options, gpu::Port& gpu) {
    if (options.weight_ids) ids_ = store::read_ids(table, store::fetch(*options.weight_ids, gpu));
    if (!options.weight) {
      if (options.weight_ids) refuse(table, "weight_ids go with a weight");
      return;
    }
    validate(*options.weight);
    weight_ = store::fetch(*options.weight, gpu);
    const std::int64_t given = weight_.shape.empty() ? 0 : weight_.shape.front();
    const std::int64_t unnamed = table.unbounded ? given : table.shape[0];
    const Shape shape{options.weight_ids ? std::ssize(ids_) : unnamed, table.shape[1]};
    if (weight_.dtype != table.dtype || weight_.shape != shape) {
      refuse(table, fmt::format("the weight must be {} of shape {}, not {} of shape {}",
                                to_string(table.dtype), to_string(shape), to_string(weight_.dtype),
                                to_string(weight_.shape)));
    }
    if (given > options.limits.max_rows.value_or(INT64_MAX)) {
      refuse(table, fmt::format("the weight's {} rows are more than max_rows", given));
    }
    if (!weight_.is_contiguous()) {
      const TensorView strided = std::exchange(weight_, allocate(weight_.dtype, shape));
      copy(strided, weight_);
    }
    rows_ = given;
  }

  /// Tells two ranks' apart.
  [[nodiscard]] std::string describe() const {
    if (rows_ == 0) return "";
    store::Fingerprint fingerprint;
    fingerprint.add(std::as_bytes(std::span(ids_)));
    fingerprint.add({store::address(weight_), weight_.bytes()});
    return fmt::format(", a weight with the checksum {:08x}", fingerprint.crc32);
  }

  void fill(const KeyShard& key_shard, std::size_t rank) const {
    const store::KeyInfo& table = *key_shard.info;
    const store::Column& values = key_shard.values();
    const std::size_t ranks = table.layout.ranks();
    const std::size_t width = table.row_width();
    std::vector<bool> is_filled(values.rows());
    for (std::int64_t row = 0; row < rows_; ++row) {
      const std::int64_t id = ids_.empty() ? row : ids_[row];
      if (store::shard_of(table, id) != rank) continue;
      const std::size_t index =
          table.unbounded ? key_shard.unbounded->held.insert(id, 0, key_shard.columns) : id / ranks;
      is_filled.resize(values.rows());
      if (is_filled[index]) refuse(table, fmt::format("weight_ids has {} twice", id));
      is_filled[index] = true;
      store::convert(table.dtype, store::address(weight_, row * width), values.dtype(),
                     values.row(index), width);
    }
  }

 private:
  [[noreturn]] static void refuse(const store::KeyInfo& table, std::string_view complaint) {
    throw InvalidArgument(fmt::format("the table {}: {}", to_string(table.key), complaint));
  }

  TensorView weight_;
  std::int64_t rows_ = 0;
  /// Empty for 0, 1, 2, and so on.
  std::vector<std::int64_t> ids_;
};

}  // namespace

TensorView draw_row(std::int64_t row, std::int64_t width, const TableOptions& options) {
  if (width < 0 || !is_floating(options.dtype)) {
    throw InvalidArgument(
        fmt::format("no {} table of width {} has a row {}", to_string(options.dtype), width, row));
  }
  const TensorView drawn = allocate(store::master_type(options.dtype), {width});
  store::RowInitializer(options.init, options.seed)
      .fill(row, width, drawn.dtype, store::address(drawn));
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
          [&](StoreService& service) { service.worker().submit(std::move(transfers)); });
      call.wait(assigned);
    }
    call.together([] {});
  };
  make_key(
      *client_, call, info, [](const KeyShard&) {}, send);
}

void KVStore::init_rows(const Key& key, std::optional<std::int64_t> rows, std::int64_t width,
                        const TableOptions& options) {
  const std::optional<std::int64_t> zero_row = options.zero_row;
  const store::RowInitializer initializer(options.init, options.seed, zero_row);
  if (rows && zero_row && (*zero_row < 0 || *zero_row >= *rows)) {
    throw InvalidArgument(fmt::format("the row {} is out of range for {} rows", *zero_row, *rows));
  }
  const KeyDescription description{key, options.dtype, {rows.value_or(0), width}, true, !rows};
  if (options.limits != RowLimits{}) store::validate(description, options.limits);
  CollectiveCall call(*client_, "init_rows");
  const KeyPointer info = place_new_key(client_->catalog, description);
  const Pretrained pretrained(*info, options, client_->gpu());
  call.agree(fmt::format("{}, {}, {}{}{}", to_string(key), describe(*info), initializer.describe(),
                         rows ? "" : ", " + store::to_string(options.limits),
                         pretrained.describe()));

  const auto fill = [&](const KeyShard& key_shard) {
    const store::Column& values = key_shard.values();
    const bool is_given_whole = options.weight && !options.weight_ids;
    for (std::size_t index = 0; index < values.rows() && !is_given_whole; ++index) {
      initializer.fill(static_cast<std::int64_t>(index) * client_->size + client_->rank, width,
                       values.dtype(), values.row(index));
    }
    pretrained.fill(key_shard, client_->rank);
    if (!key_shard.unbounded) return;
    key_shard.unbounded->initializer = initializer;
    key_shard.unbounded->set_limits(options.limits);
  };
  make_key(*client_, call, info, fill, [] {});
}

}  // namespace gradwire
