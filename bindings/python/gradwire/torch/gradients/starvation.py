"""Tells a job whose codec lets almost nothing through. A sample of the results shows that."""

import warnings
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

_STEPS = 80
_SAMPLED = 509  # a prime, so that the sample does not keep to some columns
# An adaptive optimizer needs every weight's gradient often. SGD only needs it in the end.
_MOST_STARVED_IF_ADAPTIVE, _MOST_STARVED = 0.5, 0.99


class Starvation:
    """Watches the first steps of one optimizer."""

    def __init__(self) -> None:
        self._steps = 0
        #: By name: the codec, the elements, and which of those sampled have ever been other than 0.
        self._reached: dict[str, tuple[str, int, Tensor]] = {}

    @property
    def is_watching(self) -> bool:
        return self._steps < _STEPS

    def note(self, name: str, spelling: str, result: Tensor) -> None:
        if self.is_watching and not result.is_sparse and result.numel() > 0:
            reached = _sample(result.detach()) != 0
            if name in self._reached:
                reached |= self._reached[name][2].to(reached.device)
            self._reached[name] = spelling, result.numel(), reached

    def count_step(
        self, optimizer: Optimizer, residuals: Callable[[], Mapping[str, Tensor]]
    ) -> None:
        """May wait for operations in flight. `residuals` gives this rank's, by the same names."""
        self._steps += 1
        if self._steps != _STEPS or not self._reached:
            return
        held, watched, self._reached = residuals(), self._reached, {}
        starved = 0.0
        for name, (_, elements, reached) in watched.items():
            # A weight whose gradient was zero, such as a row that nobody looked up, lacks nothing.
            is_owed = _sample(held[name]) != 0 if name in held else True
            starved += elements * (~reached.cpu() & is_owed).float().mean().item()
        share = starved / sum(elements for _, elements, _ in watched.values())
        is_adaptive = any("eps" in group or "betas" in group for group in optimizer.param_groups)
        if share > (_MOST_STARVED_IF_ADAPTIVE if is_adaptive else _MOST_STARVED):
            codecs = ", ".join(sorted({spelling for spelling, _, _ in watched.values()}))
            warnings.warn(
                f"the codec {codecs} lets almost nothing through: in {_STEPS} steps {share:.0%} of "
                f"the weights have had no gradient, which starves {type(optimizer).__name__}. Take "
                'compression="int4", and LocalStepOptimizer with it for still fewer bytes',
                stacklevel=1,
            )


def _sample(tensor: Tensor) -> Tensor:
    positions = torch.arange(_SAMPLED, device=tensor.device) * tensor.numel() // _SAMPLED
    return tensor.take(positions)
