// Reads a checkpoint into the shards of any number of ranks, in bounded memory. Checking comes
// first and changes nothing, so a damaged checkpoint is refused before any value is overwritten.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "runtime/store/checkpoint/manifest.hpp"
#include "runtime/store/checkpoint/writer.hpp"

namespace gradwire::store {

class CheckpointReader {
 public:
  /// Reads the manifest, for one of the `ranks` ranks that load.
  CheckpointReader(std::filesystem::path folder, int rank, int ranks);

  [[nodiscard]] const Manifest& manifest() const { return manifest_; }

  /// Checks this rank's share of the files. Together the ranks check them all.
  void verify() const;

  /// Fills `keys`, which match the manifest's in order and shape, and in the optimizer if it has
  /// one. On as many ranks as saved, each takes its own residuals; on another number they are
  /// summed and split evenly.
  void restore(std::span<KeySnapshot> keys) const;

 private:
  void restore_from(int shard, std::span<KeySnapshot> keys) const;

  std::filesystem::path folder_;
  int rank_;
  int ranks_;
  Manifest manifest_;
  int saved_ranks_;
};

}  // namespace gradwire::store
