#include "runtime/negotiation/descriptor.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cmath>
#include <tuple>

#include "common/wire.hpp"
#include "gradwire/limits.hpp"

namespace gradwire {
namespace {

void write_extents(WireWriter& writer, const std::vector<std::int64_t>& extents) {
  writer.number(extents.size());
  for (const std::int64_t extent : extents) writer.number(static_cast<std::uint64_t>(extent));
}

std::vector<std::int64_t> read_extents(WireReader& reader) {
  std::vector<std::int64_t> extents(reader.length());
  for (std::int64_t& extent : extents) extent = static_cast<std::int64_t>(reader.number(INT64_MAX));
  return extents;
}

bool match(const Descriptor& a, const Descriptor& b) {
  const auto terms = [](const Descriptor& d) {
    return std::tie(d.kind, d.dtype, d.device, d.op, d.prescale, d.postscale, d.compression, d.root,
                    d.in_norm, d.members);
  };
  if (terms(a) != terms(b)) return false;
  if (a.kind != OpKind::kAllgather && a.kind != OpKind::kAlltoall) return a.shape == b.shape;
  const auto a_row = a.row_shape();
  const auto b_row = b.row_shape();
  return std::equal(a_row.begin(), a_row.end(), b_row.begin(), b_row.end());
}

}  // namespace

void Descriptor::write(WireWriter& writer) const {
  writer.choice(kind);
  writer.choice(dtype);
  writer.choice(device);
  write_extents(writer, shape);
  writer.choice(op);
  writer.fixed(prescale);
  writer.fixed(postscale);
  writer.choice(compression.kind);
  writer.fixed(compression.parameter);
  writer.choice(compression.error_feedback);
  writer.choice(root);
  writer.choice(in_norm);
  writer.number(members.size());
  for (const std::string& member : members) writer.text(member);
  write_extents(writer, splits);
  writer.signed_number(priority);
}

Descriptor Descriptor::read(WireReader& reader, int group_size) {
  Descriptor read;
  read.kind = reader.choice(OpKind::kNorm);
  read.dtype = reader.choice(DType::kBool);
  read.device = reader.choice(DeviceKind::kCuda);
  read.shape = read_extents(reader);
  read.op = reader.choice(ReduceOp::kProduct);
  read.prescale = reader.fixed<double>();
  read.postscale = reader.fixed<double>();
  read.compression.kind = reader.choice(kLastCodecKind);
  read.compression.parameter = reader.fixed<double>();
  read.compression.error_feedback = reader.choice(true);
  read.root = reader.choice(group_size - 1);
  read.in_norm = reader.choice(true);
  read.members.resize(reader.length());
  for (std::string& member : read.members) member = reader.text();
  WireReader::require(!read.in_norm ||
                      (read.kind == OpKind::kAllreduce && is_floating(read.dtype)));
  read.splits = read_extents(reader);
  const std::int64_t priority = reader.signed_number();
  read.priority = static_cast<int>(priority);
  const int splits = read.kind == OpKind::kAlltoall ? group_size : 0;
  WireReader::require(priority == read.priority && read.shape.size() <= kMaxDimensions &&
                      std::ssize(read.splits) == splits && std::isfinite(read.prescale) &&
                      std::isfinite(read.postscale) && !std::isnan(read.compression.parameter));
  return read;
}

void merge_versions(Versions& into, const Versions& more) {
  for (const Version& version : more) {
    const auto same = std::find_if(into.begin(), into.end(), [&](const Version& known) {
      return known.descriptor == version.descriptor;
    });
    if (same == into.end()) {
      into.push_back(version);
    } else {
      same->ranks |= version.ranks;
    }
  }
}

RankSet ranks_in(const Versions& versions) {
  RankSet ranks;
  for (const Version& version : versions) ranks |= version.ranks;
  return ranks;
}

bool are_compatible(const Versions& versions) {
  return std::all_of(versions.begin(), versions.end(), [&](const Version& version) {
    return match(version.descriptor, versions.front().descriptor);
  });
}

std::string to_string(const Descriptor& descriptor) {
  if (descriptor.kind == OpKind::kNorm) {
    return fmt::format("squared norm{} of [{}]",
                       descriptor.device == DeviceKind::kCuda ? " on a GPU" : "",
                       fmt::join(descriptor.members, ", "));
  }
  constexpr std::array<std::string_view, 6> kKinds = {"allreduce",      "broadcast", "allgather",
                                                      "reduce_scatter", "alltoall",  "barrier"};
  std::string text(kKinds.at(static_cast<std::size_t>(descriptor.kind)));
  if (descriptor.kind == OpKind::kBarrier) return text;
  text += fmt::format(" of {} {}", to_string(descriptor.dtype), to_string(descriptor.shape));
  if (descriptor.device == DeviceKind::kCuda) text += " on a GPU";
  if (descriptor.kind == OpKind::kBroadcast) text += fmt::format(", root {}", descriptor.root);
  if (descriptor.kind == OpKind::kAllreduce || descriptor.kind == OpKind::kReduceScatter) {
    text += fmt::format(", op {}", to_string(descriptor.op));
  }
  if (descriptor.prescale != 1) text += fmt::format(", prescale {}", descriptor.prescale);
  if (descriptor.postscale != 1) text += fmt::format(", postscale {}", descriptor.postscale);
  if (descriptor.compression.enabled())
    text += ", compression " + to_string(descriptor.compression);
  if (descriptor.in_norm) text += ", in a norm";
  return text;
}

std::string unnamed_key(std::uint64_t number) { return '\0' + std::to_string(number); }

bool is_unnamed(std::string_view key) { return key.starts_with('\0'); }

std::string quote_name(std::string_view key) {
  return is_unnamed(key) ? fmt::format("unnamed operation {}", key.substr(1))
                         : fmt::format("'{}'", key);
}

}  // namespace gradwire
