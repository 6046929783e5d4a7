// The JSON file that makes a folder a checkpoint. docs/store.md describes its fields.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/store/checkpoint/file.hpp"
#include "runtime/store/model/key_shard.hpp"

namespace gradwire::store {

/// Version 2 lacks unbounded tables and keys' own optimizers, and version 1 the codecs too.
inline constexpr std::int64_t kCheckpointVersion = 3;

struct SavedPart {
  int shard = 0;
  Part part{};
};

struct SavedKey {
  KeyDescription description;
  Multipliers multipliers{};
  Progress progress{};
  /// Together they hold every unit once.
  std::vector<SavedPart> parts{};
  /// The codec that was chosen for this key by name, and the optimizer.
  std::optional<Compression> compression{};
  OptimizerPointer optimizer{};
  /// Of an unbounded table, which has no parts: the shards' files list their ids.
  RowInitializer initializer{};
  RowLimits limits{};
  std::int64_t evicted = 0;
};

/// The parts of a key with this layout.
std::vector<SavedPart> saved_parts(const Layout& layout);

struct Manifest {
  /// Names the subfolder that holds the shards' files. Each save takes a new one.
  std::int64_t generation = 0;
  /// One for each rank that saved.
  std::vector<Fingerprint> shards{};
  OptimizerPointer optimizer{};
  std::vector<SavedKey> keys{};
  /// The codec that was chosen for all keys.
  std::optional<Compression> compression{};

  [[nodiscard]] std::vector<KeyDescription> descriptions() const;
  /// The one whose state is saved for the key, if any.
  [[nodiscard]] const OptimizerPointer& optimizer_of(const SavedKey& key) const {
    return key.optimizer ? key.optimizer : optimizer;
  }
};

std::string format_manifest(const Manifest& manifest);

/// Throws CheckpointError, which names `path`, for text that is damaged, newer or inconsistent.
Manifest parse_manifest(std::string_view text, const std::filesystem::path& path);

/// Those of `keys` that `others` lack, or have in another type or shape, as "'a', 'b' and 3 more".
/// Empty if there are none.
std::string name_unmatched(const std::vector<KeyDescription>& keys,
                           const std::vector<KeyDescription>& others);

/// Whether `text` is JSON that some other program wrote.
bool is_foreign_manifest(std::string_view text);

/// Whether a manifest can hold `text`, which takes valid UTF-8.
bool fits_manifest(const std::string& text);

}  // namespace gradwire::store
