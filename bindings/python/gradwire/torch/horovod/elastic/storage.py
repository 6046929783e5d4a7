"""Which files a State's commit has, and which of them each rank reads after a restart.

state@RANK@HOST@LOCAL_RANK   what the ranks have alike, from each host's first rank; under local
                             steps from every rank
share@RANK@HOST@LOCAL_RANK   a rank's residuals, with a copy on the next host
store@INDEX@RANK             a shard of a KVStore, with a copy on the next host
layout                       the number of ranks, each store's manifest, and under local steps
                                 each rank's host
"""

import json
import shutil
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gradwire as gw
from gradwire.commits.folder import chunks_of
from gradwire.commits.series import Found, Place, Series
from gradwire.torch.horovod.elastic.snapshot import Snapshot


@dataclass(frozen=True)
class Loaded:
    alike: Snapshot
    #: Whether this rank has written it.
    is_own: bool
    shares: list[Snapshot]
    store_folders: list[Path]


def write(
    series: Series,
    alike: Snapshot,
    share: Snapshot | None,
    stores: Sequence[gw.KVStore],
    *,
    ranks_differ: bool,
) -> None:
    """Collective. Only the stores' shards are written before it returns."""
    place, rank = series.place, gw.rank()
    label = f"{rank}@{place.host}@{place.local_rank}"
    copied: dict[str, Any] = {} if share is None else {f"share@{label}": share.chunks()}
    scratch = series.scratch() / str(rank) if stores else None
    manifests = []
    for index, store in enumerate(stores):
        saved = Path(scratch or "", str(index))
        manifests.append(store.save_shard(saved))
        copied[f"store@{index}@{rank}"] = chunks_of(next(saved.glob("*/shard-*")))
    kept: dict[str, Any] = {}
    if place.local_rank == 0:
        layout = {"ranks": gw.size(), "shares": share is not None, "stores": manifests}
        if ranks_differ:
            layout["hosts"] = [each.host for each in series.places]
        kept["layout"] = [json.dumps(layout).encode()]
    if place.local_rank == 0 or ranks_differ:
        kept[f"state@{label}"] = alike.chunks()
    series.write(kept, copied, has_copies=bool(copied), then_remove=scratch)


def read(series: Series) -> Loaded | None:
    """Collective. The newest whole commit, if the job has made one."""
    lesser = None
    for found in series.newest_first():
        states = found.names("state@")
        if not states or not found.names("layout"):
            continue
        layout = json.loads(series.fetch(found, lambda _: ["layout"])["layout"].read_text())
        ranks, manifests = layout["ranks"], layout["stores"]
        if len(found.names("store@")) < ranks * len(manifests):
            continue
        lost = ranks - len(found.names("share@")) if layout["shares"] else 0
        here = {place.host for place in series.places}
        due = [f"state@{r}@" for r, host in enumerate(layout.get("hosts", ())) if host in here]
        if not lost and all(map(found.names, due)):
            return _load(series, found, manifests, lost)
        if lesser is not None:
            break
        lesser = found, manifests, lost  # its writing may only have been cut short
    if lesser is None:
        series.require_none()
        return None
    return _load(series, *lesser)


def _load(series: Series, found: Found, manifests: list[str], lost_shares: int) -> Loaded:
    series.go_on_from(found)
    if gw.rank() == 0 and lost_shares:
        warnings.warn(
            f"the residuals of {lost_shares} ranks were lost with both hosts that had them",
            stacklevel=2,
        )
    states, shards = found.names("state@"), found.names("store@")

    def wanted(leader: int) -> list[str]:
        return [
            *shards,
            *([] if any(name in found.paths[leader] for name in states) else states[:1]),
        ]

    paths = series.fetch(found, wanted)
    owners = assign(found, states, series.places, only_own=True)
    own = [name for name in states if owners.get(name) == gw.rank()]
    state = (own or [name for name in states if name in paths])[0]
    heirs = assign(found, found.names("share@"), series.places, only_own=False)
    shares = [Snapshot(paths[name]) for name, rank in heirs.items() if rank == gw.rank()]
    scratch = series.scratch(found.commit) / f"loading-{gw.rank()}"
    shutil.rmtree(scratch, ignore_errors=True)
    folders = [
        _lay_out_store(scratch / str(index), index, text, paths)
        for index, text in enumerate(manifests)
    ]
    return Loaded(Snapshot(paths[state]), bool(own), shares, folders)


def assign(
    found: Found, names: Sequence[str], places: Sequence[Place], *, only_own: bool
) -> dict[str, int]:
    """Gives each file to a rank whose host has it: the one in its writer's place, or the idlest."""
    heirs: dict[str, int] = {}
    holders = {
        name: [rank for rank, place in enumerate(places) if name in found.paths[place.leader]]
        for name in names
    }
    for name in names:
        for rank in holders[name]:
            is_in_place = name.endswith(f"@{places[rank].host}@{places[rank].local_rank}")
            if is_in_place and name not in heirs and rank not in heirs.values():
                heirs[name] = rank
    for name in () if only_own else names:
        heirs.setdefault(name, min(holders[name], key=list(heirs.values()).count))
    return heirs


def _lay_out_store(folder: Path, index: int, manifest: str, paths: dict[str, Path]) -> Path:
    """As KVStore.save() would have left it."""
    generation = folder / f"generation-{json.loads(manifest)['generation']}"
    generation.mkdir(parents=True)
    (folder / "manifest.json").write_text(manifest)
    for name, path in paths.items():
        if name.startswith(f"store@{index}@"):
            (generation / f"shard-{name.rpartition('@')[2]}.safetensors").symlink_to(path)
    return folder
