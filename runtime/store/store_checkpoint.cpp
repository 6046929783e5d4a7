// KVStore's save and load: which rank does what, and when. checkpoint/ handles the files.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <set>

#include "common/text.hpp"
#include "runtime/store/checkpoint/reader.hpp"
#include "runtime/store/checkpoint/writer.hpp"
#include "runtime/store/collective_call.hpp"
#include "runtime/store/model/optimizer.hpp"

namespace gradwire {

using store::CollectiveCall;
using store::KeyPointer;
using store::KeyShard;
using store::KeySnapshot;
using store::Manifest;
using store::OptimizerPointer;
using store::StoreService;

namespace {

constexpr auto kMustBeWhole = CollectiveCall::Rounds::kMustBeWhole;

void check_folder(const std::string& folder) {
  if (folder.empty()) throw InvalidArgument("a checkpoint needs the name of a folder");
  check_path(folder);
}

/// What the manifest needs from one shard: its file, and the progress of the keys that it holds.
std::string write_report(const store::Fingerprint& file, const std::vector<KeySnapshot>& keys) {
  WireWriter writer;
  writer.number(file.bytes);
  writer.number(file.crc32);
  for (const KeySnapshot& key : keys) {
    if (key.key_shard.progress.empty()) continue;
    const auto [rounds, pushes, updates] = key.key_shard.progress.front();
    writer.number(key.key_shard.info->id);
    for (const std::int64_t count : {rounds, pushes, updates}) writer.signed_number(count);
    writer.signed_number(key.key_shard.unbounded ? key.key_shard.unbounded->evicted : 0);
  }
  return store::as_text(writer);
}

void read_report(const std::string& report, Manifest& manifest) {
  WireReader reader = store::reader_of(report);
  manifest.shards.push_back({reader.number(), static_cast<std::uint32_t>(reader.number())});
  while (!reader.rest().empty()) {
    store::SavedKey& key = manifest.keys.at(reader.number());
    key.progress = {reader.signed_number(), reader.signed_number(), reader.signed_number()};
    key.evicted += reader.signed_number();
  }
}

/// A key shard for each of the manifest's keys, in its order. Those of keys that the store has
/// already share their arrays, so loading takes no second copy of a table.
std::vector<KeySnapshot> key_shards_for(const Manifest& manifest, const store::Client& client,
                                        const std::vector<KeyShard>& existing) {
  std::vector<KeyDescription> missing;
  for (const store::SavedKey& saved : manifest.keys) {
    const KeyDescription& wanted = saved.description;
    const KeyPointer key = client.catalog.find(wanted.key);
    if (!key) {
      missing.push_back(wanted);
    } else if (describe(*key) != store::describe(wanted)) {
      throw CheckpointError(fmt::format("{} is {} in the checkpoint, but {} in the store",
                                        to_string(wanted.key), store::describe(wanted),
                                        describe(*key)));
    }
  }
  const std::vector<KeyPointer> placed = client.catalog.place(missing);
  auto next = placed.begin();
  std::vector<KeySnapshot> keys;
  for (const store::SavedKey& saved : manifest.keys) {
    const KeyPointer key = client.catalog.find(saved.description.key);
    keys.push_back({key ? existing[key->id] : KeyShard(*next++, client.rank)});
  }
  return keys;
}

void require_every_key(const Manifest& manifest, const std::vector<KeyDescription>& keys,
                       const std::string& folder) {
  const std::string missing = store::name_unmatched(keys, manifest.descriptions());
  if (missing.empty()) return;
  const std::string instead = store::name_unmatched(manifest.descriptions(), keys);
  throw CheckpointError(fmt::format(
      "the checkpoint in {} lacks the store's {}{}: give the keys the names that were saved, or "
      "turn strict off to leave them as they are",
      folder, missing, instead.empty() ? "" : ", and has " + instead));
}

/// A choice that the saving store never made leaves this store's own in force.
void restore_codecs(const Manifest& manifest, store::Catalog& catalog) {
  std::map<Key, Compression> by_name;
  for (const KeyPointer& key : catalog.keys()) {
    if (const auto own = catalog.chosen_compression(key.get())) by_name.emplace(key->key, *own);
  }
  for (const store::SavedKey& saved : manifest.keys) {
    if (manifest.compression) by_name.erase(saved.description.key);
    if (saved.compression) by_name.insert_or_assign(saved.description.key, *saved.compression);
  }
  if (manifest.compression) catalog.set_compression(*manifest.compression, std::nullopt);
  for (const auto& [key, codec] : by_name)
    catalog.set_compression(codec, std::vector{catalog.at(key)});
}

/// What a load installs. A choice that the saving store never made leaves this store's in force.
struct Restoration {
  Restoration(const Manifest& manifest, const store::Client& client, std::vector<KeyShard> existing)
      : loaded(key_shards_for(manifest, client, existing)), others(std::move(existing)) {
    const store::Catalog& catalog = client.catalog;
    for_all = manifest.optimizer ? manifest.optimizer : catalog.chosen_optimizer(nullptr);
    if (for_all) client.require_supported(*for_all);
    std::set<std::size_t> saved_ids;
    for (std::size_t n = 0; n < loaded.size(); ++n) {
      KeyShard& key_shard = loaded[n].key_shard;
      const store::SavedKey& saved = manifest.keys[n];
      saved_ids.insert(key_shard.info->id);
      own.push_back(manifest.optimizer_of(saved) ? saved.optimizer
                                                 : catalog.chosen_optimizer(key_shard.info.get()));
      if (own.back()) client.require_supported(*own.back());
      key_shard.set_optimizer(own.back() ? own.back() : for_all);
    }
    std::erase_if(others, [&](const KeyShard& each) {
      return saved_ids.contains(each.info->id) || catalog.chosen_optimizer(each.info.get());
    });
    for (KeyShard& key_shard : others) kept.push_back(key_shard.set_optimizer(for_all));
  }

