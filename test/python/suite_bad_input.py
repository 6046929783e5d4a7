"""Bad input gets an error that names the cause, and leaves the runtime usable."""

import numpy as np
import pytest

import gradwire as gw
from samples import assert_same, assert_still_works, mine, total

RANKS = (2, 3)


@pytest.fixture(autouse=True)
def _the_next_operation_works():
    yield
    assert_still_works()


def read_only(values):
    values.flags.writeable = False
    return values


X = np.ones((6, 2), np.float32)
REFUSED = {
    "list": lambda: gw.allreduce([1.0, 2.0]),
    "NoneType": lambda: gw.allgather(None),
    "complex64": lambda: gw.allreduce(X.astype(np.complex64)),
    "uint32": lambda: gw.allreduce(X.astype(np.uint32)),
    "object": lambda: gw.allreduce(X.astype(object)),
    "byte order": lambda: gw.allreduce(X.astype(X.dtype.newbyteorder())),
    "aligned": lambda: gw.allreduce(np.frombuffer(bytes(17), np.float32, offset=1)),
    "average": lambda: gw.allreduce(X, op="mean"),
    "read-only": lambda: gw.allreduce(X, out=read_only(X.copy())),
    r"\[2, 6\]": lambda: gw.allreduce(X, out=np.empty((2, 6), np.float32)),
    "float64": lambda: gw.broadcast(X, out=np.empty((6, 2))),
    "root": lambda: gw.broadcast(X, root=gw.size()),
    "splits": lambda: gw.alltoall(X, splits=[1] * gw.size()),
    "integers": lambda: gw.alltoall(X, splits=[1.5, 4.5]),
    "rows": lambda: gw.alltoall(X[:5]),
    "name": lambda: gw.allreduce(X, name="n" * 5000),
    "scale": lambda: gw.allreduce(X.astype(np.int32), prescale=0.5),
    "rank": lambda: gw.new_group([0, gw.size()]),
    "at most": lambda: gw.new_group(range(10**10)),
    "more than the job's": lambda: gw.new_group(range(10**5)),
    "priority must be": lambda: gw.allreduce(X, priority=10**30),
    "NUL": lambda: gw.start_timeline("x\0y"),
    "other end": lambda: gw.send(X, gw.size()),
    "tag": lambda: gw.recv(X.copy(), 0, tag=-1),
    "output is read-only": lambda: gw.recv(read_only(X.copy())),
    "timeout": lambda: gw.world.set_timeout(-1),
    "seconds": lambda: gw.barrier_async().wait_for(float("nan")),
    "topk": lambda: gw.allreduce(X, "x", compression="zip"),
    "threshold": lambda: gw.allreduce(X, "x", compression={"type": "2bit", "threshold": -1}),
    "no option 'ratio'": lambda: gw.allreduce(X, "x", compression={"type": "2bit", "ratio": 0.1}),
    "needs a .type.": lambda: gw.allreduce(X, "x", compression={"threshold": 0.5}),
    "must be a number": lambda: gw.allreduce(X, "x", compression={"type": "topk", "ratio": "few"}),
    "string": lambda: gw.allreduce(X, "x", compression=0.5),
    "int32": lambda: gw.allreduce(X.astype(np.int32), "x", compression="fp16"),
    "max": lambda: gw.allreduce(X, "x", op="max", compression="fp16"),
    "a name": lambda: gw.allreduce(X, compression="2bit"),
    "float32 array": lambda: gw.load_compression_state({"x": np.zeros(3)}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_call_is_refused_with_its_cause(cause):
    with pytest.raises(gw.InvalidArgument, match=cause) as refusal:
        REFUSED[cause]()
    assert isinstance(refusal.value, gw.Error)
    assert isinstance(refusal.value, ValueError)


# What most ranks submit as "w", what the last one submits instead, and what the error must quote.
MISMATCHES = {
    "shape": ({}, {"tensor": X.T}, ["[6, 2]", "[2, 6]"]),
    "dtype": ({}, {"tensor": X.astype(np.float64)}, ["float32", "float64"]),
    "op": ({"op": "min"}, {"op": "max"}, ["min", "max"]),
    "codec": ({"compression": "fp16"}, {"compression": "bf16"}, ["fp16", "bf16"]),
    "root": ({"call": gw.broadcast}, {"call": gw.broadcast, "root": 1}, ["root 0", "root 1"]),
    "collective": ({}, {"call": gw.allgather}, ["allreduce", "allgather"]),
}


@pytest.mark.parametrize("good_steps", [0, 50])
@pytest.mark.parametrize("difference", MISMATCHES)
def test_a_mismatch_shows_every_rank_each_version(difference, good_steps):
    usual, odd, quoted = MISMATCHES[difference]
    name = f"w{len(difference)}.{good_steps}"

    def submit(call=gw.allreduce, tensor=X, **options):
        return call(tensor, name=name, **options)

    for _ in range(good_steps):
        submit(**usual)
    with pytest.raises(gw.MismatchError) as mismatch:
        submit(**(odd if gw.rank() == gw.size() - 1 else usual))
    for text in (name, f"rank {gw.size() - 1}", *quoted):
        assert text in str(mismatch.value)
    assert submit(**usual).shape == X.shape


def test_a_name_that_is_still_pending_is_refused_and_the_first_finishes():
    if gw.rank() == 0:
        first = gw.allreduce_async(mine(3), name="twice")
        with pytest.raises(gw.InvalidArgument, match=r"'twice'.*pending"):
            gw.allreduce_async(mine(3), name="twice")
    gw.barrier()
    assert_same(first.wait() if gw.rank() == 0 else gw.allreduce(mine(3), name="twice"), total(3))


def test_a_wrong_sized_out_that_only_negotiation_reveals_is_an_error_for_its_rank():
    if gw.rank() == 0:
        with pytest.raises(gw.Error, match="out"):
            gw.allgather(X, name="gathered", out=np.empty_like(X))
    else:
        try:
            assert len(gw.allgather(X, name="gathered")) == len(X) * gw.size()
        except gw.MismatchError as error:
            assert "rank 0" in str(error)
