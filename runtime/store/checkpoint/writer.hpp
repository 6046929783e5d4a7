// Replaces a folder's checkpoint atomically. The shards write into a fresh subfolder, and nothing
// refers to it until one rename puts the new manifest in the old one's place.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "runtime/store/checkpoint/manifest.hpp"

namespace gradwire::store {

std::filesystem::path manifest_path(const std::filesystem::path& folder);
std::filesystem::path shard_path(const std::filesystem::path& folder, std::int64_t generation,
                                 int shard);

/// The name in a shard's file of one array of the manifest's n-th key.
std::string tensor_name(std::size_t n, std::string_view array);
inline constexpr std::string_view kValuesArray = "values";
inline constexpr std::string_view kResidualArray = "residual";

/// The arrays of one of an unbounded table's lists of ids: theirs, and their last rounds'.
struct IdArrays {
  std::string_view ids;
  std::string_view rounds;
};
inline constexpr IdArrays kHeldArrays{"ids", "last_round"};
inline constexpr IdArrays kWaitingArrays{"waiting_ids", "waiting_last_round"};
inline constexpr std::string_view kWaitingPushesArray = "waiting_pushes";

/// Those of a key shard's columns.
std::vector<std::string_view> column_names(const KeyDescription& key, const Optimizer* optimizer);

/// What one rank saves of a key.
struct KeySnapshot {
  KeyShard key_shard;
  /// Of the whole key, from this rank's compressed pushes.
  std::optional<TensorView> residual{};
};

/// On one rank: clears away unfinished saves, makes the folders, and returns the new generation.
/// Unless told to `overwrite`, it refuses to replace a checkpoint that it cannot read, or that has
/// anything but `keys`, and then touches nothing.
std::int64_t begin_checkpoint(const std::filesystem::path& folder,
                              const std::vector<KeyDescription>& keys, bool overwrite);

/// On every rank.
Fingerprint write_shard(const std::filesystem::path& file, std::span<const KeySnapshot> keys);

/// On one rank, once all shards are written. It then removes the other generations.
void commit_checkpoint(const std::filesystem::path& folder, const Manifest& manifest);

/// On one rank, in place of a commit: removes what the shards wrote, as far as it can.
void abandon_checkpoint(const std::filesystem::path& folder, std::int64_t generation);

}  // namespace gradwire::store
