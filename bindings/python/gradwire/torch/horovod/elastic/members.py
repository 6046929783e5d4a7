"""How each kind of a state's attributes is saved, loaded, and made equal on all ranks."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

import gradwire as gw
from gradwire.torch.horovod import state
from gradwire.torch.horovod.objects import broadcast_object
from gradwire.torch.optim.local.optimizer import LOCAL_STEPS_KEY, Local
from gradwire.torch.optim.optimizer import RESIDUALS_KEY, Distributed
from gradwire.torch.store.optimizer import StoreOptimizer

Members = Mapping[str, Any]
#: A rank's residuals, by the name of their optimizer or hook.
Share = dict[str, dict[str, Tensor]]


def has_state_dict(value: object) -> bool:
    """Such a member is loaded in place, so that the script's other names for it stay good."""
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def stores(members: Members) -> list[gw.KVStore]:
    return [value for value in members.values() if isinstance(value, gw.KVStore)]


def local_optimizers(members: Members) -> list[Local]:
    """Under these each rank has weights of its own."""
    return [value for value in members.values() if isinstance(value, Local)]


def _without_stores(members: Members) -> dict[str, Any]:
    """Models come first: an optimizer's state belongs to their weights."""
    kept = {k: v for k, v in members.items() if not isinstance(v, gw.KVStore | StoreOptimizer)}
    return dict(sorted(kept.items(), key=lambda entry: not isinstance(entry[1], nn.Module)))


def _has_share(value: Any) -> bool:
    return not isinstance(value, Local) and getattr(value, "has_own_share", False)


def save(members: Members) -> tuple[dict[str, Any], Share]:
    """What the ranks have alike, and what is this one's own. Neither is a copy."""
    alike, share = {}, {}
    for name, value in _without_stores(members).items():
        if _has_share(value):
            alike[name], share[name] = value.state_dict_with([]), value.own_share()
        else:
            alike[name] = value.state_dict() if has_state_dict(value) else value
    return alike, share


def load(
    owner: object, members: Members, saved: Members, shares: Sequence[Share], *, is_own: bool
) -> None:
    """Collective. This rank takes on the sum of `shares`. `is_own`: it has saved `saved` itself."""
    for name in dict.fromkeys([*_without_stores(members), *saved]):
        if name not in saved:
            raise gw.CheckpointError(f"the commit has no '{name}': it has {sorted(saved)}")
        value, entry = members.get(name), saved[name]
        if not has_state_dict(value):
            setattr(owner, name, entry)
            continue
        if _has_share(value):
            own = {"rank": gw.rank(), "local": _added([share.get(name, {}) for share in shares])}
            entry = {**entry, RESIDUALS_KEY: own} if isinstance(value, Distributed) else own
        elif isinstance(value, Local) and LOCAL_STEPS_KEY in entry:
            # A residual is part of one rank's changes, and must not be sent by two.
            entry[LOCAL_STEPS_KEY] |= {"rank": gw.rank() if is_own else -1, "size": gw.size()}
        value.load_state_dict(entry)  # type: ignore[union-attr]
        if isinstance(value, Optimizer):
            state.match_memory_formats(value)


def _added(parts: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    total: dict[str, Tensor] = {}
    for part in parts:
        for name, residual in part.items():
            total[name] = total[name] + residual if name in total else residual
    return total


def broadcast(owner: object, members: Members) -> None:
    """Collective. Gives every rank the first one's."""
    plain = {}
    for name, value in _without_stores(members).items():
        if isinstance(value, nn.Module):
            state.broadcast_parameters(value.state_dict(), root_rank=0)
        elif isinstance(value, Optimizer):
            state.broadcast_optimizer_state(value, root_rank=0)
        elif not has_state_dict(value):
            plain[name] = value
        elif not _has_share(value):
            value.load_state_dict(broadcast_object(value.state_dict()))
    for name, value in broadcast_object(plain).items():
        setattr(owner, name, value)
