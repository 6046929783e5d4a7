"""Sums of squares of gradients that are at hand, precise enough to stand in for the runtime's."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

import gradwire as gw
from gradwire.torch.ops import private

# A host converts a tensor to float64 before it squares it. This much stays in the cache.
_PART_ELEMENTS = 1 << 15


def of_parameters(parameters: Iterable[Tensor]) -> Tensor:
    """The squared L2 norm of their gradients, as a float64 scalar."""
    parts: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        if hasattr(parameter, "gradwire_anchor") and parameter.differs_by_rank:  # type: ignore[attr-defined]
            raise gw.StateError(
                "a table in an async store has no averaged gradient for max_grad_norm to count: "
                "leave its anchor out of this optimizer"
            )
        values = _real_values(gradient.detach())
        is_large = values.is_cpu and values.numel() > _PART_ELEMENTS
        alike = parts.setdefault((values.device, values.dtype), [])
        alike += torch.split(values.reshape(-1), _PART_ELEMENTS) if is_large else [values]
    norms = [private.foreach_norm(alike, 2, dtype=torch.float64) for alike in parts.values()]
    return added([torch.stack(alike).square().sum() for alike in norms])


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
