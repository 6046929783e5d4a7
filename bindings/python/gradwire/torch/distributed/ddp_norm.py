"""The norm of a DDP model's averaged gradient, for ddp_hook's max_grad_norm.

DDP has every result by the end of backward(), so only a codec hides any of the gradient.
"""

from collections.abc import Collection, Mapping

from torch import Tensor

import gradwire as gw
from gradwire.handle import Handle
from gradwire.torch.gradients import sketch, squares
from gradwire.torch.gradients.sketch import Sketch
from gradwire.torch.ops.tensors import result_of


class DdpNorm:
    def __init__(self, group: gw.Group, prefix: str, parameters: Mapping[str, Tensor]) -> None:
        self._group, self._prefix, self._parameters = group, prefix, parameters
        #: Of the last pass that was reduced, by the names of the parameters that have a codec.
        self._sketches: dict[str, Sketch] = {}
        self._reduced: Handle[Tensor] | None = None

    def before_sending(self, name: str, gradient: Tensor, *, adds_to_result: bool) -> None:
        earlier = self._sketches.get(name) if adds_to_result else None
        self._sketches[name] = Sketch(self._group, [name], [gradient], earlier)

    def after_sending(self) -> list[Handle[Tensor]]:
        """Collective. Returns what the pass must wait for."""
        if not self._sketches:
            return []
        sketches = [self._sketches[name] for name in sorted(self._sketches)]
        self._reduced = sketch.reduce(self._group, f"{self._prefix}(sketch)", "average", sketches)
        return [self._reduced]

    def after_results(self) -> None:
        for name, each in self._sketches.items():
            each.note_result([self._parameters[name].grad], "average")

    def end_step(self) -> None:
        self._sketches, self._reduced = {}, None

    def squared(self, scale: float, unscaled: Collection[int], counted: set[int]) -> Tensor:
        """The gradients were sent with `scale`, which has come off those of `unscaled` since."""
        scaled, plain, results = list[Tensor](), list[Tensor](), []
        for name, parameter in self._parameters.items():
            is_unscaled = id(parameter) in unscaled
            if self._reduced is not None and name in self._sketches:
                results.append(
                    self._sketches[name].then_and_now([parameter.grad], scale if is_unscaled else 1)
                )
            elif id(parameter) not in counted:
                (plain if is_unscaled else scaled).append(parameter)
            counted.add(id(parameter))
        terms = [squares.of_parameters(plain), squares.of_parameters(scaled) / scale**2]
        if self._reduced is not None:
            terms.append(sketch.squared_norm(result_of(self._reduced), results) / scale**2)
        return squares.added(terms)
