#include "runtime/store/service/worker/access.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <climits>
#include <numeric>

#include "collectives/reduce/reduce.hpp"

namespace gradwire::store {
namespace {

[[noreturn]] void refuse(const Key& key, std::string_view complaint) {
  throw InvalidArgument(fmt::format("the store's key {}: {}", to_string(key), complaint));
}

void require_like(const KeyInfo& key, std::string_view role, const TensorView& tensor,
                  const Shape& shape) {
  validate(tensor);
  if (tensor.dtype == key.dtype && tensor.shape == shape) return;
  refuse(key.key,
         fmt::format("{} must be {} of shape {}, not {} of shape {}", role, to_string(key.dtype),
                     to_string(shape), to_string(tensor.dtype), to_string(tensor.shape)));
}

/// A tensor on a GPU is left to its DeviceLeg.
TensorView contiguous(TensorView tensor) {
  if (tensor.is_contiguous() || tensor.device.kind != DeviceKind::kHost) return tensor;
  TensorView packed = allocate(tensor.dtype, tensor.shape);
  copy(tensor, packed);
  return packed;
}

void set_output(const KeyInfo& key, const Shape& shape, const AccessOptions& options,
                Transfer& transfer) {
  if (!reads(transfer.verb)) {
    if (options.out) refuse(key.key, "a push has no output: call pushpull");
    return;
  }
  if (options.out) {
    require_like(key, "the output", *options.out, shape);
    if (options.out->read_only) refuse(key.key, "the output is read-only");
  }
  const bool direct = options.out && options.out->is_contiguous();
  transfer.output = direct ? *options.out : allocate(key.dtype, shape);
  transfer.completion->result = options.out.value_or(transfer.output);
}

/// A piece's values come back only after its gradient has left, so only that overlap is safe.
bool overlaps_shifted(const TensorView& input, const TensorView& output) {
  const auto first = reinterpret_cast<std::uintptr_t>(input.data);
  const auto second = reinterpret_cast<std::uintptr_t>(output.data);
  return first != second && std::max(first, second) - std::min(first, second) < input.bytes();
}

void refuse_compression(const KeyInfo& key, const AccessOptions& options) {
  if (options.compression && options.compression->enabled()) {
    refuse(
        key.key,
        "compression applies to dense pushes only, not to row-sparse or staged ones or to pulls");
  }
}

/// `leading`, then the shape of one row.
Shape shape_of_rows(const KeyInfo& key, Shape leading) {
  leading.insert(leading.end(), key.shape.begin() + 1, key.shape.end());
  return leading;
}

template <class Integer>
std::vector<std::int64_t> widen(const TensorView& ids) {
  const auto values = ids.values<const Integer>();
  return {values.begin(), values.end()};
}

/// Sorts `ids`, and returns the rows in their order. It sums repeats, except those of a half type:
/// the shard sums these in float32.
TensorView sort_rows(const KeyInfo& key, std::vector<std::int64_t>& ids, const TensorView& rows) {
  std::vector<std::pair<std::int64_t, std::size_t>> order(ids.size());
  for (std::size_t i = 0; i < ids.size(); ++i) order[i] = {ids[i], i};
  std::sort(order.begin(), order.end());
  for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = order[i].first;
  const bool merges = !is_half(key.dtype);
  if (merges) ids.erase(std::unique(ids.begin(), ids.end()), ids.end());

  const std::size_t width = key.row_width();
  TensorView sorted = allocate(key.dtype, shape_of_rows(key, {std::ssize(ids)}));
  std::vector<const std::byte*> terms;
  for (std::size_t i = 0, row = 0; i < order.size() && width > 0; ++i) {
    terms.push_back(address(rows, order[i].second * width));
    if (merges && i + 1 < order.size() && order[i + 1].first == order[i].first) continue;
    std::byte* sum = address(sorted, row++ * width);
    if (terms.size() == 1) {
      convert(key.dtype, terms.front(), key.dtype, sum, width);
    } else {
      reduce({.input_type = key.dtype, .output_type = key.dtype}, terms, width, sum);
    }
    terms.clear();
  }
  return sorted;
}

}  // namespace

std::vector<std::int64_t> read_ids(const KeyInfo& key, const TensorView& row_ids) {
  if (key.shape.size() < 2) {
    refuse(key.key, fmt::format("a row-sparse call needs two dimensions or more, but it is {}",
                                describe(key)));
  }
  validate(row_ids);
  if (row_ids.count() == 0) return {};
  if (is_floating(row_ids.dtype) || row_ids.dtype == DType::kBool) {
    refuse(key.key, fmt::format("row ids must be integers, not {}", to_string(row_ids.dtype)));
  }
  const TensorView packed = contiguous(row_ids);
  std::vector<std::int64_t> ids = packed.dtype == DType::kInt64   ? widen<std::int64_t>(packed)
                                  : packed.dtype == DType::kInt32 ? widen<std::int32_t>(packed)
                                  : packed.dtype == DType::kInt16 ? widen<std::int16_t>(packed)
                                  : packed.dtype == DType::kInt8  ? widen<std::int8_t>(packed)
                                                                  : widen<std::uint8_t>(packed);
  if (key.unbounded) return ids;
  for (const std::int64_t id : ids) {
    if (id >= 0 && id < key.shape[0]) continue;
    refuse(key.key, fmt::format("the row id {} is out of range for its {} rows", id, key.shape[0]));
  }
  return ids;
}

void require_compressible(const KeyInfo& key) {
  if (key.table)
    refuse(key.key, "compression applies to dense pushes, and a table's are row-sparse");
  if (master_type(key.dtype) != DType::kFloat32) {
    refuse(key.key, fmt::format("compression needs float32, float16 or bfloat16, not {}",
                                to_string(key.dtype)));
  }
}

Transfer whole_transfer(const KeyInfo& key, Verb verb, std::optional<TensorView> input,
                        const AccessOptions& options, std::size_t fragment_bytes) {
  Transfer transfer{.key = key.id, .verb = verb, .priority = options.priority};
  if (key.unbounded) {
    refuse(key.key, fmt::format("a table with no fixed size has no whole to {}: use the row-sparse "
                                "calls, with row_ids for all that it holds, or export_values",
                                noun(verb)));
  }
  if (sums(verb)) transfer.kind = options.kind;
  transfer.keep_sum = options.keep_sum && pushes(verb) && !key.table;
  const bool is_term = transfer.kind == PushKind::kTerm;
  if (key.table &&
      (!is_term || verb == Verb::kStage || verb == Verb::kPreview || verb == Verb::kSum)) {
    refuse(key.key, "only a dense key's gradient can be staged, or its sum be read or pushed");
  }
  if (writes(verb) && input.has_value() == (transfer.kind == PushKind::kStaged)) {
    refuse(key.key, "give a gradient, or else use the staged one");
  }
  if (writes(verb) && input) {
    require_like(key, sums(verb) || verb == Verb::kStage ? "the gradient" : "the value", *input,
                 key.shape);
    transfer.input = contiguous(std::move(*input));
  }
  if (pushes(verb) && is_term) {
    transfer.compression = options.compression.value_or(Compression{});
    validate(transfer.compression);
    if (transfer.compression.enabled()) require_compressible(key);
  } else {
    refuse_compression(key, options);
  }
  set_output(key, key.shape, options, transfer);
  if (writes(verb) && reads(verb) && input && transfer.input.is_contiguous() &&
      overlaps_shifted(transfer.input, transfer.output)) {
    refuse(key.key, "the output overlaps the gradient without being the same memory");
  }
  transfer.plan = plan_whole(key, fragment_bytes);
  return transfer;
}

Transfer empty_push_transfer(const KeyInfo& key, const AccessOptions& options) {
  Transfer transfer{.key = key.id, .verb = Verb::kPush, .priority = options.priority};
  transfer.abstains = true;
  set_output(key, {}, options, transfer);
  transfer.plan = plan_rows(key, {}, true, 0);
  return transfer;
}

Transfer row_push_transfer(const KeyInfo& key, const TensorView& row_ids, const TensorView& rows,
                           const AccessOptions& options, std::size_t fragment_bytes) {
  refuse_compression(key, options);
  if (options.kind != PushKind::kTerm) refuse(key.key, "a row-sparse push is one term of a sum");
  std::vector<std::int64_t> ids = read_ids(key, row_ids);
  const bool nothing = ids.empty() && rows.shape == Shape{0};
  if (!nothing) {
    const Shape nested = shape_of_rows(key, row_ids.shape);
    require_like(key, "the rows", rows,
                 rows.shape == nested ? nested : shape_of_rows(key, {std::ssize(ids)}));
  }
  Transfer transfer{.key = key.id, .verb = Verb::kPush, .priority = options.priority};
  set_output(key, {}, options, transfer);
  transfer.input = sort_rows(key, ids, contiguous(rows));
  if (key.row_width() == 0) ids.clear();
  transfer.plan = plan_rows(key, ids, true, fragment_bytes);
  return transfer;
}

std::pair<TensorView, Transfer> row_pull_transfer(const KeyInfo& key, const TensorView& row_ids,
                                                  const AccessOptions& options,
                                                  std::size_t fragment_bytes) {
  refuse_compression(key, options);
  std::vector<std::int64_t> ids = read_ids(key, row_ids);
  std::sort(ids.begin(), ids.end());
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  TensorView unique = allocate(DType::kInt64, {std::ssize(ids)});
  std::copy(ids.begin(), ids.end(), static_cast<std::int64_t*>(unique.data));

  Transfer transfer{.key = key.id, .verb = Verb::kPull, .priority = options.priority};
  set_output(key, shape_of_rows(key, unique.shape), options, transfer);
  if (key.row_width() == 0) ids.clear();
  transfer.plan = plan_rows(key, ids, false, fragment_bytes);
  return {std::move(unique), std::move(transfer)};
}

Transfer number_transfer(const KeyInfo& key, Verb verb) {
  Transfer transfer{.key = key.id, .verb = verb, .priority = INT_MAX};
  const std::size_t pieces = verb == Verb::kRowCounts ? key.layout.piece_count() : 1;
  for (std::size_t piece = 0; piece < pieces; ++piece) transfer.plan.fragments.push_back({piece});
  transfer.completion->result = transfer.output =
      allocate(DType::kFloat64, {static_cast<std::int64_t>(pieces), 2});
  return transfer;
}

Transfer ids_transfer(const KeyInfo& key, std::span<const std::size_t> rows,
                      std::size_t fragment_bytes) {
  Transfer transfer{.key = key.id, .verb = Verb::kIds, .plan = plan_ids(rows, fragment_bytes)};
  transfer.completion->result = transfer.output =
      allocate(DType::kInt64, {static_cast<std::int64_t>(std::reduce(rows.begin(), rows.end()))});
  transfer.completion->result.shape = {0};  // it grows as they come
  return transfer;
}

}  // namespace gradwire::store
