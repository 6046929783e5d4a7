#include "runtime/api/operations.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <utility>

#include "collectives/device/context.hpp"
#include "gradwire/error.hpp"
#include "gradwire/limits.hpp"

namespace gradwire {
namespace {

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw InvalidArgument(fmt::format(format, std::forward<Args>(args)...));
}

std::string place_of(const TensorView& tensor) {
  if (tensor.device.kind == DeviceKind::kHost) return "the host";
  return fmt::format("GPU {}", tensor.device.index);
}

void check_output_shape(const Operation& operation, const Shape& expected) {
  if (operation.out && operation.out->shape != expected) {
    refuse("the output has shape {}, but the result has shape {}", to_string(operation.out->shape),
           to_string(expected));
  }
}

// Whether writing the result could change input that is still to be read. A strided output is
// written only at the end, so it cannot.
bool output_clobbers_input(const Operation& operation) {
  const TensorView& input = operation.input;
  if (!operation.out || !operation.out->is_contiguous()) return false;
  const auto in = reinterpret_cast<std::uintptr_t>(input.data);
  const auto out = reinterpret_cast<std::uintptr_t>(operation.out->data);
  const OpKind kind = operation.descriptor.kind;
  const bool works_in_place =
      kind == OpKind::kAllreduce || kind == OpKind::kBroadcast || kind == OpKind::kNorm;
  if (in == out && works_in_place) return false;
  return in < out + operation.out->bytes() && out < in + input.bytes();
}

// `describe` checks and records what is particular to the kind.
template <class Options, class Describe>
OperationPtr make_operation(OpKind kind, TensorView input, Options& options, Describe describe) {
  if (options.name.size() > kMaxNameBytes || options.name.find('\0') != std::string::npos) {
    refuse("a name may have at most {} bytes, none of them NUL", kMaxNameBytes);
  }
  auto operation = std::make_shared<Operation>();
  operation->name = std::move(options.name);
  operation->input = std::move(input);
  operation->out = std::move(options.out);
  TensorView& tensor = operation->input;
  operation->descriptor = {.kind = kind,
                           .dtype = tensor.dtype,
                           .device = tensor.device.kind,
                           .shape = tensor.shape,
                           .priority = options.priority};
  try {
    validate(tensor);
    if (operation->out) check_output(*operation->out, tensor);
    describe(*operation);
  } catch (const InvalidArgument& error) {
    if (operation->name.empty()) throw;
    refuse("{}: {}", quote_name(operation->name), error.what());
  }
  operation->needs_dense_copy = !tensor.is_contiguous() || output_clobbers_input(*operation);
  if (operation->needs_dense_copy && tensor.device.kind == DeviceKind::kHost) {
    operation->needs_dense_copy = false;
    TensorView dense = allocate(tensor.dtype, tensor.shape);
    copy(tensor, dense);
    tensor = std::move(dense);
  }
  return operation;
}

void describe_reduction(Descriptor& descriptor, const ReduceOptions& options) {
  const DType dtype = descriptor.dtype;
  if (!std::isfinite(options.prescale) || !std::isfinite(options.postscale)) {
    refuse("prescale and postscale must be finite, not {} and {}", options.prescale,
           options.postscale);
  }
  if (!is_floating(dtype) && (options.prescale != 1 || options.postscale != 1)) {
    refuse("prescale and postscale need a floating-point tensor, not {}", to_string(dtype));
  }
  if (dtype == DType::kBool && options.op == ReduceOp::kAverage) {
    refuse("bool has no average: convert the tensor, or use sum, min, max or product");
  }
  descriptor.op = options.op;
  descriptor.prescale = options.prescale;
  descriptor.postscale = options.postscale;
}

void describe_compression(Operation& operation, const Compression& compression) {
  validate(compression);
  Descriptor& descriptor = operation.descriptor;
  if (descriptor.dtype != DType::kFloat32 && !is_half(descriptor.dtype)) {
    refuse("compression {} supports float32, float16 and bfloat16 tensors, not {}",
           to_string(compression), to_string(descriptor.dtype));
  }
  if (descriptor.op != ReduceOp::kSum && descriptor.op != ReduceOp::kAverage) {
    refuse("compression {} supports the ops sum and average, not {}", to_string(compression),
           to_string(descriptor.op));
  }
  if (compression.keeps_residual() && operation.name.empty()) {
    refuse(
        "compression {} keeps a residual under the tensor's name: give it a name, or set "
        "error_feedback to false",
        to_string(compression));
  }
  if (compression.kind == CodecKind::kTopK && descriptor.device != DeviceKind::kHost &&
      operation.input.count() > kMaxTopKElementsOnGpu) {
    refuse("top-k on a GPU takes at most {} elements: split the tensor", kMaxTopKElementsOnGpu);
  }
  descriptor.compression = compression;
}

void describe_membership(Operation& operation) {
  if (operation.name.empty()) refuse("a norm lists its members by name: give the tensor one");
  if (!is_floating(operation.descriptor.dtype)) {
    refuse("in_norm needs a floating-point tensor, not {}", to_string(operation.descriptor.dtype));
  }
  operation.descriptor.in_norm = true;
}

void require_rows(const Operation& operation) {
  if (operation.input.shape.empty()) refuse("a scalar has no rows to divide among the ranks");
}

}  // namespace

