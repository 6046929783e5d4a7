"""The one small operation of each step, in which the ranks say which gradients they have.

It lets a parameter that no rank used keep `grad is None` at no cost in bytes, and carries the few
flags on which all ranks must act alike.
"""

from collections.abc import Sequence

import gradwire as gw
from gradwire.torch.gradients.bucket import DENSE, Bundle, Rules

# Above every gradient, whose priorities are at most 0: no result is used before the census is in.
_PRIORITY = 1
_HEADER = 3
_IS_DENSE = bytes(kind == DENSE for kind in range(256))


class Census:
    """The maximum over the ranks of a few flags and of each parameter's kind of gradient."""

    def __init__(
        self, rules: Rules, name: str, bundles: Sequence[Bundle], discards: int, overflow: bool
    ) -> None:
        kinds = b"".join([bundle.kinds for bundle in bundles])
        self._rules, self._bundles, self._count = rules, bundles, len(kinds)
        self._discards = bytes([discards % 256, 255 - discards % 256])
        self._answer = bytearray(
            self._discards + bytes([overflow]) + kinds + kinds.translate(_IS_DENSE)
        )
        self.operation = rules.group.native.allreduce_async(
            self._answer, self._answer, name, _PRIORITY, "max", 1.0, 1.0, None
        )
        self._checked = False

    def wait(self) -> None:
        """Raises MismatchError if the ranks' operations of this step do not belong together."""
        if self._checked:
            return
        self.operation.wait()
        if self._answer[:2] != self._discards:
            raise gw.MismatchError(
                "only some ranks dropped gradients that were being reduced (zero_grad() between "
                "backward() and step()): drop them on all, or run that pass under no_sync()"
            )
        kinds = self._answer[_HEADER : _HEADER + self._count]
        if max(kinds, default=0) > DENSE and not self._rules.sparse_as_dense:
            slots = [slot for bundle in self._bundles for slot in bundle.slots]
            dense = self._answer[_HEADER + self._count :]
            for slot, kind, is_dense in zip(slots, kinds, dense, strict=True):
                if kind > DENSE and is_dense:
                    raise gw.MismatchError(
                        f"the gradient of '{slot.name}' is sparse on some ranks and dense on "
                        "others: build its module with sparse=False"
                    )
        self._checked = True

    def kinds(self, start: int, count: int) -> bytearray:
        """The kinds of `count` parameters, from position `start` among the bundles' members."""
        self.wait()
        return self._answer[_HEADER + start : _HEADER + start + count]

    def overflowed(self) -> bool:
        """Whether any rank reported a gradient that is not finite."""
        self.wait()
        return bool(self._answer[2])
