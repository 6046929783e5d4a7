"""Every kind of array goes in without a copy, comes back as itself, and lives as long as needed."""

import array
import ctypes
import gc
import time
import weakref

import numpy as np
import pytest
import torch

import gradwire as gw
from samples import assert_same, everyones, mine, total

RANKS = (2,)


class OnlyDLPack:
    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()


class ArrayApi(OnlyDLPack):
    """Like an array of JAX or CuPy, it names the library that makes more of its kind."""

    def __array_namespace__(self):
        return ArrayApi

    @staticmethod
    def from_dlpack(source):
        return ArrayApi(np.from_dlpack(source))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_torch_in_torch_out(dtype):
    tensor = torch.from_numpy(mine((3, 4)) - 1).to(dtype)
    parts = torch.from_numpy(everyones((3, 4)) - 1).to(dtype)
    torch.testing.assert_close(gw.allreduce(tensor), parts.sum(0).to(dtype), rtol=0, atol=0)
    torch.testing.assert_close(gw.allgather(tensor), parts.flatten(0, 1), rtol=0, atol=0)
    torch.testing.assert_close(gw.allgather(tensor[:0]), tensor[:0])


def test_a_parameter_in_channels_last_is_reduced_in_place():
    values = torch.from_numpy(mine((2, 3, 4, 5))).contiguous(memory_format=torch.channels_last)
    parameter = torch.nn.Parameter(values)
    assert gw.allreduce(parameter, out=parameter) is parameter
    assert_same(values.numpy(), total((2, 3, 4, 5)))


def test_torch_tensors_with_no_plain_memory_are_refused():
    negated = torch.ones(2, dtype=torch.complex64).conj().imag
    for tensor in (torch.eye(3).to_sparse(), torch.empty(3, device="meta"), negated):
        with pytest.raises(gw.InvalidArgument):
            gw.allreduce(tensor)


def test_numpy_bfloat16():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    tensor = mine((3, 4), bfloat16)
    assert_same(gw.allreduce(tensor.T), total((3, 4)).astype(bfloat16).T)
    assert_same(gw.allgather(tensor[None]), everyones((3, 4), bfloat16))


@pytest.mark.parametrize(
    "view",
    [np.transpose, np.flip, lambda x: x[..., ::2, 1::3], lambda x: x[..., :1, :].repeat(2, -2)],
)
def test_any_strides(view):
    assert_same(gw.allreduce(view(mine((6, 7)))), view(total((6, 7))))


def test_a_read_only_broadcast_view_is_a_fine_input():
    result = gw.allreduce(np.broadcast_to(mine(3), (4, 3)))
    assert_same(result, np.tile(total(3), (4, 1)))
    assert result.flags.writeable


def test_buffers_come_back_as_their_own_kind():
    values, sums = mine(4, np.uint8), total(4, np.uint8)
    for kind in (bytes, bytearray, memoryview):
        result = gw.allreduce(kind(values.tobytes()))
        assert (type(result), bytes(result)) == (kind, sums.tobytes())
    assert gw.allreduce(array.array("d", values)) == array.array("d", sums)
    scalar = gw.allreduce(np.float32(gw.rank() + 1))
    assert (type(scalar), scalar) == (np.float32, 3)


def test_other_kinds_work_in_place_and_otherwise_give_numpy():
    c_array = (ctypes.c_int32 * 5)(*mine(5, np.int32))
    gw.allreduce(c_array, out=c_array)
    assert_same(np.asarray(c_array), total(5, np.int32))
    assert_same(gw.allreduce(OnlyDLPack(mine(5))), total(5))
    assert_same(gw.allreduce(ArrayApi(mine(5))).values, total(5))


def submit_while_the_peer_waits(start):
    """Runs `start` on rank 0 before rank 1 takes part, so the operation cannot have ended."""
    result = start() if gw.rank() == 0 else None
    gc.collect()
    gw.barrier()
    return result if gw.rank() == 0 else start()


@pytest.mark.parametrize("count", [10, 1 << 20])
def test_a_dropped_tensor_lives_until_the_operation_ends_and_no_longer(count):
    out = np.zeros(count, np.float32)

    def start():
        tensor = mine(count)
        gw.allreduce_async(tensor, name="dropped", out=out)
        reference = weakref.ref(tensor)
        del tensor
        assert gw.rank() == 1 or reference() is not None
        return reference

    reference = submit_while_the_peer_waits(start)
    deadline = time.monotonic() + 60
    while gw.allreduce(np.bool_(reference() is not None), op="max"):
        assert time.monotonic() < deadline
    assert_same(out, total(count))


def test_a_large_tensor_is_released_with_no_further_call():
    tensor = mine(1 << 20)
    reference = weakref.ref(tensor)
    gw.allreduce_async(tensor, out=tensor)
    del tensor
    deadline = time.monotonic() + 60
    while reference() is not None:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_swapping_a_torch_tensors_data_does_not_free_what_is_in_flight():
    def start():
        tensor = torch.from_numpy(mine(1 << 24)).clone()  # large enough for free to unmap it
        handle = gw.allreduce_async(tensor, name="swapped")
        tensor.data = torch.zeros(1)
        return handle

    assert_same(submit_while_the_peer_waits(start).wait().numpy(), total(1 << 24))