  void install(const store::CheckpointReader& reader, store::Client& client) {
    reader.restore(loaded);
    for (std::size_t i = 0; i < others.size(); ++i) others[i].reset_state(kept[i]);
    for (std::size_t n = 0; n < loaded.size(); ++n) {
      KeyShard& key_shard = loaded[n].key_shard;
      if (!reader.manifest().optimizer_of(reader.manifest().keys[n])) key_shard.reset_state();
      client.catalog.set_optimizer(key_shard.info.get(), own[n]);
      others.push_back(key_shard);
    }
    client.install(std::move(others));
    client.catalog.set_optimizer(nullptr, for_all);
    client.with_service([&](StoreService& service) {
      for (KeySnapshot& key : loaded)
        service.worker().residual(key.key_shard.info->id) = key.residual;
    });
  }

  OptimizerPointer for_all;
  /// The manifest's keys, and the optimizer that each has of its own.
  std::vector<KeySnapshot> loaded;
  std::vector<OptimizerPointer> own;
  /// The keys that it lacks and that follow the store's optimizer, and the state that each keeps.
  std::vector<KeyShard> others;
  std::vector<std::size_t> kept;
};

/// What a save writes. The manifest still lacks what only the other shards know.
struct Snapshot {
  Manifest manifest;
  std::vector<KeySnapshot> keys;

