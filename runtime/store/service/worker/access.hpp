// Checks a caller's arguments against the key, and turns them into transfers. What is wrong throws
// InvalidArgument here, before anything has been sent.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "runtime/store/service/worker/worker.hpp"

namespace gradwire::store {

/// Throws unless the key's pushes can be compressed.
void require_compressible(const KeyInfo& key);

/// An access to all of a key. `options.compression` is the codec in force.
Transfer whole_transfer(const KeyInfo& key, Verb verb, std::optional<TensorView> input,
                        const AccessOptions& options, std::size_t fragment_bytes);

/// A push that adds nothing to its round.
Transfer empty_push_transfer(const KeyInfo& key, const AccessOptions& options);

/// Here and in the next, `row_ids` and `rows` are on the host.
Transfer row_push_transfer(const KeyInfo& key, const TensorView& row_ids, const TensorView& rows,
                           const AccessOptions& options, std::size_t fragment_bytes);

/// Returns the sorted, unique ids too.
std::pair<TensorView, Transfer> row_pull_transfer(const KeyInfo& key, const TensorView& row_ids,
                                                  const AccessOptions& options,
                                                  std::size_t fragment_bytes);

/// For a verb that reads numbers. Its result has a row of two float64 for each piece that is
/// asked: all for kRowCounts, and otherwise the first.
Transfer number_transfer(const KeyInfo& key, Verb verb);

/// Reads the ids of an unbounded table whose shards hold so many `rows`, in any order. If other
/// workers change the table meanwhile, some may repeat.
Transfer ids_transfer(const KeyInfo& key, std::span<const std::size_t> rows,
                      std::size_t fragment_bytes);

/// Checks that they are integers, and in the key's range.
std::vector<std::int64_t> read_ids(const KeyInfo& key, const TensorView& row_ids);

}  // namespace gradwire::store
