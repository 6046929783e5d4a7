"""The residuals of one optimizer.

They change only with the steps that are taken, and any one rank can save them for all.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gradwire import _core
from gradwire.group import CompressionState, Group, as_numpy, name_list


class SavedResiduals(NamedTuple):
    """A checkpoint of a ResidualSet, as one rank of `size` made it. Arrays are flat float32."""

    rank: int
    size: int
    own: Mapping[str, Any]
    #: The sum of the other ranks'. None in a checkpoint that is not whole.
    others: Mapping[str, Any] | None


class ResidualSet:
    """An allreduce whose name starts with `prefix` leaves a tentative residual.

    That takes effect at the next commit(). Until then, another allreduce of the name goes on from
    it. Names in the methods are without the prefix. commit(), drop(), release() and close() act on
    what was submitted before them, and do not wait for it.
    """

    def __init__(self, group: Group, kind: str) -> None:
        """`kind` is a word, such as "optimizer".

        The members of `group` must make their sets of one kind in the same order.
        """
        self._native = _core.ResidualSet(group.native, kind)
        self.prefix = self._native.prefix()

    def commit(self, weight: float = 1.0) -> None:
        """The step is taken. Every rank that has not joined commits once in each such step.

        If the step multiplies the results by `weight`, as clipping does, so is what the codecs held
        back of them.
        """
        self._native.commit(weight)

    def drop(self, names: Iterable[str] | None = None) -> None:
        """Forgets the tentative residuals: all, or those of `names`."""
        self._native.drop(name_list(names))

    def release(self, names: Iterable[str] | None = None) -> None:
        """The residuals start again from zero: all, or those of `names`."""
        self._native.release(name_list(names))

    def close(self) -> None:
        """The memory is freed once every rank has closed the set, or let go of it."""
        self._native.close()

    def save(self, *, whole: bool = True) -> SavedResiduals:
        """Not collective. The residuals as of this rank's last commit.

        If `whole`, the other ranks' coordinators add theirs up, once they have made that commit,
        joined or shut down.
        """
        rank, size, own, others = self._native.save(whole)
        return SavedResiduals(rank, size, as_numpy(own), others and as_numpy(others))

    def load(self, saved: SavedResiduals) -> None:
        """Not collective. The rank that saved takes its own; the others share the rest evenly.

        On another number of ranks they all share the sum.
        """
        self._native.load(*saved)

    def gather(self, root: int | None = None) -> list[CompressionState]:
        """Collective. Every rank's residuals: on all ranks, or on `root`, and [] elsewhere."""
        return [as_numpy(state) for state in self._native.gather(root)]

    def load_gathered(self, states: Sequence[Mapping[str, Any]]) -> None:
        """On as many ranks each takes its own; on another number they share the sum evenly."""
        self._native.load_gathered(states)
