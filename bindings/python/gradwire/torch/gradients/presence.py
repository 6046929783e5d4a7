"""The one small operation of each reduction, in which the ranks say which gradients they have.

It lets a parameter that no rank used keep `grad is None` at no cost in bytes. A few values that
must be the same on all ranks ride along: the maxima of x and of -x tell whether they are.
"""

import functools
import json
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

import gradwire as gw
from gradwire.torch.gradients.layout import Layout
from gradwire.torch.ops.operations import URGENT

Floats: TypeAlias = NDArray[np.float32]

# What a rank has for a parameter. A sparse gradient is SPARSE plus its sparse dimensions.
ABSENT, DENSE, SPARSE = 0, 1, 2

_HEADER = 10


def maximum(group: gw.Group, name: str, values: Floats) -> gw.Handle[Floats]:
    """Starts replacing a few values with their maxima over the ranks, ahead of any gradient."""
    operation = group.native.allreduce_async(values, values, name, URGENT, "max", 1.0, 1.0, None)
    return gw.Handle((operation,), lambda: values)


class Presence:
    """Each parameter's kind of gradient on any rank, and the range of its sampled weights."""

    def __init__(
        self,
        group: gw.Group,
        name: str,
        layout: Layout,
        kinds: bytes = b"",
        samples: Floats | None = None,
        earlier_reductions: int = 0,
        wishes: bytes = b"",
    ) -> None:
        """With no `kinds`, it only compares the layouts."""
        self._group, self._name, self._layout, self._count = group, name, layout, len(kinds)
        self._wishes = slice(_HEADER + 2 * len(kinds), _HEADER + 2 * len(kinds) + len(wishes))
        header = (*layout.digest, *layout.format_digest, earlier_reductions)
        self._header = [sign * value for value in header for sign in (1, -1)]
        mine = np.frombuffer(kinds, np.uint8)
        parts: list[ArrayLike] = [
            self._header,
            mine,
            mine == DENSE,
            list(wishes),
            *(() if samples is None else [samples]),
        ]
        self._answer = np.concatenate(parts, dtype=np.float32)
        self._mine = self._answer.tobytes()
        self.handle = maximum(group, name, self._answer)
        self._has_only_dense = kinds.count(DENSE) == len(kinds)
        self._is_checked = False
        self._mismatch: str | None = None

    def wait(self) -> None:
        """Raises MismatchError if the ranks' operations do not belong together."""
        if not self._is_checked:
            self._mismatch = self._compare()
            self._is_checked = True
        if self._mismatch is not None:
            raise gw.MismatchError(self._mismatch)

    @functools.cached_property
    def is_unanimous(self) -> bool:
        """Whether no rank has said more than this one, as in nearly every step."""
        self.wait()
        return self._answer.tobytes() == self._mine

    def kinds(self, start: int, count: int) -> list[int]:
        """Of `count` parameters from position `start`: DENSE if it is so on any rank."""
        highest, is_dense = self._kinds()[:, start : start + count]
        return list(map(int, np.where(is_dense, DENSE, highest)))

    @functools.cached_property
    def first_of_mixed_layouts(self) -> str | None:
        """The name of a parameter whose gradient is sparse on some ranks and dense on others."""
        if self._has_only_dense and self.is_unanimous:
            return None
        highest, is_dense = self._kinds()
        mixed = (highest * is_dense).argmax()
        return self._layout.slots[mixed].name if highest[mixed] * is_dense[mixed] > DENSE else None

    def wishes(self) -> list[int]:
        """The highest of the ranks'."""
        self.wait()
        return list(map(int, self._answer[self._wishes]))

    def samples(self) -> Floats:
        self.wait()
        return self._answer[self._wishes.stop :]

    def _kinds(self) -> Floats:
        self.wait()
        return self._answer[_HEADER : _HEADER + 2 * self._count].reshape(2, -1)

    def _compare(self) -> str | None:
        try:
            header = self.handle.wait()[:_HEADER].tolist()
        except gw.MismatchError:  # the ranks have different numbers of parameters
            return self._first_difference()
        if header[:4] != self._header[:4]:
            return self._first_difference()
        if header[8:] != self._header[8:]:
            return (
                "the ranks have reduced the gradients of different numbers of backward passes "
                "since their last step(): run a pass that only some ranks make under no_sync()"
            )
        formats_agree = header[4:8] == self._header[4:8]
        if self._layout.formats_agree is None:
            self._layout.agree(formats_agree)
        elif self._layout.formats_agree and not formats_agree:
            return "the memory formats of the ranks' parameters no longer agree"
        return None

    def _first_difference(self) -> str:
        line = json.dumps([gw.rank(), self._layout.descriptions]) + "\n"
        lines = self._group.allgather(line.encode(), f"{self._name}.details").splitlines()
        ranks: dict[int, dict[str, str]] = dict(map(json.loads, lines))
        for name in sorted({name for described in ranks.values() for name in described}):
            versions: dict[str, list[int]] = {}
            for rank, described in ranks.items():
                versions.setdefault(described.get(name, "absent or frozen"), []).append(rank)
            if len(versions) > 1:
                listed = "; ".join(f"{text} on ranks {who}" for text, who in versions.items())
                return f"the ranks' optimizers disagree on the parameter '{name}': {listed}"
        return "the ranks' optimizers differ in an option, or from that of a rank that joined"
