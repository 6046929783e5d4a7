"""The norm of one reduction's gradients, which is known before most of them have come back.

| A transfer | Its squares come from |
|---|---|
| Exact and dense | The runtime, where each owner squares its sums |
| Through a codec | A sketch of what the ranks gave to the codec |
| Sparse, by rows, or through a compressor in Python | Its result, which must have come back |
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradwire.handle import Handle
from gradwire.torch.gradients import sketch, squares
from gradwire.torch.gradients.bucket import Rules
from gradwire.torch.gradients.transfer import Transfer
from gradwire.torch.ops import operations
from gradwire.torch.ops.tensors import result_of

# Far above what the order of a float64 sum changes, and far below what a float32 can show.
_SAME_SUM = 1e-10


class Norm:
    def __init__(self, rules: Rules, prefix: str, transfers: Sequence[Transfer]) -> None:
        """Collective, but does not wait. The ranks list their transfers in one order."""
        self._exact = [each for each in transfers if each.name_in_norm]
        self._sketched = [(each, each.sketch) for each in transfers if each.sketch is not None]
        self._local = [each for each in transfers if not (each.name_in_norm or each.sketch)]
        self._squares: Handle[Tensor] | None = None
        self._sketch: Handle[Tensor] | None = None
        if self._exact:
            device = min((each.device for each in self._exact), key=lambda each: each.type == "cpu")
            names = [each.name_in_norm for each in transfers if each.name_in_norm]
            self._squares = operations.squared_norm(rules.group, names, f"{prefix}(norm)", device)
        if self._sketched:
            sketches = [each for _, each in self._sketched]
            self._sketch = sketch.reduce(rules.group, f"{prefix}(sketch)", rules.op, sketches)

    def wait(self) -> None:
        for handle in (self._squares, self._sketch):
            if handle is not None:
                result_of(handle)

    def results_needed(self) -> list[Transfer]:
        """The transfers to deliver before squared()."""
        needed = list(self._local)
        for alike in (self._exact, [transfer for transfer, _ in self._sketched]):
            needed += () if all(map(Transfer.is_untouched, alike)) else alike
        return needed

    def squared(self, scale: float, remaining_scale: float) -> Tensor:
        """Of gradients that were sent with a loss scale, of which some may have come off since."""
        terms = [_squares_of(self._local) / remaining_scale**2] if self._local else []
        if self._squares is not None:
            sent = result_of(self._squares) / scale**2
            if all(map(Transfer.is_untouched, self._exact)):
                terms.append(sent)
            else:  # A rank that has only read its gradients must get the others' very bits.
                present = _squares_of(self._exact) / remaining_scale**2
                terms.append(torch.where((present - sent).abs() < _SAME_SUM * sent, sent, present))
        if self._sketch is not None:
            results = [
                each.then_and_now(
                    [slot.parameter.grad for slot in transfer.slots], scale / remaining_scale
                )
                for transfer, each in self._sketched
                if not transfer.is_untouched()
            ]
            terms.append(sketch.squared_norm(result_of(self._sketch), results) / scale**2)
        return squares.added(terms)


def _squares_of(transfers: Sequence[Transfer]) -> Tensor:
    return squares.of_parameters(slot.parameter for each in transfers for slot in each.slots)
