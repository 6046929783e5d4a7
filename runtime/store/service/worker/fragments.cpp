// How a worker turns one fragment into a request, and the reply into the caller's values.
#include <algorithm>

#include "collectives/device/residual.hpp"
#include "common/caches.hpp"
#include "runtime/store/service/worker/device_leg.hpp"
#include "runtime/store/service/worker/worker.hpp"
#include "runtime/timeline/timeline.hpp"

namespace gradwire::store {
namespace {

/// In place, reading the gradient has fetched the lines already.
CopyTarget target_for(const Transfer& transfer) {
  const bool is_large = transfer.output.bytes() >= beyond_cache_bytes();
  return is_large && transfer.input.data != transfer.output.data ? CopyTarget::kMemory
                                                                 : CopyTarget::kCache;
}

}  // namespace

bool Worker::is_in_place(const Live& live, const Fragment& fragment) const {
  const KeyInfo& info = *keys_[live.key].info;
  return (live.verb == Verb::kPull || live.verb == Verb::kPushPull) && !info.table &&
         !live.plan.sparse && !live.compression.enabled() &&
         info.layout.piece(fragment.piece).shard == host_.rank();
}

void Worker::lend_tensors(Request& request) {
  Live& live = find(request.ticket);
  WireReader::require(request.fragment < live.plan.fragments.size());
  const Fragment& fragment = live.plan.fragments[request.fragment];
  WireReader::require(is_in_place(live, fragment));
  const std::size_t bytes = fragment.count * size_of(live.output.dtype);
  request.destination = {address(live.output, fragment.first), bytes};
  request.target = target_for(live);
  ++live.lent;
  if (live.verb == Verb::kPull || live.kind == PushKind::kStaged) return;
  // It needs no owner, since the access cannot end before the shard has replied.
  request.payload = {address(live.input, fragment.first), bytes};
  request.keeper = {std::shared_ptr<void>(), &live};
}

void Worker::write_fragment(Live& live, std::size_t index) {
  const KeyInfo& info = *keys_[live.key].info;
  const Plan& plan = live.plan;
  const Fragment& fragment = plan.fragments[index];
  const Piece piece = info.layout.piece(fragment.piece);
  Request request{.verb = live.verb,
                  .ticket = live.ticket,
                  .fragment = index,
                  .key = live.key,
                  .piece = fragment.piece,
                  .epoch = live.epoch,
                  .priority = live.priority,
                  .last = fragment.last,
                  .keep_sum = live.keep_sum,
                  .abstains = live.abstains,
                  .sparse = plan.sparse,
                  .raw_ids = info.unbounded,
                  .first = fragment.first,
                  .count = fragment.count,
                  .kind = live.kind,
                  .call = live.call,
                  .in_place = is_in_place(live, fragment)};
  if (plan.sparse) {
    const auto rows = std::span(plan.rows).subspan(fragment.first, fragment.count);
    request.rows.assign(rows.begin(), rows.end());
  }
  const std::size_t head_bytes = request.rows.size() * id_bytes(info);
  if (!request.has_payload()) {
    return write_request(outbox_.fragment_to(piece.shard, head_bytes), request);
  }
  const auto start = [&](std::size_t bytes) {
    const OutgoingRecord record = payloads_.start(piece.shard, head_bytes, bytes);
    write_request(record.head(), request);
    return record.payload();
  };

  const std::size_t element_bytes = size_of(info.dtype);
  if (live.kind == PushKind::kStaged) {
    start(0);
  } else if (live.compression.enabled() && fragment.count > 0) {
    request.compression = live.compression;
    const auto from_device = live.device ? live.device->block(fragment.first) : std::nullopt;
    const ConstBytes block = from_device ? *from_device : encode(live, fragment);
    host_.stats().bytes_before_compression += fragment.count * element_bytes;
    host_.stats().bytes_after_compression += block.size();
    copy_run(block, start(block.size()));
  } else {
    std::byte* to = start(request.elements(info, piece) * element_bytes);
    plan.for_each_run(info, fragment, [&](std::size_t offset, std::size_t count) {
      copy_run({address(live.input, offset), count * element_bytes}, to);
      to += count * element_bytes;
    });
  }
}

ConstBytes Worker::encode(Live& live, const Fragment& fragment) {
  const Timeline* timeline = host_.timeline();
  const TimePoint begin = timeline != nullptr ? timeline->now() : TimePoint{};
  const bool first = !live.encoder;
  // Not before now: until the key's previous push was sent, the residual was still changing.
  if (first) {
    Gradient gradient{address(live.input), live.input.dtype, live.input.count()};
    if (live.compression.keeps_residual()) {
      std::optional<TensorView>& kept = keys_[live.key].residual;
      gradient.residual = gpu::feedback_for(live.input, kept, kept, host_.gpu());
    }
    live.codec = make_codec(live.compression);
    live.encoder = live.codec->start(gradient);
  }
  block_.resize(std::max(block_.size(), live.codec->max_block_bytes(fragment.count, 1)));
  const std::size_t bytes = live.encoder->encode(fragment.first, fragment.count, block_);
  if (timeline != nullptr) {
    const Duration spent = timeline->now() - begin;
    live.encoding += spent;
    if (first) live.encoded = (live.started = begin) + spent;
  }
  return std::span(block_).first(bytes);
}

void Worker::on_reply(int shard, WireReader& reader) {
  Live& live = find(reader.number());
  WireReader::require(live.unanswered > 0);
  const Fragment& fragment = live.plan.fragments[reader.number(live.plan.fragments.size() - 1)];
  if (is_in_place(live, fragment)) {
    WireReader::require(shard == host_.rank() && live.lent-- > 0);
  } else {
    const Payload payload = payloads_.read(shard, reader);
    WireReader values(payload.bytes);
    const CopyTarget target = target_for(live);
    const std::size_t element_bytes = size_of(live.output.dtype);
    const auto receive = [&](std::size_t offset, std::size_t count) {
      copy_run(values.raw(count * element_bytes), address(live.output, offset), target);
    };
    if (reads_numbers(live.verb)) {
      receive(2 * fragment.piece, 2);
    } else if (live.verb == Verb::kIds) {
      std::int64_t& received = live.completion->result.shape.front();
      const std::size_t count = payload.bytes.size() / element_bytes;
      WireReader::require(received + count <= live.output.count());
      receive(received, count);
      received += static_cast<std::int64_t>(count);
    } else {
      live.plan.for_each_run(*keys_[live.key].info, fragment, receive);
    }
    values.finish();
  }
  --live.unanswered;
  on_progress(live);
}

}  // namespace gradwire::store
