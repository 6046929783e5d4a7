// Checks a caller's arguments and turns them into an Operation. What is wrong with them throws
// InvalidArgument here, before anything is sent.
#pragma once

#include <memory>
#include <vector>

#include "collectives/device/port.hpp"
#include "gradwire/group.hpp"
#include "runtime/operation.hpp"

namespace gradwire {

using OperationPtr = std::shared_ptr<Operation>;

OperationPtr make_allreduce(TensorView input, ReduceOptions options);
OperationPtr make_broadcast(TensorView input, int root, int size, OpOptions options);
OperationPtr make_allgather(TensorView input, OpOptions options);
OperationPtr make_reduce_scatter(TensorView input, int rank, int size, ReduceOptions options);
OperationPtr make_alltoall(TensorView input, std::vector<std::int64_t> splits, int size,
                           OpOptions options);
OperationPtr make_barrier();
OperationPtr make_norm(std::vector<std::string> members, std::string name,
                       std::optional<TensorView> out);

/// That `out` can take a result of the type of `input`, and where that is.
void check_output(const TensorView& out, const TensorView& input);

/// For Group::add_to_sketch, which is no operation.
void check_sketching(const TensorView& sketch, const TensorView& tensor);

/// Call it on the submitting thread: it notes how far the streams of GPU tensors have got.
void await_streams(Operation& operation, gpu::Port& port);

}  // namespace gradwire
