"""The error-feedback residuals of one optimizer or DDP hook, and their form in a state_dict.

A pass leaves tentative residuals, which take effect only if its step is taken.

A state_dict holds one of these, each with flat float32 tensors by parameter name:

- `{"version": 2, "rank", "size", "local", "others"}`: one rank's, and the sum of the others'.
- `{"gathered": [...]}`: every rank's.
- `{"rank", "local"}`, with no version: one rank's alone. It is only read.
"""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

import gradwire as gw

_VERSION = 2
_FORMS = ({"version", "rank", "size", "local", "others"}, {"gathered"}, {"rank", "local"})


class Residuals:
    """The names under which one owner reduces its gradients, and the residuals kept under them."""

    def __init__(self, group: gw.Group, kind: str) -> None:
        """The members of `group` must build their owners of one `kind` in the same order.

        On any other rank nothing may be tracked.
        """
        self.group = group
        self._parameters: dict[str, Tensor] = {}
        #: Whether they come from a checkpoint, and no step has been taken since.
        self.are_loaded = False
        self.prefix = ""
        if group.rank() >= 0:
            self._set = gw.ResidualSet(group, kind)
            self.prefix = self._set.prefix

    def __bool__(self) -> bool:
        return bool(self._parameters)

    def track(self, parameters: Mapping[str, Tensor]) -> None:
        """Names all parameters whose codecs keep residuals. Those of any others are freed."""
        gone = [name for name, old in self._parameters.items() if parameters.get(name) is not old]
        if gone:
            self._set.release(gone)
        self._parameters = dict(parameters)

    def drop(self, names: Iterable[str] | None = None) -> None:
        """Forgets the tentative residuals: all, or those of `names`."""
        listed = list(self._parameters if names is None else names)
        if listed and self:
            self._set.drop(listed)

    def commit(self, weight: float = 1.0, *, with_absent: bool = False) -> None:
        """The step is taken, by the parameters that have a gradient or `with_absent` by all.

        It has clipped the gradients to `weight` times their size.
        """
        if self:
            if not with_absent:
                self.drop([name for name, each in self._parameters.items() if each.grad is None])
            self._set.commit(weight)
            self.are_loaded = False

    def release(self) -> None:
        """Frees the residuals. They start again from zero."""
        if self:
            self._set.release()

    def own(self) -> dict[str, Tensor]:
        """This rank's, as of the last step."""
        return _as_tensors(self._set.save(whole=False).own) if self else {}

    def names_by_id(self) -> dict[int, str]:
        """The names of the parameters that have residuals."""
        return {id(parameter): name for name, parameter in self._parameters.items()}

    def own_state_dict(self, own: Mapping[str, Tensor]) -> dict[str, Any]:
        """A state_dict from which this rank loads `own`."""
        return {"rank": self.group.rank(), "local": own}

    def state_dict(self) -> dict[str, Any]:
        """A whole checkpoint as of the last step. It is not collective."""
        if self:
            rank, size, local, others = self._set.save()
        else:
            rank, size, local, others = self.group.rank(), self.group.size(), {}, {}
        return {
            "version": _VERSION,
            "rank": rank,
            "size": size,
            "local": _as_tensors(local),
            "others": _as_tensors(others or {}),
        }

    def gather_state_dict(self) -> dict[str, Any]:
        """Collective. The first rank gets every rank's apart; the others get their state_dict()."""
        states = self._set.gather(root=0) if self else []
        return {"gathered": list(map(_as_tensors, states))} if states else self.state_dict()

    def check(self, state: Mapping[str, Any] | None) -> None:
        """Raises InvalidArgument if load_state_dict() would refuse `state`."""
        if state is None:
            return
        if isinstance(state, Mapping) and state.get("version", _VERSION) != _VERSION:
            raise gw.InvalidArgument(
                f"the residuals in this state_dict have the format {state['version']!r}, and this "
                f"gradwire reads up to {_VERSION}: upgrade it"
            )
        if not isinstance(state, Mapping) or set(state) not in _FORMS:
            raise gw.InvalidArgument("the residuals in this state_dict were not saved by gradwire")
        for residuals in _parts(state):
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
        """Replaces the residuals with those of any form of state_dict; with zeros for None."""
        self.check(state)
        parts = [] if state is None else _parts(state)
        strangers = sorted({name for each in parts for name in each} - self._parameters.keys())
        if strangers:
            warnings.warn(
                f"dropping the saved residuals of {len(strangers)} parameters, such as "
                f"'{strangers[0]}', that have no codec with error feedback here",
                stacklevel=3,
            )
        if not self:
            return
        self.are_loaded = state is not None
        known = list(map(self._known, parts))
        if state is None:
            self.release()
        elif "gathered" in state:
            self._set.load_gathered(known)
        elif "version" in state:
            self._set.load(gw.SavedResiduals(state["rank"], state["size"], *known))
        else:
            self._load_one_rank(state["rank"], known[0])

    def _load_one_rank(self, saver: int, residuals: Mapping[str, Tensor]) -> None:
        rank = self.group.rank()
        if saver != rank and residuals:
            warnings.warn(
                f"rank {rank} starts with no residuals, because this state_dict of an earlier "
                f"gradwire has only those of rank {saver}",
                stacklevel=4,
            )
        own = residuals if saver == rank else {}
        self._set.load(gw.SavedResiduals(rank, self.group.size(), own, None))

    def _known(self, residuals: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: residual.to("cpu", torch.float32).reshape(-1)
            for name, residual in residuals.items()
            if name in self._parameters
        }


def holds_anything(state: Mapping[str, Any] | None) -> bool:
    """Whether a state_dict may have a residual that is not zero, on any rank."""
    if state is None:
        return False
    # One rank's alone says nothing of the others', and all must come to the same answer.
    return set(state) == _FORMS[-1] or any(t.any() for part in _parts(state) for t in part.values())


def _parts(state: Mapping[str, Any]) -> list[Mapping[str, Tensor]]:
    return list(state.get("gathered", [state[key] for key in ("local", "others") if key in state]))


def _as_tensors(residuals: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(residual) for name, residual in residuals.items()}
