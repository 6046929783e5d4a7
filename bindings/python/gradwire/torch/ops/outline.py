"""Takes a state_dict apart into JSON and tensors, so that it travels with nothing unpickled.

In the JSON every list is [kind, member, ...], and a tensor is its place in the list of tensors.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradwire.errors import InvalidArgument

_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, bytes, torch.Size)}


def describe(state: object) -> tuple[str, list[Tensor]]:
    """The outline of `state`, and its tensors. What cannot be described, allocate() refuses."""
    tensors: list[Tensor] = []

    def outline(value: Any) -> Any:
        match value:
            case None | bool() | int() | float() | str():
                return value
            case np.generic():
                return outline(value.item())
            case np.ndarray() if value.dtype.kind in "biuf":
                return ["array", outline(torch.tensor(value, device="cpu"))]
            case Tensor(is_sparse=True):
                entries = value.coalesce()
                return ["sparse", *map(outline, (entries.indices(), entries.values(), value.shape))]
            case Tensor(layout=torch.strided):
                tensors.append(value)
                return ["tensor", len(tensors) - 1]
            case torch.dtype() | torch.device():
                return [type(value).__name__, str(value)]
            case Mapping():
                return ["dict", *map(outline, value.items())]
        if type(value) not in _COLLECTIONS.values():
            raise TypeError(type(value).__name__)
        return [type(value).__name__, *map(outline, value)]

    try:
        outlined = outline(state)
    except TypeError as stranger:
        return json.dumps({"refused": str(stranger)}), []
    listed = [(tensor.shape, str(tensor.dtype), tensor.device.type) for tensor in tensors]
    return json.dumps({"state": outlined, "tensors": listed}), tensors


def allocate(text: str) -> list[Tensor]:
    """Room for the tensors of an outline."""
    described = json.loads(text)
    if "refused" in described:
        raise InvalidArgument(
            f"the state holds a {described['refused']}, which only pickle could send: load what "
            "broadcast_object() returns for its state_dict()"
        )
    listed = described["tensors"]
    return [torch.empty(shape, dtype=_DTYPES[dtype], device=on) for shape, dtype, on in listed]


def rebuild(text: str, tensors: Sequence[Tensor]) -> Any:
    """The state that an outline and its tensors stand for."""
    makers: dict[str, Callable[[Any], Any]] = {
        **_COLLECTIONS,
        "dict": dict,
        "tensor": lambda members: tensors[members[0]],
        "array": lambda members: members[0].numpy(),
        "sparse": lambda members: torch.sparse_coo_tensor(*members, check_invariants=True),
        "dtype": lambda members: _DTYPES[members[0]],
        "device": lambda members: torch.device(members[0]),
    }

    def value_of(outline: Any) -> Any:
        if not isinstance(outline, list):
            return outline
        kind, *members = outline
        return makers[kind]([value_of(member) for member in members])

    return value_of(json.loads(text)["state"])
