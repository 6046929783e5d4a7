"""Sums of squares of gradients that are at hand, precise enough to stand in for the runtime's."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

import gradwire as gw
from gradwire import _core
from gradwire.torch.ops import private
from gradwire.torch.ops.tensors import is_plain_on_host


def of_parameters(parameters: Iterable[Tensor]) -> Tensor:
    """The squared L2 norm of their gradients, as a float64 scalar."""
    on_host = 0.0
    others: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        if hasattr(parameter, "gradwire_anchor") and parameter.differs_by_rank:  # type: ignore[attr-defined]
            raise gw.StateError(
                "a table in an async store has no averaged gradient for max_grad_norm to count: "
                "leave its anchor out of this optimizer"
            )
        values = _real_values(gradient.detach())
        if is_plain_on_host(values):  # where PyTorch would first copy it to float64
            on_host += _core.sum_of_squares(values.contiguous())
        else:
            others.setdefault((values.device, values.dtype), []).append(values)
    norms = [private.foreach_norm(alike, 2, dtype=torch.float64) for alike in others.values()]
    terms = [torch.stack(alike).square().sum() for alike in norms]
    return added([torch.tensor(on_host, dtype=torch.float64, device="cpu"), *terms])


def added(terms: Sequence[Tensor]) -> Tensor:
    """The sum of scalars, on a GPU if one of them is, so that the host need not wait for it."""
    device = next((each.device for each in terms if not each.is_cpu), torch.device("cpu"))
    total = torch.zeros((), dtype=torch.float64, device=device)
    for each in terms:
        total += each if each.is_cpu else each.to(device)
    return total


def _real_values(gradient: Tensor) -> Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
