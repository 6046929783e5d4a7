// Checks a caller's arguments against the key, and turns them into transfers. What is wrong throws
// InvalidArgument here, before anything has been sent.
#pragma once

#include <cstddef>
#include <optional>
#include <utility>

#include "runtime/store/service/worker.hpp"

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

/// For a verb that reads a number. Its result is a float64 scalar.
Transfer number_transfer(const KeyInfo& key, Verb verb);

}  // namespace gradwire::store
