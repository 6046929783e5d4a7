// Damaged checkpoints, with checksums that match the damage so that the readers get to see it. Each
// is refused with CheckpointError, or loads with no access out of bounds.

#include <gtest/gtest.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

#include "runtime/store/catalog.hpp"
#include "runtime/store/checkpoint/reader.hpp"
#include "runtime/store/model/optimizer.hpp"
#include "test/fuzz/mutator.hpp"

namespace gradwire::store {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using test::Mutator;

constexpr int kSavedRanks = 2;

Fingerprint fingerprint_of(const std::string& text) {
  Fingerprint fingerprint;
  fingerprint.add(std::as_bytes(std::span(text)));
  return fingerprint;
}

std::string read_file(const fs::path& path) {
  const File file(path, File::Mode::kRead);
  return file.read_text(0, file.size());
}

void write_file(const fs::path& path, const std::string& text) {
  fs::remove(path);  // ext4 would flush a file that is truncated and written again
  std::ofstream(path) << text;
}

/// Replaces, removes or repeats one value at any depth.
void damage_tree(Json& json, Mutator& mutator) {
  static const Json kValues = Json::parse(R"([0, 1, 2, 3, 7, 64, -1, 0.5, 1e308, 2147483648,
      4294967297, 72057594037927936, 1152921504606846976, 18446744073709551615, true, false, null,
      "", "w", "float16", "float64", "int8", "bool", "F64", "sgd", "2bit", [], [0], [0, 4], [4, 0], {}])");
  if (!json.is_structured() || json.empty()) {
    json = mutator.pick(kValues);
    return;
  }
  auto child = json.begin();
  for (std::size_t skip = mutator.below(json.size()); skip > 0; --skip) ++child;
  if (json.contains("keys") && mutator.below(2) == 0) child = json.find("keys");
  const std::size_t kind = mutator.below(20);
  if (kind == 0) {
    json.erase(child);
  } else if (kind == 1 && json.is_array()) {
    json.push_back(Json(*child));
  } else if (kind == 2) {
    *child = mutator.pick(kValues);
  } else {
    damage_tree(*child, mutator);
  }
}

std::vector<KeySnapshot> key_shards_for(const std::vector<KeyDescription>& keys, int rank,
                                        int ranks, const Manifest& manifest) {
  std::vector<KeySnapshot> key_shards;
  for (const KeyPointer& key : Catalog(ranks, 64).place(keys)) {
    KeyShard key_shard(key, rank);
    std::memset(key_shard.values().row(0), 0, key_shard.values().view().bytes());
    const bool is_saved = key->id < manifest.keys.size();
    key_shard.set_optimizer(is_saved ? manifest.optimizer_of(manifest.keys[key->id])
                                     : manifest.optimizer);
    key_shard.reset_state();
    key_shards.push_back({key_shard});
  }
  return key_shards;
}

class CheckpointFuzz : public testing::Test {
 protected:
  CheckpointFuzz() {
    const std::vector<KeyDescription> keys{{"w", DType::kFloat16, {5, 9}},
                                           {7, DType::kInt32, {}},
                                           {"empty", DType::kFloat64, {0, 4}},
                                           {"table", DType::kFloat32, {7, 3}, true},
                                           {"ids", DType::kFloat32, {0, 3}, true, true}};
    Manifest manifest{
        .generation = begin_checkpoint(folder_, keys, false),
        .optimizer = std::make_shared<Optimizer>(resolve({.kind = OptimizerKind::kAdam}))};
    for (int rank = 0; rank < kSavedRanks; ++rank) {
      std::vector<KeySnapshot> held = key_shards_for(keys, rank, kSavedRanks, manifest);
      KeyShard& unbounded = held.back().key_shard;
      unbounded.unbounded->set_limits({.admit_after = 2});
      for (const std::int64_t last : {5, 6}) {
        RoundRows rows = unbounded.unbounded->locate({rank - 9, last + 10 * rank});
        std::vector<store::Run> runs(2);
        unbounded.admit(rows, runs);
      }
      held[0].residual = allocate(DType::kFloat32, keys[0].shape);
      std::ranges::fill(held[0].residual->values<float>(), 1);
      shard_ = shard_path(folder_, manifest.generation, rank);
      manifest.shards.push_back(write_shard(shard_, held));
    }
    for (const KeyPointer& key : Catalog(kSavedRanks, 64).place(keys)) {
      manifest.keys.push_back({*key, {}, {9, 0, 9}, saved_parts(key->layout)});
    }
    manifest.keys.back().limits = {2, 3, 4};
    manifest.keys.back().optimizer = manifest.optimizer;
    manifest.compression = manifest.keys[0].compression = Compression::parse("topk:0.5");
    manifest_ = Json::parse(format_manifest(manifest));
  }
  ~CheckpointFuzz() override { fs::remove_all(folder_); }

