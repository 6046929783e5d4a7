"""Notices that the script has written the weights, as in loading them.

That would pass for a change, which a codec rounds and an outer step magnifies. But a script that
writes after every step, as in clamping, is only training.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from gradwire.torch.ops import private


@dataclass
class Writes:
    #: Whether the next exchange must tell the other ranks of a write.
    is_untold: bool = False
    #: Whether the script wrote before the last step too.
    is_habit: bool = False
    _versions: list[int] | None = None

    def note(self, parameters: Sequence[Tensor]) -> None:
        """Call after each write that is not the script's."""
        self._versions = list(map(private.version, parameters))

    def look(self, parameters: Sequence[Tensor], *, before_step: bool) -> bool:
        """Whether the weights have been replaced since note()."""
        before = self._versions
        self.note(parameters)
        if before is None:
            return False
        is_written = before != self._versions
        is_news = is_written and not self.is_habit
        self.is_habit = is_written if before_step else self.is_habit
        self.is_untold |= is_news
        return is_news