  [[nodiscard]] std::string write_own_shard(const std::string& folder, int rank) const {
    const auto path = store::shard_path(folder, manifest.generation, rank);
    return write_report(write_shard(path, keys), keys);
  }
};

Snapshot take_snapshot(CollectiveCall& call, store::Client& client) {
  // A checkpoint would pass for whole, though it lacks a round whose loss nobody has been told of.
  call.together([&] {
    std::exception_ptr error;
    client.with_service(
        [&](StoreService& service) { error = service.worker().take_unreported_error(); });
    if (error) std::rethrow_exception(error);
  });
  Snapshot snapshot{{.optimizer = client.catalog.chosen_optimizer(nullptr),
                     .compression = client.catalog.chosen_compression(nullptr)},
                    {}};
  for (KeyShard& key_shard : call.key_shards()) {
    const store::KeyInfo& key = *key_shard.info;
    snapshot.manifest.keys.push_back({key,
                                      key_shard.multipliers,
                                      {},
                                      saved_parts(key.layout),
                                      client.catalog.chosen_compression(&key),
                                      client.catalog.chosen_optimizer(&key)});
    if (key_shard.unbounded) {
      snapshot.manifest.keys.back().initializer = key_shard.unbounded->initializer;
      snapshot.manifest.keys.back().limits = key_shard.unbounded->limits();
    }
    snapshot.keys.push_back({std::move(key_shard)});
  }
  client.with_service([&](StoreService& service) {
    for (KeySnapshot& key : snapshot.keys)
      key.residual = service.worker().residual(key.key_shard.info->id);
  });
  return snapshot;
}

}  // namespace

void KVStore::save(const std::string& folder, SaveOptions options) {
  CollectiveCall call(*client_, "save");
  check_folder(folder);
  call.agree_and_settle(fmt::format("'{}', overwrite={}", folder, options.overwrite), kMustBeWhole);
  Snapshot snapshot = take_snapshot(call, *client_);
  Manifest& manifest = snapshot.manifest;
  const bool leads = client_->rank == 0;
  const auto begin = [&] {
    return std::to_string(
        leads ? store::begin_checkpoint(folder, manifest.descriptions(), options.overwrite) : 0);
  };
  manifest.generation = std::stoll(call.gather(begin).front());
  std::vector<std::string> reports;
  try {
    reports = call.gather([&] { return snapshot.write_own_shard(folder, client_->rank); });
  } catch (const Error&) {
    if (leads) store::abandon_checkpoint(folder, manifest.generation);
    throw;
  }
  call.together([&] {
    if (!leads) return;
    for (const std::string& report : reports) read_report(report, manifest);
    commit_checkpoint(folder, manifest);
  });
}

std::string KVStore::save_shard(const std::string& folder) {
  CollectiveCall call(*client_, "save_shard");
  call.agree_and_settle("", kMustBeWhole);
  Snapshot snapshot = take_snapshot(call, *client_);
  snapshot.manifest.generation = 1;
  for (const std::string& report : call.gather([&] {
         check_folder(folder);
         if (store::begin_checkpoint(folder, {}, false) != 1)
           throw CheckpointError(fmt::format("'{}' is in use: save into a new folder", folder));
         return snapshot.write_own_shard(folder, client_->rank);
       })) {
    read_report(report, snapshot.manifest);
  }
  return format_manifest(snapshot.manifest);
}

void KVStore::load(const std::string& folder, LoadOptions options) {
  CollectiveCall call(*client_, "load");
  check_folder(folder);
  // Each rank may have its own copy: their manifests are compared.
  call.agree_and_settle(fmt::format("strict={}", options.strict), kMustBeWhole);

  std::optional<store::CheckpointReader> reader;
  std::optional<Restoration> restoration;
  const std::size_t old_keys = client_->catalog.keys().size();
  const std::vector<std::string> versions = call.gather([&] {
    const Manifest& manifest = reader.emplace(folder, client_->rank, client_->size).manifest();
    restoration.emplace(manifest, *client_, call.key_shards());
    if (options.strict) require_every_key(manifest, keys(), folder);
    reader->verify();
    store::Fingerprint version;
    const std::string text = format_manifest(manifest);
    version.add(std::as_bytes(std::span(text)));
    return std::to_string(version.crc32);
  });
  if (std::set(versions.begin(), versions.end()).size() > 1) {
    throw CheckpointError(fmt::format(
        "the ranks see different checkpoints in {}: load from a folder that all share", folder));
  }

  try {
    call.together([&] { restoration.value().install(reader.value(), *client_); });
  } catch (const Error& error) {
    client_->abandon();
    throw CheckpointError(fmt::format(
        "{}. The checkpoint had passed its checks and is partly loaded, so the store is now closed",
        error.what()));
  }
  for (const KeySnapshot& key : restoration.value().loaded) {
    if (key.key_shard.info->id >= old_keys) client_->catalog.add(key.key_shard.info);
  }
  restore_codecs(reader.value().manifest(), client_->catalog);
}

}  // namespace gradwire
