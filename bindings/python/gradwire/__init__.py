"""Collectives for data-parallel training, on any array with the buffer protocol or DLPack.

import gradwire as gw

gw.init()
total = gw.allreduce(x, name="x")
"""

try:
    from gradwire._core import SKETCH_SIZE, Compression, __version__
except ImportError as error:
    if "libmpi" not in str(error):
        raise
    raise ImportError(
        f"gradwire cannot load the MPI library that it was built with ({error}). Install that MPI "
        "(on Debian or Ubuntu: apt install openmpi-bin), load its module, or rebuild gradwire here"
    ) from None
from gradwire.compression import CompressionSpec, parse_compression
from gradwire.errors import (
    CheckpointError,
    Error,
    InvalidArgument,
    MismatchError,
    OutOfMemory,
    PeerError,
    StateError,
    TimeoutError,
    TransportError,
)
from gradwire.group import Group
from gradwire.handle import Handle
from gradwire.job import (
    abort,
    cross_rank,
    cross_size,
    info,
    init,
    is_initialized,
    local_rank,
    local_size,
    new_group,
    remove_group,
    shutdown,
    start_timeline,
    stats,
    stop_timeline,
    world,
)
from gradwire.launcher.main import run
from gradwire.residuals import ResidualSet, SavedResiduals
from gradwire.store import KVStore

rank = world.rank
size = world.size
allreduce = world.allreduce
allreduce_async = world.allreduce_async
squared_norm_async = world.squared_norm_async
add_to_sketch = world.add_to_sketch
broadcast = world.broadcast
broadcast_async = world.broadcast_async
allgather = world.allgather
allgather_async = world.allgather_async
reduce_scatter = world.reduce_scatter
reduce_scatter_async = world.reduce_scatter_async
alltoall = world.alltoall
alltoall_async = world.alltoall_async
send = world.send
send_async = world.send_async
recv = world.recv
recv_async = world.recv_async
barrier = world.barrier
barrier_async = world.barrier_async
join = world.join
compression_state = world.compression_state
load_compression_state = world.load_compression_state
release_compression_state = world.release_compression_state
gather_compression_state = world.gather_compression_state
load_gathered_compression_state = world.load_gathered_compression_state

__all__ = [
    "SKETCH_SIZE",
    "CheckpointError",
    "Compression",
    "CompressionSpec",
    "Error",
    "Group",
    "Handle",
    "InvalidArgument",
    "KVStore",
    "MismatchError",
    "OutOfMemory",
    "PeerError",
    "ResidualSet",
    "SavedResiduals",
    "StateError",
    "TimeoutError",
    "TransportError",
    "__version__",
    "abort",
    "add_to_sketch",
    "allgather",
    "allgather_async",
    "allreduce",
    "allreduce_async",
    "alltoall",
    "alltoall_async",
    "barrier",
    "barrier_async",
    "broadcast",
    "broadcast_async",
    "compression_state",
    "cross_rank",
    "cross_size",
    "gather_compression_state",
    "info",
    "init",
    "is_initialized",
    "join",
    "load_compression_state",
    "load_gathered_compression_state",
    "local_rank",
    "local_size",
    "new_group",
    "parse_compression",
    "rank",
    "recv",
    "recv_async",
    "reduce_scatter",
    "reduce_scatter_async",
    "release_compression_state",
    "remove_group",
    "run",
    "send",
    "send_async",
    "shutdown",
    "size",
    "squared_norm_async",
    "start_timeline",
    "stats",
    "stop_timeline",
    "world",
]
