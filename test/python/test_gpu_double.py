"""The bindings and the benchmark with GPU tensors, on the test double of CUDA."""

import json
import re
import struct
import subprocess

import pytest

from launch import STAGED_PACKAGE, run_code, run_program

BUILD = STAGED_PACKAGE.parent
DOUBLE = {"LD_PRELOAD": BUILD / "lib" / "libfake_cuda.so"}

# The double's GPU can reach host memory, so an array only has to claim that it is there.
ON_GPU = """
import ctypes
import numpy as np
import gradwire as gw

class OnGpu:
    def __init__(self, values, device=(2, 0)):
        self.values, self.device = np.array(values), device

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, **_):
        capsule = self.values.__dlpack__()
        pointer_in = ctypes.pythonapi.PyCapsule_GetPointer
        pointer_in.restype = ctypes.c_void_p
        pointer_in.argtypes = ctypes.py_object, ctypes.c_char_p
        (ctypes.c_int32 * 2).from_address(pointer_in(capsule, b"dltensor") + 8)[:] = self.device
        return capsule

def read(result, shape, dtype=np.float32):
    assert result.__dlpack_device__() == (2, 0)
    return gw.allreduce(result, op="max", out=OnGpu(np.zeros(shape, dtype))).values

gw.init()
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_dlpack_tensors_on_a_gpu_go_through_the_collectives_and_the_store(ranks):
    code = """
base = np.arange(6000, dtype=np.float32)
ranks = range(1, gw.size() + 1)
mine = OnGpu(base * (gw.rank() + 1))
gathered = gw.allgather_async(mine).wait_on(0)
assert np.array_equal(read(gathered, 6000 * gw.size()), np.outer(ranks, base).ravel())

handle = gw.allreduce_async(mine, out=mine)
assert handle.wait_on(0) is mine
handle.wait()
assert np.array_equal(mine.values, base * sum(ranks))

kv = gw.KVStore("sync")
kv.init("w", OnGpu(base.reshape(100, 60)))
ids, rows = kv.row_sparse_pull("w", OnGpu([7, 2, 7]))
assert read(ids, 2, np.int64).tolist() == [2, 7]
assert np.array_equal(read(rows, (2, 60)), base.reshape(100, 60)[[2, 7]])
pulled = kv.pushpull("w", OnGpu(base.reshape(100, 60)))
assert np.array_equal(read(pulled, (100, 60)).ravel(), base * gw.size())
kv.close()
"""
    job = run_code(ranks, ON_GPU + code, env=DOUBLE)
    assert ("ranks 0 and 1 share a GPU" in job.stderr) == (ranks == 2)


def test_wait_on_frees_the_name_and_managed_memory_is_on_the_ranks_own_gpu():
    code = """
managed = OnGpu(np.arange(5.0) + gw.rank(), device=(13, 5))
for step in range(50):
    handle = gw.allreduce_async(managed, name="w", op="max", out=managed)
    handle.wait_on(0)
handle.wait()
assert managed.values.tolist() == [1, 2, 3, 4, 5]
"""
    run_code(2, ON_GPU + code, env=DOUBLE)


def test_a_gpu_that_is_not_there_is_refused_and_the_runtime_goes_on():
    code = """
try:
    gw.allreduce(OnGpu([1.0]))
except gw.InvalidArgument as error:
    print(error)
assert gw.allreduce(np.ones(1)) == 1
"""
    job = run_code(None, ON_GPU + code, env={"CUDA_VISIBLE_DEVICES": ""})
    assert "CUDA finds none" in job.stdout or "has no CUDA" in job.stdout


def gpu_code_in(library):
    """The architectures of the machine code and of the PTX, by the headers of its fat binaries."""
    data, found = library.read_bytes(), {1: set(), 2: set()}
    for start in re.finditer(rb"\x50\xed\x55\xba\x01\x00\x10\x00", data):
        at = start.end() + 8
        end = at + struct.unpack_from("<Q", data, start.end())[0]
        while at < end:
            kind, header, payload, architecture = struct.unpack_from("<H2xIQ12xI", data, at)
            found[kind].add(architecture)
            at += header + payload
    return found[2], found[1]


def test_a_default_build_runs_on_a_t4_and_on_every_later_gpu():
    settings = (BUILD / "CMakeCache.txt").read_text()
    nvcc = re.search(r"^CMAKE_CUDA_COMPILER:\w+=(/.*)", settings, re.M)
    if not nvcc or "\nCMAKE_CUDA_ARCHITECTURES:" in settings:
        pytest.skip("this build has no CUDA, or architectures of its own choice")
    listed = subprocess.check_output([nvcc[1], "--list-gpu-code"], text=True, timeout=60)
    known = {int(number) for number in re.findall(r"sm_(\d+)", listed) if int(number) >= 75}
    built, ptx = gpu_code_in(BUILD / "lib" / "libgradwire.so")
    assert 75 in built and ptx == {max(built)}
    # Machine code also runs on the later GPUs of its own major version.
    assert {gpu for gpu in known if not built & set(range(gpu // 10 * 10, gpu + 1))} == set()


def bench(tmp_path, ranks, *arguments):
    report = tmp_path / "report.json"
    command = [BUILD / "bin" / "gradwire-bench", *arguments, "--json", report]
    job = run_program(ranks, *command, env=DOUBLE)
    return job.stdout, json.loads(report.read_text())["results"]


SHORT = ["--device", "cuda", "-b", "40K", "-e", "40K", "-n", "1", "-w", "0"]


def test_the_benchmark_checks_every_codec_on_the_gpu(tmp_path):
    _, rows = bench(tmp_path, None, "codec", *SHORT)
    assert [row["wrong"] for row in rows] == [0] * 8


@pytest.mark.parametrize(("ranks", "has_peer"), [(1, True), (2, False)])
def test_the_benchmark_compares_with_bare_nccl_where_it_is_in_use(tmp_path, ranks, has_peer):
    _, (row,) = bench(tmp_path, ranks, "allreduce", *SHORT)
    assert row["wrong"] == 0
    assert (row["nccl_time_us"] is not None) == has_peer


def test_info_shows_the_route(tmp_path):
    shown, _ = bench(tmp_path, 2, "info")
    assert "staged through pinned memory and MPI, because ranks 0 and 1 share a GPU" in shown


def test_a_profiler_sees_each_stage_as_an_nvtx_range():
    recorder = BUILD / "lib" / "libnvtx_recorder.so"
    if not recorder.exists():
        pytest.skip("this build has no CUDA")
    code = "gw.allreduce(OnGpu(np.ones(9, np.float32)), name='w', compression='2bit')"
    job = run_code(None, ON_GPU + code, env=DOUBLE | {"NVTX_INJECTION64_PATH": recorder})
    begun = dict(re.findall(r"^begin (\d+) (.*)", job.stdout, re.M))
    assert sorted(re.findall(r"^end (\d+)", job.stdout, re.M)) == sorted(begun)
    stages = ["waiting for its stream", "waiting and negotiating", "queued", "in transfer"]
    assert [text for text in begun.values() if text.endswith(": w")] == [f"{s}: w" for s in stages]
    assert {"slice", "encoding"} <= set(begun.values())
