"""gradwire for PyTorch, with the names and signatures of `horovod.torch`.

import gradwire.torch as hvd

hvd.init()
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), overlap_forward=model)
"""

from gradwire import Error as HorovodInternalError
from gradwire import (
    cross_rank,
    cross_size,
    is_initialized,
    local_rank,
    local_size,
    rank,
    size,
    stats,
    stop_timeline,
)
from gradwire.torch.distributed.ddp_hook import ddp_hook
from gradwire.torch.distributed.fsdp_hook import fsdp_hook
from gradwire.torch.gradients.limit import GradNormLimit
from gradwire.torch.horovod import elastic
from gradwire.torch.horovod.asynchronous import (
    allgather_async,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    alltoall_async,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    grouped_allgather_async,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    grouped_reducescatter_async,
    reducescatter_async,
    sparse_allreduce_async,
)
from gradwire.torch.horovod.basics import (
    barrier,
    ccl_built,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    init,
    init_process_group,
    is_homogeneous,
    join,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rocm_built,
    shutdown,
    start_timeline,
)
from gradwire.torch.horovod.differentiable import (
    allgather,
    allreduce,
    alltoall,
    broadcast,
    grouped_allgather,
    grouped_allreduce,
    grouped_reducescatter,
    reducescatter,
)
from gradwire.torch.horovod.handles import poll, synchronize
from gradwire.torch.horovod.objects import allgather_object, broadcast_object
from gradwire.torch.horovod.optimizer import DistributedOptimizer, LocalStepOptimizer
from gradwire.torch.horovod.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)
from gradwire.torch.horovod.reduce_op import Adasum, Average, Max, Min, Product, Sum
from gradwire.torch.horovod.state import broadcast_optimizer_state, broadcast_parameters
from gradwire.torch.horovod.sync_batch_norm import SyncBatchNorm
from gradwire.torch.ops.compression import Compression
from gradwire.torch.report.report import Report
from gradwire.torch.store.collection import ShardedEmbeddingCollection
from gradwire.torch.store.embedding import ShardedEmbedding, ShardedEmbeddingBag
from gradwire.torch.store.optimizer import StoreOptimizer

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "DistributedOptimizer",
    "GradNormLimit",
    "HorovodInternalError",
    "LocalStepOptimizer",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Report",
    "ShardedEmbedding",
    "ShardedEmbeddingBag",
    "ShardedEmbeddingCollection",
    "StoreOptimizer",
    "Sum",
    "SyncBatchNorm",
    "add_process_set",
    "allgather",
    "allgather_async",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "ddp_hook",
    "elastic",
    "fsdp_hook",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "init",
    "init_process_group",
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "poll",
    "rank",
    "reducescatter",
    "reducescatter_async",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "sparse_allreduce_async",
    "start_timeline",
    "stats",
    "stop_timeline",
    "synchronize",
]
