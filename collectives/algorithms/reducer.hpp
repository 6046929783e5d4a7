// A slice as the reducing algorithms see it: parts that turn into blocks of bytes, and blocks that
// add up. Dense and compressed slices differ only behind this interface.
#pragma once

#include <cstdint>
#include <span>

#include "common/memory.hpp"

namespace gradwire {

/// Who has been added into a block.
enum class Level : std::uint8_t { kRank, kHost, kAll };

/// Blocks last as long as the exchange, and may be shown to the transport.
class Reducer {
 public:
  using Blocks = std::span<const ConstBytes>;

  /// Whether the part travels at all.
  [[nodiscard]] virtual bool is_active(int part) const = 0;
  /// Where to receive a block of the part.
  virtual Bytes room_for(int part, Level level) = 0;

  /// This rank's block. Asked at most once a part.
  virtual ConstBytes contribute(int part) = 0;
  /// Adds the blocks of a host's ranks.
  virtual ConstBytes merge(int part, Blocks ranks) = 0;

  // The next two take every host's block if the sum has two levels, and otherwise every rank's.

  /// Writes the part's result.
  virtual void finish(int part, Blocks blocks) = 0;
  /// Writes the part's result, and returns it as a block for the other ranks.
  virtual ConstBytes conclude(int part, Blocks blocks) = 0;
  /// Writes the part's result from its owner's concluded block.
  virtual void accept(int part, ConstBytes concluded) = 0;

 protected:
  ~Reducer() = default;
};

}  // namespace gradwire
