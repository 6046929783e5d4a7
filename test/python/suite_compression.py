"""Codecs by their Python spellings, and residuals that are saved, restored and released."""

import pickle

import numpy as np
import pytest

import gradwire as gw
from samples import assert_same

RANKS = (1, 3)


@pytest.fixture(autouse=True)
def _no_residuals():
    gw.release_compression_state()


def gradient(rank):
    """Multiples of 1/64, so that sums are exact in any order."""
    return (np.random.default_rng(rank).permutation(200) - 100.25).astype(np.float32) / 16


def largest(x, count):
    return np.where(abs(x) >= np.sort(abs(x))[-count], x, 0)


@pytest.mark.parametrize(
    ("text", "options", "sent"),
    [
        ("2bit:2", {"type": "2bit", "threshold": 2}, lambda x: 2 * np.sign(x) * (abs(x) >= 2)),
        ("threshold:3", {"type": "threshold", "threshold": 3}, lambda x: x * (abs(x) >= 3)),
        ("topk:0.25", {"type": "topk", "ratio": 0.25}, lambda x: largest(x, 50)),
        ("fp16", {"type": "fp16"}, lambda x: x),
    ],
)
def test_strings_and_dicts_name_the_same_codecs(text, options, sent):
    expected = sum(sent(gradient(rank)) for rank in range(gw.size()))
    assert_same(gw.allreduce(gradient(gw.rank()), "a", compression=text), expected)
    assert_same(gw.allreduce(gradient(gw.rank()), "b", compression=options), expected)
    codec = gw.parse_compression(options)
    assert pickle.loads(pickle.dumps(codec)) == codec == gw.parse_compression(text)


def test_error_feedback_carries_what_was_not_sent():
    def sends(compression):
        steps = (np.float32([value]) for value in (0.4, 0.2, 0.2, 0.5))
        return [gw.allreduce(x, "g", op="average", compression=compression)[0] for x in steps]

    assert sends({"type": "2bit", "error_feedback": False}) == [0, 0, 0, 0.5]
    assert gw.compression_state() == {}
    assert sends("2bit:0.5") == [0, 0.5, 0, 0.5]


def test_residuals_are_saved_restored_and_released():
    x = gradient(gw.rank())
    for name in "ab":
        gw.allreduce(x, name, compression="threshold:3")
    saved = pickle.loads(pickle.dumps(gw.compression_state()))
    assert_same(saved["a"], x * (abs(x) < 3))
    assert [*gw.compression_state(["b", "absent"])] == ["b"]

    second_step = gw.allreduce(x, "a", compression="threshold:3")
    gw.release_compression_state("a")
    assert [*gw.compression_state()] == ["b"]
    gw.load_compression_state(saved)
    assert_same(gw.allreduce(x, "a", compression="threshold:3"), second_step)


def test_gathered_residuals_return_to_their_ranks_or_are_shared_out():
    gw.load_compression_state({"a": gradient(gw.rank())})
    states = gw.gather_compression_state()
    assert_same(np.stack([s["a"] for s in states]), np.stack([*map(gradient, range(gw.size()))]))

    gw.release_compression_state()
    gw.load_gathered_compression_state(states)
    assert_same(gw.compression_state()["a"], gradient(gw.rank()))

    gw.load_gathered_compression_state([{"a": gradient(rank)} for rank in range(2)])
    share = (gradient(0) + gradient(1)) / gw.size()
    np.testing.assert_allclose(gw.compression_state()["a"], share, rtol=1e-6)