void check_output(const TensorView& out, const TensorView& input) {
  const DType dtype = input.dtype;
  validate(out);
  if (place_of(out) != place_of(input)) {
    refuse("the output is on {}, but the input is on {}", place_of(out), place_of(input));
  }
  if (out.read_only) refuse("the output is read-only");
  if (out.dtype != dtype) {
    refuse("the output is {}, but the input is {}", to_string(out.dtype), to_string(dtype));
  }
  for (std::size_t i = 0; i < out.strides.size() && out.count() > 0; ++i) {
    if (out.strides[i] == 0 && out.shape[i] > 1) {
      refuse("the output repeats its elements along dimension {}: give it memory of its own", i);
    }
  }
}

OperationPtr make_allreduce(TensorView input, ReduceOptions options) {
  return make_operation(OpKind::kAllreduce, std::move(input), options, [&](Operation& operation) {
    check_output_shape(operation, operation.input.shape);
    describe_reduction(operation.descriptor, options);
    if (options.compression.enabled()) describe_compression(operation, options.compression);
    if (options.in_norm) describe_membership(operation);
  });
}

OperationPtr make_broadcast(TensorView input, int root, int size, OpOptions options) {
  return make_operation(OpKind::kBroadcast, std::move(input), options, [&](Operation& operation) {
    if (root < 0 || root >= size) refuse("the root must be from 0 to {}, not {}", size - 1, root);
    check_output_shape(operation, operation.input.shape);
    operation.descriptor.root = root;
  });
}

OperationPtr make_allgather(TensorView input, OpOptions options) {
  return make_operation(OpKind::kAllgather, std::move(input), options, [](Operation&) {});
}

OperationPtr make_reduce_scatter(TensorView input, int rank, int size, ReduceOptions options) {
  return make_operation(OpKind::kReduceScatter, std::move(input), options,
                        [&](Operation& operation) {
                          require_rows(operation);
                          if (options.compression.enabled())
                            refuse("compression is supported by allreduce only");
                          if (options.in_norm) refuse("in_norm is supported by allreduce only");
                          Shape share = operation.input.shape;
                          share[0] = (share[0] + size - 1 - rank) / size;
                          check_output_shape(operation, share);
                          describe_reduction(operation.descriptor, options);
                        });
}

OperationPtr make_alltoall(TensorView input, std::vector<std::int64_t> splits, int size,
                           OpOptions options) {
  return make_operation(OpKind::kAlltoall, std::move(input), options, [&](Operation& operation) {
    require_rows(operation);
    const std::int64_t rows = operation.descriptor.rows();
    if (splits.empty()) {
      if (rows % size != 0) refuse("{} rows do not divide among {} ranks: give splits", rows, size);
      splits.assign(static_cast<std::size_t>(size), rows / size);
    }
    std::int64_t left = std::ssize(splits) == size ? rows : -1;
    for (const std::int64_t split : splits) left = split < 0 || split > left ? -1 : left - split;
    if (left != 0) {
      refuse("splits must be {} counts, none negative, that add up to the {} rows, not {}", size,
             rows, to_string(splits));
    }
    operation.descriptor.splits = std::move(splits);
  });
}

void await_streams(Operation& operation, gpu::Port& port) {
  if (operation.descriptor.device == DeviceKind::kHost) return;
  const std::shared_ptr<gpu::Context> context = port.bind(operation.input.device.index);
  context->require_sole_nccl();
  operation.readiness = std::make_shared<gpu::Readiness>(context, &operation.input,
                                                         operation.out ? &*operation.out : nullptr);
}

OperationPtr make_norm(std::vector<std::string> members, std::string name,
                       std::optional<TensorView> out) {
  if (!out) out = allocate(DType::kFloat64, {});
  // With the least priority it overtakes nothing, so Arrivals lets a stream wait for it at once.
  OpOptions options{std::move(name), INT_MIN, out};
  return make_operation(OpKind::kNorm, *std::move(out), options, [&](Operation& operation) {
    if (operation.input.dtype != DType::kFloat64) {
      refuse("the output of a norm must be float64, not {}", to_string(operation.input.dtype));
    }
    check_output_shape(operation, {});
    if (members.size() > kMaxNormMembers) {
      refuse("a norm takes at most {} tensors, not {}", kMaxNormMembers, members.size());
    }
    std::ranges::sort(members);
    if (const auto twice = std::ranges::adjacent_find(members); twice != members.end()) {
      refuse("the norm lists {} twice", quote_name(*twice));
    }
    operation.descriptor.members = std::move(members);
  });
}

void check_sketching(const TensorView& sketch, const TensorView& tensor) {
  validate(sketch);
  validate(tensor);
  if (sketch.dtype != DType::kFloat32 || sketch.count() != kSketchSize || sketch.read_only ||
      !sketch.is_contiguous()) {
    refuse("a sketch must be {} writable float32 values in a row, not {} {}", kSketchSize,
           to_string(sketch.dtype), to_string(sketch.shape));
  }
  if (tensor.dtype != DType::kFloat32 && !is_half(tensor.dtype)) {
    refuse("a sketch takes float32, float16 and bfloat16 tensors, not {}", to_string(tensor.dtype));
  }
  if (!tensor.is_contiguous()) refuse("a sketch takes contiguous tensors: make a dense copy");
  if (place_of(sketch) != place_of(tensor)) {
    refuse("the sketch is on {}, but the tensor is on {}", place_of(sketch), place_of(tensor));
  }
}

OperationPtr make_barrier() { return std::make_shared<Operation>(); }

}  // namespace gradwire
