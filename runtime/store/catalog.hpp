// The keys and settings of a store, as its callers' threads see them. Every rank's is the same.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "runtime/store/model/key.hpp"
#include "runtime/store/model/optimizer.hpp"

namespace gradwire::store {

using KeyPointer = std::shared_ptr<const KeyInfo>;

/// Any thread may read it. Only collective calls, one at a time, change it.
class Catalog {
 public:
  Catalog(int ranks, std::size_t fragment_bytes)
      : ranks_(ranks), fragment_bytes_(fragment_bytes), elements_(ranks) {}

  [[nodiscard]] std::size_t fragment_bytes() const { return fragment_bytes_; }

  /// Lays out the keys that would be added next. Small ones go to the emptiest shards.
  [[nodiscard]] std::vector<KeyPointer> place(const std::vector<KeyDescription>& keys) const;
  void add(const KeyPointer& key);

  /// Null for an unknown key.
  [[nodiscard]] KeyPointer find(const Key& key) const;
  /// Throws InvalidArgument for one.
  [[nodiscard]] KeyPointer at(const Key& key) const;
  /// Those that are named, or else all.
  [[nodiscard]] std::vector<KeyPointer> keys(const std::optional<std::vector<Key>>& names) const;
  /// By id.
  [[nodiscard]] std::vector<KeyPointer> keys() const;

  /// The one that updates the key: its own, or else the store's. Null if there is none.
  [[nodiscard]] OptimizerPointer optimizer(const KeyInfo& key) const;
  /// What set_optimizer has been given for this key by name, or with null for all keys.
  [[nodiscard]] OptimizerPointer chosen_optimizer(const KeyInfo* key) const;
  void set_optimizer(const KeyInfo* key, OptimizerPointer optimizer);

  /// The codec of the key's dense pushes. The store-wide one leaves tables alone.
  [[nodiscard]] Compression compression(const KeyInfo& key) const;
  /// Whether a codec was chosen for this key by name.
  [[nodiscard]] bool has_own_codec(const KeyInfo& key) const;
  /// What set_compression has been given for this key by name, or with null for all keys.
  [[nodiscard]] std::optional<Compression> chosen_compression(const KeyInfo* key) const;
  void set_compression(const Compression& compression,
                       const std::optional<std::vector<KeyPointer>>& keys);

 private:
  int ranks_;
  std::size_t fragment_bytes_;

  mutable std::mutex mutex_;
  std::map<Key, KeyPointer> by_name_;
  std::vector<KeyPointer> by_id_;
  /// Of dense keys, on each shard.
  std::vector<std::size_t> elements_;
  OptimizerPointer optimizer_;
  std::map<std::size_t, OptimizerPointer> optimizer_by_id_;
  std::optional<Compression> compression_;
  std::map<std::size_t, Compression> compression_by_id_;
};

}  // namespace gradwire::store
