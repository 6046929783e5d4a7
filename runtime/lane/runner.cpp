#include "runtime/lane/runner.hpp"

#include <fmt/format.h>

#include <utility>

#include "gradwire/error.hpp"
#include "runtime/residuals/residual.hpp"

namespace gradwire {

Gradient RunningOperation::start_gradient() {
  const TensorView& input = tensors.input;
  Residual* const kept = submitted()->residual.get();
  const Feedback feedback = kept != nullptr ? kept->feedback_for(input) : Feedback{};
  if (agreed.descriptor().compression.integer_bits() > 0) residual_of_sums = feedback.after;
  return {static_cast<const std::byte*>(input.data), input.dtype, input.count(),
          static_cast<float>(agreed.descriptor().prescale), feedback};
}

Collective RunningSlice::collective() const {
  Collective made = plan().collective;
  made.inputs.reserve(segments.size());
  made.outputs.reserve(segments.size());
  for (const auto& [running, units] : segments)
    running->plan->add_to(made, running->tensors, units);
  return made;
}

CodedReduction RunningSlice::coded_reduction() const {
  const Reduction& dense = plan().collective.reduction;
  return {plan().codec.get(),
          dense.dtype,
          {dense.divisor, static_cast<float>(dense.postscale)},
          first().agreed.descriptor().compression.integer_bits() > 0};
}

std::vector<CodedRun> RunningSlice::coded_runs() const {
  std::vector<CodedRun> runs;
  runs.reserve(segments.size());
  for (const auto& [running, units] : segments) {
    const Shards& shards = running->plan->shards;
    for (std::size_t shard = 0; shard < shards.size(); ++shard) {
      const Range elements = shards.elements(shard, units);
      float* const residual = running->residual_of_sums;
      runs.push_back({running->encoder.get(), elements,
                      plan().region(running->tensors.output, elements).data, shards.owner(shard),
                      residual == nullptr ? nullptr : residual + elements.offset});
    }
  }
  return runs;
}

void Runner::open(RunningOperation& running) {
  running.runner = this;
  Operation* const submitted = running.submitted();
  if (submitted == nullptr || submitted->descriptor.kind == OpKind::kBarrier) {
    return prepare(running);
  }
  const Plan& plan = *running.plan;
  submitted->received_splits = plan.received_splits;
  running.tensors.input = std::move(submitted->input);
  std::optional<TensorView>& out = submitted->out;
  if (out && out->shape != plan.output_shape) {
    // Only now is the shape known. The peers are not at fault, so this rank still does its part.
    running.error = std::make_exception_ptr(InvalidArgument(fmt::format(
        "{}: the output has shape {}, but the result has shape {}", quote_name(submitted->name),
        to_string(out->shape), to_string(plan.output_shape))));
    out.reset();
  }
  running.tensors.output =
      out && out->is_contiguous() ? *std::exchange(out, std::nullopt) : allocate_output(running);
  prepare(running);
}

void Runner::deliver(RunningOperation& running) {
  Operation& submitted = *running.submitted();
  std::optional<TensorView>& strided = submitted.out;
  if (strided) restride(running.tensors.output, *strided);
  submitted.result =
      strided ? *std::exchange(strided, std::nullopt) : std::move(running.tensors.output);
  running.tensors.input = {};
}

}  // namespace gradwire
