#include "runtime/lane/work.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <climits>
#include <cmath>
#include <utility>

#include "collectives/algorithms/allreduce.hpp"
#include "gradwire/error.hpp"
#include "runtime/residuals/residual.hpp"

namespace gradwire {
namespace {

// Bounds the scratch of a compressed slice, which must have room for the dense worst case, and
// the time that encoding it keeps the coordinator from anything more urgent.
constexpr std::size_t kMaxCodedUnitsPerRank = std::size_t{128} << 10;
constexpr std::size_t kMaxCodedUnitsByNccl = std::size_t{8} << 20;
// With its input, and the same on a neighbour, a result of this size fills a 32 MiB cache.
constexpr std::size_t kBeyondCacheBytes = std::size_t{8} << 20;

}  // namespace

Work::Work(AgreedOperation agreed, WorkPlace& place, std::optional<SliceLimits> nccl_limits)
    : agreement_(std::move(agreed)),
      descriptor_(agreement_.versions->front().descriptor),
      place_(place),
      rank_(place.rank),
      size_(place.size),
      nccl_limits_(is_on_device() ? nccl_limits : std::nullopt) {
  if (descriptor_.kind == OpKind::kBarrier) return;
  if (descriptor_.compression.enabled()) codec_ = make_codec(descriptor_.compression);
  const bool whole =
      descriptor_.kind == OpKind::kAllreduce || descriptor_.kind == OpKind::kBroadcast;
  if (whole) units_ = element_count(descriptor_.shape);
  Shape shape = whole ? descriptor_.shape : lay_out_shares();
  if (operation()) {
    input_ = std::move(operation()->input);
    choose_output(std::move(shape));
  }
  if (is_on_device()) open_on_device();
}

// Returns the shape of this rank's output.
Shape Work::lay_out_shares() {
  input_shares_ = std::make_unique<Shares>();
  output_shares_ = std::make_unique<Shares>();
  const std::size_t row = element_count(descriptor_.row_shape());
  const auto elements = [row](std::int64_t rows) { return static_cast<std::size_t>(rows) * row; };
  std::vector<std::int64_t> received(size_);
  Shape shape{0};
  shape.insert(shape.end(), descriptor_.row_shape().begin(), descriptor_.row_shape().end());

  if (descriptor_.kind == OpKind::kReduceScatter) {
    const auto ranks = static_cast<std::int64_t>(size_);
    for (std::int64_t owner = 0; owner < ranks; ++owner) {
      const std::int64_t rows = (descriptor_.rows() + ranks - 1 - owner) / ranks;
      input_shares_->add(elements(rows));
      if (std::cmp_equal(owner, rank_)) shape[0] = rows;
    }
    units_ = input_shares_->count(0);
    return shape;
  }

  for (const auto& [version, ranks] : *agreement_.versions) {
    for (const int sender : (ranks - agreement_.absent).ranks()) {
      const bool split = descriptor_.kind == OpKind::kAlltoall;
      received[static_cast<std::size_t>(sender)] = split ? version.splits[rank_] : version.rows();
      units_ = std::max(
          units_, elements(split ? *std::max_element(version.splits.begin(), version.splits.end())
                                 : version.rows()));
    }
  }
  for (const std::int64_t rows : received) {
    output_shares_->add(elements(rows));
    shape[0] += rows;
  }
  if (operation()) {
    for (const std::int64_t rows : operation()->descriptor.splits)
      input_shares_->add(elements(rows));
    operation()->received_splits = std::move(received);
  }
  return shape;
}

void Work::choose_output(Shape shape) {
  std::optional<TensorView>& out = operation()->out;
  if (out && out->shape != shape) {
    // Only now is the shape known. The peers are not at fault, so this rank still does its part.
    error_ = std::make_exception_ptr(InvalidArgument(
        fmt::format("{}: the output has shape {}, but the result has shape {}",
                    quote_name(operation()->name), to_string(out->shape), to_string(shape))));
    out.reset();
  }
  if (out && out->is_contiguous()) {
    output_ = *std::exchange(out, std::nullopt);
  } else if (is_on_device()) {
    output_ = allocate_on_device(std::move(shape));
  } else {
    output_ = allocate(descriptor_.dtype, std::move(shape));
  }
}

std::exception_ptr Work::deliver() {
  std::optional<TensorView>& strided = operation()->out;
  if (strided && !is_on_device()) copy(output_, *strided);
  operation()->result = strided ? *std::exchange(strided, std::nullopt) : std::move(output_);
  input_ = {};
  return error_;
}

QueuedOperation Work::queued(OperationId id) const {
  QueuedOperation queued{
      .id = id, .priority = INT_MIN, .units = units_, .unit_bits = 8 * size_of(descriptor_.dtype)};
  for (const Version& version : *agreement_.versions) {
    if (agreement_.absent.empty() || !(version.ranks - agreement_.absent).empty()) {
      queued.priority = std::max(queued.priority, version.descriptor.priority);
    }
  }
  queued.limits = nccl_limits_;
  if (input_shares_) {
    queued.unit_bits *= std::max<std::size_t>(size_ - 1, 1);
    return queued;
  }
  if (descriptor_.kind == OpKind::kBarrier) return queued;

  if (codec_) {
    queued.unit_bits = static_cast<std::uint64_t>(std::max(1.0, std::ceil(codec_->typical_bits())));
    queued.max_units = is_cut_for_nccl() ? kMaxCodedUnitsByNccl
                                         : kMaxCodedUnitsPerRank * std::min<std::size_t>(size_, 64);
  } else if (descriptor_.kind == OpKind::kAllreduce && !is_on_device()) {
    queued.max_units = place_.rules.max_dense_slice_bytes / size_of(descriptor_.dtype);
    queued.limits = place_.rules.dense_limits;
  }
  const Descriptor& d = descriptor_;
  const auto field = [](auto value, int shift) {
    return static_cast<std::uint64_t>(value) << shift;
  };
  queued.fusion_key = {
      1 | field(is_on_device(), 1) | field(is_cut_for_nccl(), 2) | field(d.kind, 4) |
          field(d.dtype, 8) | field(d.op, 16) | field(d.compression.kind, 24) | field(d.root, 32),
      std::bit_cast<std::uint64_t>(d.prescale), std::bit_cast<std::uint64_t>(d.postscale),
      std::bit_cast<std::uint64_t>(d.compression.parameter)};
  return queued;
}

Reduction Work::reduction() const {
  return {descriptor_.dtype, descriptor_.op, descriptor_.prescale, descriptor_.postscale,
          descriptor_.op == ReduceOp::kAverage ? static_cast<std::int64_t>(size_) : 1};
}

Region Work::region(const TensorView& tensor, std::size_t offset, std::size_t count) const {
  const std::size_t element_bytes = size_of(descriptor_.dtype);
  auto* data = static_cast<std::byte*>(tensor.data);
  return {data == nullptr ? nullptr : data + offset * element_bytes, count * element_bytes,
          tensor.owner != nullptr};
}

// A segment covers the same range of every rank's share, as far as that share reaches.
std::vector<Region> Work::regions(const TensorView& tensor, const Shares& shares,
                                  const WorkPiece& segment) const {
  std::vector<Region> all;
  all.reserve(size_);
  for (std::size_t rank = 0; rank < size_; ++rank) {
    const std::size_t begin = std::min(segment.offset, shares.count(rank));
    const std::size_t end = std::min(segment.offset + segment.units, shares.count(rank));
    all.push_back(region(tensor, shares.starts[rank] + begin, end - begin));
  }
  return all;
}

CodedReduction Work::coded_reduction() const {
  const Reduction dense = reduction();
  return {codec_.get(), dense.dtype, {dense.divisor, static_cast<float>(dense.postscale)}};
}

Gradient Work::gradient() {
  Residual* const kept = operation()->residual.get();
  const Feedback residual = kept != nullptr ? kept->feedback_for(input_, place_.gpu) : Feedback{};
  return {static_cast<const std::byte*>(input_.data), descriptor_.dtype, units_,
          static_cast<float>(descriptor_.prescale), residual};
}

// Made at the first slice and no sooner: a refused operation must leave its residual alone.
Encoder* Work::encoder() {
  if (!encoder_ && operation() && units_ > 0) encoder_ = codec_->start(gradient());
  return encoder_.get();
}

Collective Work::collective(std::span<const WorkPiece> segments) {
  const WorkPiece& segment = segments.front();
  const Work& first = *segment.work;
  Collective made{.reduction = first.reduction(),
                  .root = first.descriptor_.root,
                  .by_library = first.place_.rules.allreduce_by_library};
  // This rank's own part of a tensor that has a share for each.
  const auto own_part = [&](const TensorView& tensor, const std::vector<Region>& shares) {
    const std::size_t count = shares[first.rank_].bytes / size_of(first.descriptor_.dtype);
    return first.region(tensor, count > 0 ? segment.offset : 0, count);
  };
  switch (first.descriptor_.kind) {
    case OpKind::kReduceScatter:
      made.kind = Collective::kReduceScatter;
      made.inputs = first.regions(first.input_, *first.input_shares_, segment);
      made.outputs = {own_part(first.output_, made.inputs)};
      break;
    case OpKind::kAllgather:
      made.kind = Collective::kAllgather;
      made.outputs = first.regions(first.output_, *first.output_shares_, segment);
      made.inputs = {own_part(first.input_, made.outputs)};
      break;
    case OpKind::kAlltoall:
      made.kind = Collective::kAlltoall;
      made.inputs = first.regions(first.input_, *first.input_shares_, segment);
      made.outputs = first.regions(first.output_, *first.output_shares_, segment);
      break;
    default:  // a barrier is an allreduce of nothing: agreeing on it was the point
      if (first.descriptor_.kind == OpKind::kBroadcast) made.kind = Collective::kBroadcast;
      made.outgrows_cache = first.units_ * size_of(first.descriptor_.dtype) >= kBeyondCacheBytes;
      made.inputs.reserve(segments.size());
      made.outputs.reserve(segments.size());
      for (const auto& [work, offset, units] : segments) {
        made.inputs.push_back(work->region(work->input_, offset, units));
        made.outputs.push_back(work->region(work->output_, offset, units));
      }
  }
  return made;
}

Task Work::host_task(Exchange& exchange, std::span<const WorkPiece> segments, std::size_t bytes) {
  const Work& first = *segments.front().work;
  if (!first.codec_) return run_on_host(exchange, collective(segments));
  std::vector<CodedRun> runs;
  runs.reserve(segments.size());
  for (const auto& [work, offset, units] : segments) {
    runs.push_back(
        {work->encoder(), {offset, units}, work->region(work->output_, offset, units).data});
  }
  return allreduce_coded(exchange, first.coded_reduction(), std::move(runs), bytes);
}

Task Work::task(Exchange& exchange, std::span<const WorkPiece> segments, std::size_t slice_bytes) {
  if (!segments.front().work->is_on_device()) return host_task(exchange, segments, slice_bytes);
  return device_task(exchange, {segments.begin(), segments.end()}, slice_bytes);
}

}  // namespace gradwire
