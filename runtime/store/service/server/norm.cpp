#include "runtime/store/service/server/norm.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace gradwire::store {
namespace {

void write_optional(WireWriter& writer, bool set, double value) {
  writer.number(set ? 1 : 0);
  writer.fixed(value);
}

std::optional<double> read_optional(WireReader& reader) {
  const bool set = reader.number(1) == 1;
  const auto value = reader.fixed<double>();
  return set ? std::optional(value) : std::nullopt;
}

/// Sorted first, so that the order of arrival leaves no trace. Bits order a NaN too.
double norm_of(std::vector<double>& squares) {
  std::sort(squares.begin(), squares.end(), [](double left, double right) {
    return std::bit_cast<std::uint64_t>(left) < std::bit_cast<std::uint64_t>(right);
  });
  return std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0));
}

}  // namespace

CallNorm CallNorm::read(WireReader& reader) { return {reader.number(), read_optional(reader)}; }

void NormTally::report(const PushCall& call, std::optional<double> squares) {
  WireWriter& writer = outbox_.notice(static_cast<int>(call.id % ranks_), Record::kSquares);
  writer.number(call.id);
  writer.number(call.pieces);
  write_optional(writer, squares.has_value(), squares.value_or(0));
}

void NormTally::on_squares(int shard, WireReader& reader) {
  const PushCall call{reader.number(), reader.number()};
  Tally& tally = tallies_[call.id];
  if (const std::optional<double> squares = read_optional(reader)) {
    tally.squares.push_back(*squares);
    tally.shards.insert(shard);
  } else {
    tally.failed = true;
  }
  if (!tally.failed && tally.squares.size() < call.pieces) return;

  const double norm = norm_of(tally.squares);
  for (const int waiting : std::exchange(tally.shards, {}).ranks()) {
    WireWriter& writer = outbox_.notice(waiting, Record::kNorm);
    writer.number(call.id);
    write_optional(writer, !tally.failed, norm);
  }
  // A failed call is remembered, for the pieces that have yet to report.
  if (!tally.failed) tallies_.erase(call.id);
}

}  // namespace gradwire::store
