#include "collectives/algorithms/dense_reducer.hpp"

#include <utility>

#include "common/wire.hpp"

namespace gradwire {

DenseReducer::DenseReducer(Exchange& exchange, const Reduction& reduction,
                           std::vector<DenseRun> parts, bool skip_empty)
    : exchange_(exchange),
      reduction_(reduction),
      parts_(std::move(parts)),
      skip_empty_(skip_empty) {}

bool DenseReducer::is_active(int part) const { return !skip_empty_ || run(part).count > 0; }

std::size_t DenseReducer::bytes_of(int part, Level level) const {
  return run(part).count *
         size_of(level == Level::kHost ? reduction_.partial_type() : reduction_.dtype);
}

Bytes DenseReducer::room_for(int part, Level level) {
  const std::size_t bytes = bytes_of(part, level);
  if (level != Level::kAll || run(part).output == nullptr) return exchange_.scratch(bytes);
  return exchange_.receivable({run(part).output, bytes}, run(part).owned);
}

ConstBytes DenseReducer::contribute(int part) {
  const std::size_t bytes = bytes_of(part, Level::kRank);
  if (run(part).input != nullptr) {
    return exchange_.sendable({run(part).input, bytes}, run(part).owned);
  }
  const Bytes identity = exchange_.scratch(bytes);
  fill_identity(reduction_.op, reduction_.dtype, run(part).count, identity.data());
  return identity;
}

void DenseReducer::apply(const ReduceStep& step, int part, Blocks blocks, std::byte* output) {
  inputs_.clear();
  for (const ConstBytes block : blocks) {
    WireReader::require(block.size() == run(part).count * size_of(step.input_type));
    inputs_.push_back(block.data());
  }
  if (run(part).count > 0) reduce(step, inputs_, run(part).count, output);
}

ConstBytes DenseReducer::merge(int part, Blocks ranks) {
  const ReduceStep step = reduction_.first_step();
  if (ranks.size() == 1 && step.input_type == step.output_type && step.prescale == 1) {
    return ranks.front();
  }
  const Bytes partial = room_for(part, Level::kHost);
  apply(step, part, ranks, partial.data());
  return partial;
}

void DenseReducer::finish(int part, Blocks blocks) {
  if (run(part).output == nullptr) return;
  apply(reduction_.last_step(exchange_.fabric().route.two_level()), part, blocks, run(part).output);
}

ConstBytes DenseReducer::conclude(int part, Blocks blocks) {
  const Bytes result = room_for(part, Level::kAll);
  apply(reduction_.last_step(exchange_.fabric().route.two_level()), part, blocks, result.data());
  return result;
}

// The block was received in place, or into scratch that the exchange will copy out.
void DenseReducer::accept(int part, ConstBytes concluded) {
  WireReader::require(concluded.size() == bytes_of(part, Level::kAll));
}

}  // namespace gradwire
