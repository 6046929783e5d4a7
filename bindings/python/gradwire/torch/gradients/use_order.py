"""Learns the order in which a model uses its parameters, and turns it into priorities.

Autograd walks the forward pass in reverse, and a gradient is complete only once the earliest use
of its parameter has been reached. So gradients arrive in the reverse order of first use, whatever
the order of declaration, for tied weights too, and from the very first step.
"""

from collections.abc import Iterable

from torch import Tensor


class UseOrder:
    """The parameter that is used first has priority 0, the next one -1, and so on."""

    def __init__(self, parameters: Iterable[Tensor] = ()) -> None:
        """Until their gradients are seen, the parameters rank in the order given."""
        self._priorities = {id(parameter): -index for index, parameter in enumerate(parameters)}
        self._arrivals = 0

    def arrived(self, parameter: Tensor) -> int:
        """Call from the gradient hook, once a step for each parameter. Returns its priority."""
        self._arrivals += 1
        priority = min(self._arrivals - len(self._priorities), 0)
        self._priorities[id(parameter)] = priority
        return priority

    def next_step(self) -> None:
        """Call between one step's gradients and the next's."""
        self._arrivals = 0

    def priority(self, parameter: Tensor) -> int:
        """The priority that the parameter last had."""
        return self._priorities[id(parameter)]

    def sorted(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """The parameters in the order in which the next forward pass should need them."""
        return sorted(parameters, key=self.priority, reverse=True)