  void write_manifest(Json json) const {
    json.erase("crc32");
    json["crc32"] = fingerprint_of(json.dump()).crc32;
    write_file(manifest_path(folder_), json.dump());
  }

  /// As KVStore::load: once every rank has verified its share, restoring must not fail.
  [[nodiscard]] bool loads_on(int ranks) const {
    std::vector<CheckpointReader> readers;
    try {
      for (int rank = 0; rank < ranks; ++rank) readers.emplace_back(folder_, rank, ranks).verify();
    } catch (const CheckpointError& error) {
      EXPECT_TRUE(std::string_view(error.what()).starts_with(folder_.string())) << error.what();
      return false;
    }
    const Manifest& manifest = readers[0].manifest();
    const std::string text = format_manifest(manifest);
    EXPECT_EQ(format_manifest(parse_manifest(text, "again")), text);
    std::vector<KeyDescription> keys;
    keys.reserve(manifest.keys.size());
    for (const SavedKey& key : manifest.keys) keys.push_back(key.description);
    for (int rank = 0; rank < ranks; ++rank) {
      std::vector<KeySnapshot> held = key_shards_for(keys, rank, ranks, manifest);
      readers[rank].restore(held);
    }
    return true;
  }

  fs::path folder_ = fs::path(testing::TempDir()) / ("gradwire-fuzz-" + std::to_string(getpid()));
  /// The last rank's.
  fs::path shard_;
  Json manifest_;
};

TEST_F(CheckpointFuzz, Manifests) {
  test::fuzz(2000, [&](Mutator& mutator) {
    Json json = manifest_;
    for (std::size_t edits = 1 + mutator.below(2); edits > 0; --edits) damage_tree(json, mutator);
    write_manifest(json);
    if (mutator.below(8) == 0) {
      write_file(manifest_path(folder_), mutator.damage_text(read_file(manifest_path(folder_))));
    }
    return loads_on(1 + static_cast<int>(mutator.below(3)));
  });
}

TEST_F(CheckpointFuzz, ShardHeaders) {
  const std::string good = read_file(shard_);
  std::uint64_t good_length = 0;
  std::memcpy(&good_length, good.data(), sizeof good_length);
  test::fuzz(1000, [&](Mutator& mutator) {
    Json tree = Json::parse(good.substr(sizeof good_length, good_length));
    damage_tree(tree, mutator);
    const std::string header =
        mutator.below(4) == 0 ? mutator.damage_text(tree.dump()) : tree.dump();
    const std::uint64_t length = header.size();
    std::string file(reinterpret_cast<const char*>(&length), sizeof length);
    if (mutator.below(16) == 0) file = mutator.damage_bytes(file);
    file += header + good.substr(sizeof good_length + good_length);
    write_file(shard_, file);

    Json json = manifest_;
    json["shards"].back() = {{"bytes", file.size()}, {"crc32", fingerprint_of(file).crc32}};
    write_manifest(json);
    return loads_on(1 + static_cast<int>(mutator.below(3)));
  });
}

}  // namespace
}  // namespace gradwire::store
