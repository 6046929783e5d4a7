"""Horovod's reduction operators, and the runtime's names for them."""

import enum
import warnings

from gradwire.errors import InvalidArgument


class ReduceOp(enum.IntEnum):
    """The values are Horovod's."""

    Average = 0
    Sum = 1
    Adasum = 2
    Min = 3
    Max = 4
    Product = 5


Average, Sum, Adasum, Min, Max, Product = ReduceOp

_NAMES: dict[object, str] = {op: op.name.lower() for op in ReduceOp if op is not Adasum}
_NAMES.update({name: name for name in _NAMES.values()})
_NAMES[None] = "average"


def op_name(op: ReduceOp | str | None, average: bool | None = None) -> str:
    """The runtime's name for `op`, or for the older argument `average` that it replaced."""
    if average is not None:
        if op is not None:
            raise InvalidArgument("give either op or average, not both")
        warnings.warn("`average` is deprecated: use `op`", DeprecationWarning, stacklevel=3)
        return "average" if average else "sum"
    name = _NAMES.get(op)
    if name is not None:
        return name
    if op == Adasum:
        raise InvalidArgument("gradwire does not offer Adasum: use op=Average")
    raise InvalidArgument(f"op must be Average, Sum, Min, Max or Product, not {op!r}")
