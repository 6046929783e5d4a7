"""The local steps in a state_dict, at any step of a round.

It has `"version": 1`. Its anchors, momenta and residuals are by parameter name, so that they fit
any recipe. `pending` has the results that are not yet due, and fits only the same `layout`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import gradwire as gw
from gradwire.torch.gradients.atomic import atomically
from gradwire.torch.optim.local.exchange import Exchange
from gradwire.torch.optim.local.fragments import Fragment, Run
from gradwire.torch.optim.local.rounds import Rounds, layout_of
from gradwire.torch.optim.local.writes import Writes

_VERSION = 1


def save(rounds: Rounds) -> dict[str, Any]:
    """It waits for the results in flight, and applies none early."""
    rounds.apply_due()
    held = rounds.residuals()
    has_momenta = any(run.momentum is not None for run in rounds.runs)

    def by_name(flat_of: Callable[[Run], Tensor | None]) -> dict[str, Tensor]:
        parts: dict[str, list[Tensor]] = {}
        for run in rounds.runs:
            flat = flat_of(run)
            run.split_into(parts, torch.zeros_like(run.anchor) if flat is None else flat)
        return {name: torch.cat([each.cpu() for each in views]) for name, views in parts.items()}

    return {
        "version": _VERSION,
        "rank": rounds.group.rank(),
        "size": rounds.group.size(),
        "steps": rounds.steps,
        "level": 0 if rounds.auto is None else rounds.auto.level,
        "writes": [rounds.writes.is_untold, rounds.writes.is_habit],
        "is_idle": [fragment.index in rounds.idle for fragment in rounds.fragments],
        "has_joined": rounds.at_join is not None,
        "layout": rounds.layout,
        "anchors": by_name(lambda run: run.anchor),
        "momenta": by_name(lambda run: run.momentum) if has_momenta else {},
        "residuals": by_name(lambda run: held.get(run.name)) if held else {},
        "pending": [
            {
                "fragment": each.fragment.index,
                "due": each.due,
                "is_void": each.is_void,
                "is_overtaken": each.is_overtaken,
                "changes": [tensor.to("cpu", copy=True) for tensor in each.changes],
                "sent": [tensor.to("cpu", copy=True) for tensor in each.sent],
            }
            for each in rounds.pending
        ],
    }


def loader(
    rounds: Rounds, parameters: Sequence[Tensor], state: Mapping[str, Any] | None
) -> Callable[[], None]:
    """Raises InvalidArgument, or returns the call that loads. None has taken no step."""
    if state is not None and state.get("version") != _VERSION:
        raise gw.InvalidArgument(
            f"the local steps in this state_dict have the format {state.get('version')!r}, and "
            f"this gradwire reads up to {_VERSION}: upgrade it"
        )
    rounds.residuals()  # nothing may be in flight
    if state is None or not state["anchors"]:
        return lambda: _load_nothing(rounds)
    made = rounds.cut(parameters)
    runs = [run for fragment in made for run in fragment.runs]
    for run in runs:
        run.anchor = run.gather_from(state["anchors"])
        run.momentum = run.gather_from(state["momenta"]) if state["momenta"] else None
    pending = _pending(state, made)
    # A residual is a part of its rank's own changes, which only that rank's weights go with.
    is_own = (state["rank"], state["size"]) == (rounds.group.rank(), rounds.group.size())
    held = {
        run.name: run.gather_from(state["residuals"]).cpu()
        for run in (runs if is_own and state["residuals"] else ())
        if run.codec.keeps_residual
    }

    def load() -> None:
        with atomically():
            rounds.adopt(parameters, made)
            rounds.group.load_compression_state(held)
            rounds.steps, rounds.pending = state["steps"], pending
            rounds.writes = Writes(*state["writes"])
            rounds.at_join = [] if state["has_joined"] else None
            is_idle = state["is_idle"]
            if state["layout"] != rounds.layout:
                is_idle = [all(is_idle)] * len(made)
            rounds.idle = {each.index for each, idle in zip(made, is_idle, strict=True) if idle}
            if rounds.auto is not None:
                rounds.auto.start_over(state["level"], has_residuals=bool(state["residuals"]))

    return load


def _load_nothing(rounds: Rounds) -> None:
    rounds.adopt((), [])
    rounds.steps = 0


def _pending(state: Mapping[str, Any], made: Sequence[Fragment]) -> list[Exchange]:
    if state["pending"] and state["layout"] != layout_of(made):
        raise gw.InvalidArgument(
            "this state_dict has exchanges under way, of another local_steps or compression: load "
            "it with the same, or save it after synchronize()"
        )
    by_index = {fragment.index: fragment for fragment in made}

    def placed(fragment: Fragment, tensors: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(tensors, fragment.runs, strict=False)
        return [tensor.to(run.anchor, copy=True) for tensor, run in pairs]

    exchanges = []
    for each in state["pending"]:
        fragment = by_index[each["fragment"]]
        changes, sent = placed(fragment, each["changes"]), placed(fragment, each["sent"])
        flags = each["is_void"], each["is_overtaken"]
        exchanges.append(Exchange(fragment, each["due"], changes, sent, *flags))
    return exchanges
