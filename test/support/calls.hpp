// Turns a case into one rank's call: on a simulated rank, or through the public API.
#pragma once

#include "runtime/api/operations.hpp"
#include "test/support/cases.hpp"

namespace gradwire::test {

inline OperationPtr operation_for(const Case& made, int rank, int size) {
  const Call& call = made.calls[rank];
  switch (made.kind) {
    case OpKind::kBroadcast:
      return make_broadcast(call.input, made.root, size, call.plain_options());
    case OpKind::kAllgather:
      return make_allgather(call.input, call.plain_options());
    case OpKind::kReduceScatter:
      return make_reduce_scatter(call.input, rank, size, call.options);
    case OpKind::kAlltoall:
      return make_alltoall(call.input, call.splits, size, call.plain_options());
    default:
      return make_allreduce(call.input, call.options);
  }
}

inline Handle start_case(Group& group, const Case& made) {
  const Call& call = made.calls[group.rank()];
  switch (made.kind) {
    case OpKind::kBroadcast:
      return group.broadcast_async(call.input, made.root, call.plain_options());
    case OpKind::kAllgather:
      return group.allgather_async(call.input, call.plain_options());
    case OpKind::kReduceScatter:
      return group.reduce_scatter_async(call.input, call.options);
    case OpKind::kAlltoall:
      return group.alltoall_async(call.input, call.splits, call.plain_options());
    default:
      return group.allreduce_async(call.input, call.options);
  }
}

}  // namespace gradwire::test
