// What one rank says about an operation, and whether the ranks' accounts fit together.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/rank_set.hpp"
#include "gradwire/compression.hpp"
#include "gradwire/tensor.hpp"

namespace gradwire {

enum class OpKind : std::uint8_t {
  kAllreduce,
  kBroadcast,
  kAllgather,
  kReduceScatter,
  kAlltoall,
  kBarrier,
  kNorm,
};

struct Descriptor {
  OpKind kind = OpKind::kBarrier;
  DType dtype = DType::kUInt8;
  DeviceKind device = DeviceKind::kHost;
  Shape shape{};
  ReduceOp op = ReduceOp::kSum;
  double prescale = 1;
  double postscale = 1;
  Compression compression{};
  int root = 0;
  bool in_norm = false;
  /// Of a norm: the names of its allreduces, ascending.
  std::vector<std::string> members{};
  /// Ranks may differ in these two, and in the first dimension of an allgather or an alltoall.
  std::vector<std::int64_t> splits{};
  int priority = 0;

  bool operator==(const Descriptor&) const = default;

  /// A scalar counts as one row.
  [[nodiscard]] std::int64_t rows() const { return shape.empty() ? 1 : shape[0]; }
  [[nodiscard]] std::span<const std::int64_t> row_shape() const {
    return std::span(shape).subspan(shape.empty() ? 0 : 1);
  }

  void write(WireWriter& writer) const;
  static Descriptor read(WireReader& reader, int group_size);
};

/// A descriptor, and the ranks that gave it.
struct Version {
  Descriptor descriptor;
  RankSet ranks;
};
using Versions = std::vector<Version>;

void merge_versions(Versions& into, const Versions& more);
RankSet ranks_in(const Versions& versions);

/// Whether all describe one operation.
bool are_compatible(const Versions& versions);

/// "allreduce of float32 [2, 3], op sum".
std::string to_string(const Descriptor& descriptor);

/// The name under which the `number`th operation without one is negotiated. No user's name is one.
std::string unnamed_key(std::uint64_t number);
bool is_unnamed(std::string_view key);
/// "'w'" or "unnamed operation 3", for messages.
std::string quote_name(std::string_view key);

}  // namespace gradwire
