"""Saves and restores the error-feedback residuals of one optimizer or DDP hook.

The runtime keeps residuals by operation name. A checkpoint keeps them by parameter name, so it
does not matter how many optimizers the program that loads it has built before.
"""

import collections
import contextlib
import itertools
import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

import gradwire as gw

_counters: dict[tuple[str, tuple[int, ...]], "itertools.count[int]"] = collections.defaultdict(
    itertools.count
)
# The garbage collector may run anywhere, even inside a call to the runtime, so it only leaves word.
_orphans: list[tuple[gw.Group, list[str]]] = []


class Residuals:
    """The names under which one owner reduces its gradients, and the residuals kept under them."""

    def __init__(self, group: gw.Group, kind: str) -> None:
        """The ranks of `group` must build their owners of one `kind` in the same order."""
        _release_orphans()
        self._group = group
        self.prefix = f"{kind}{next(_counters[kind, tuple(group.ranks())])}/"
        self._parameters: dict[str, Tensor] = {}
        self._keys: list[str] = []
        weakref.finalize(self, _orphans.append, (group, self._keys))

    def __bool__(self) -> bool:
        return bool(self._keys)

    def track(self, parameters: Iterable[tuple[str, Tensor]]) -> None:
        """Adds parameters whose codecs keep residuals."""
        self._parameters.update(parameters)
        self._keys[:] = [self.prefix + name for name in self._parameters]

    def untrack(self, names: Iterable[str]) -> None:
        """Frees the residuals of these parameters, and forgets them."""
        gone = [name for name in names if self._parameters.pop(name, None) is not None]
        self._group.release_compression_state([self.prefix + name for name in gone])
        self.track(())

    def release(self) -> None:
        """Frees the residuals. They start again from zero."""
        if self._keys:
            self._group.release_compression_state(self._keys)

    def state_dict(self) -> dict[str, Any]:
        """This rank's residuals, marked as its own."""
        mine = self._by_parameter(self._group.compression_state(self._keys))
        return {"rank": self._group.rank(), "local": mine}

    def gather_state_dict(self) -> dict[str, Any]:
        """Collective. Every rank's residuals."""
        states = self._group.gather_compression_state(self._keys)
        return {"gathered": [self._by_parameter(state) for state in states]}

    def check(self, state: Mapping[str, Any] | None) -> None:
        """Raises InvalidArgument if load_state_dict() would refuse `state`."""
        if state is None:
            return
        if not isinstance(state, Mapping) or set(state) not in ({"rank", "local"}, {"gathered"}):
            raise gw.InvalidArgument("the residuals in this state_dict were not saved by gradwire")
        for residuals in state.get("gathered") or [state.get("local", {})]:
            for name, residual in residuals.items():
                parameter = self._parameters.get(name)
                if parameter is None or is_lazy(parameter):
                    continue
                if residual.numel() != parameter.numel():
                    raise gw.InvalidArgument(
                        f"the saved residual of '{name}' has {residual.numel()} elements, but the "
                        f"parameter has {parameter.numel()}"
                    )

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Replaces the residuals with those of either kind of state_dict; with zeros for None."""
        self.check(state)
        self.release()
        if state is None:
            return
        saved = state.get("gathered") or [state.get("local", {})]
        strangers = sorted({name for each in saved for name in each} - self._parameters.keys())
        if strangers:
            warnings.warn(
                f"dropping the saved residuals of {len(strangers)} parameters, such as "
                f"'{strangers[0]}', that have no codec with error feedback here",
                stacklevel=3,
            )
        if "gathered" in state:
            self._group.load_gathered_compression_state([self._by_key(each) for each in saved])
        elif state["rank"] == self._group.rank():
            self._group.load_compression_state(self._by_key(state["local"]))
        elif state["local"]:
            warnings.warn(
                f"rank {self._group.rank()} starts with no residuals, because this state_dict has "
                f"those of rank {state['rank']}; save gather_state_dict() to keep every rank's",
                stacklevel=3,
            )

    def _by_parameter(self, state: Mapping[str, Any]) -> dict[str, Tensor]:
        return {key.removeprefix(self.prefix): torch.from_numpy(v) for key, v in state.items()}

    def _by_key(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            self.prefix + name: residual.to("cpu", torch.float32).reshape(-1)
            for name, residual in state.items()
            if name in self._parameters
        }


def _release_orphans() -> None:
    while _orphans:
        group, keys = _orphans.pop()
        with contextlib.suppress(gw.Error):  # the group has ended, and its residuals with it
            group.release_compression_state(keys)
