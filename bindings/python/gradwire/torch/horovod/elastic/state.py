"""Horovod's State classes and `run`, whose commits also go to disk under gradwire-run."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import nn
from torch.optim import Optimizer

import gradwire as gw
from gradwire import launched
from gradwire.commits import series
from gradwire.torch.horovod.elastic import members, storage
from gradwire.torch.horovod.elastic.snapshot import Snapshot

_P = ParamSpec("_P")
_R = TypeVar("_R")
_S = TypeVar("_S", bound="State")


class _Keeper:
    """All that a State has of gradwire's, apart from the script's attributes."""

    def __init__(self) -> None:
        self.callbacks: list[Callable[[], object]] = []
        self.alike, self.share = Snapshot(), Snapshot()
        self.has_share = self.is_fresh = self.has_run = False
        self._name = series.next_name()

    @functools.cached_property
    def series(self) -> series.Series | None:
        """Collective, the first time. None if the job is not elastic."""
        root = launched.state_dir()
        return None if root is None else series.Series(root, self._name)

    def take(self, tracked: members.Members) -> None:
        if vars(self).get("series") is not None:
            vars(self)["series"].wait_for_own_files()  # which are written from the same memory
        alike, share = members.save(tracked)
        self.alike.take(alike)
        self.share.take(share)
        self.has_share, self.is_fresh = bool(share), True


class State:
    """The base of a state of your own, which defines save(), restore() and sync().

    After a restart it has its attributes as of the last commit, and restore() is called.
    """

    def __init__(self, bcast_object: object = None, get_rank: object = None) -> None:
        """Horovod passes its collectives in, to serve several frameworks. Here they have no use."""
        self._gradwire = _Keeper()

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """They run after each restart, for example to scale the rate to the number of ranks."""
        self._gradwire.callbacks.extend(callbacks)

    def on_reset(self) -> None:
        self.reset()
        for callback in self._gradwire.callbacks:
            callback()

    def commit(self) -> None:
        """Collective. Copies the state, and writes it behind. If the hosts have changed, restarts.

        Raises CheckpointError on every rank if this commit or the last has found no room.
        """
        keeper = self._gradwire
        if keeper.series is None:
            self.save()
            return
        tracked = self._tracked()
        local = members.local_optimizers(tracked)
        writers = gw.local_size() if local else 1
        restarts = keeper.series.begin(
            writers * keeper.alike.nbytes + 2 * gw.local_size() * keeper.share.nbytes
        )
        for optimizer in local if restarts else ():  # a rank that leaves then takes no work along
            optimizer.synchronize()
        keeper.is_fresh = False
        self.save()
        if not keeper.is_fresh or self._has_own_save():
            keeper.take(self._tracked())
        share = keeper.share if keeper.has_share else None
        storage.write(
            keeper.series, keeper.alike, share, members.stores(tracked), ranks_differ=bool(local)
        )
        if restarts:
            keeper.series.restart()

    def check_host_updates(self) -> None:
        """Collective. If the hosts have changed, commits and restarts."""
        if self._gradwire.series is not None and self._gradwire.series.is_asked_to_restart():
            self.commit()

    @contextlib.contextmanager
    def from_the_last_commit(self) -> Iterator[None]:
        """Collective. What `run` wraps the training in. It ends once the commits are on disk."""
        self._start()
        yield
        if self._gradwire.series is not None:
            self._gradwire.series.settle()

    def save(self) -> None:
        """Copies the state in memory."""
        raise NotImplementedError

    def restore(self) -> None:
        """Goes back to the last save()."""
        raise NotImplementedError

    def sync(self) -> None:
        """Collective. Gives every rank the first one's state."""
        raise NotImplementedError

    def reset(self) -> None:
        """Called after a restart, before the callbacks."""

    def _has_own_save(self) -> bool:
        return type(self).save is not ObjectState.save

    def _tracked(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if not name.startswith("_gradwire")
        }

    def _load(self, loaded: storage.Loaded) -> None:
        tracked = self._tracked()
        shares = [share.value() for share in loaded.shares]
        members.load(self, tracked, loaded.alike.value(), shares, is_own=loaded.is_own)
        if len(members.stores(tracked)) != len(loaded.store_folders):
            raise gw.CheckpointError(
                f"the commit has {len(loaded.store_folders)} stores, and the state another number"
            )
        for store, folder in zip(members.stores(tracked), loaded.store_folders, strict=True):
            store.load(folder)

    def _start(self) -> None:
        """Collective. From the last commit, or with none from the first rank's state."""
        keeper = self._gradwire
        has_run, keeper.has_run = keeper.has_run, True
        loaded = None if has_run or keeper.series is None else storage.read(keeper.series)
        if loaded is not None:
            self._load(loaded)
            keeper.take(self._tracked())
            if self._has_own_save():
                self.restore()
        if loaded is not None or (launched.restarts() > 0 and not has_run):
            self.on_reset()
        # Each host has read the weights from its own disk, which spares the link.
        if loaded is None or self._has_own_save():
            self.sync()
        else:
            plain = {k: v for k, v in self._tracked().items() if not members.has_state_dict(v)}
            members.broadcast(self, plain)


class ObjectState(State):
    """Keeps each keyword argument as an attribute, which a commit saves."""

    def __init__(self, bcast_object: object = None, get_rank: object = None, **kwargs: Any) -> None:
        super().__init__()
        self._gradwire_names = list(kwargs)
        vars(self).update(kwargs)
        ObjectState.save(self)

    def save(self) -> None:
        self._gradwire.take(self._tracked())

    def restore(self) -> None:
        """With a KVStore it is collective, and goes back to the last commit()."""
        keeper, tracked = self._gradwire, self._tracked()
        if not members.stores(tracked):
            members.load(self, tracked, keeper.alike.value(), [keeper.share.value()], is_own=True)
        elif keeper.series is not None and (loaded := storage.read(keeper.series)) is not None:
            self._load(loaded)
        else:
            raise gw.StateError(
                "a KVStore can go back only to a commit that was made under gradwire-run"
            )

    def sync(self) -> None:
        members.broadcast(self, self._tracked())
        ObjectState.save(self)

    def _tracked(self) -> dict[str, Any]:
        if self._has_own_save():
            return super()._tracked()
        return {name: getattr(self, name) for name in self._gradwire_names}

    # The script gives it its attributes.
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"this {type(self).__name__} has no '{name}'")

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)


class TorchState(ObjectState):
    """Any number of models, optimizers, samplers, schedulers, stores and plain values."""

    def __init__(
        self, model: nn.Module | None = None, optimizer: Optimizer | None = None, **kwargs: Any
    ) -> None:
        super().__init__(model=model, optimizer=optimizer, **kwargs)


def run(func: Callable[Concatenate[_S, _P], _R]) -> Callable[Concatenate[_S, _P], _R]:
    """Decorates the training function, whose first argument is the state.

    Under gradwire-run, the function begins from the last commit after each restart.
    """

    @functools.wraps(func)
    def run_from_the_last_commit(state: _S, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        with state.from_the_last_commit():
            return func(state, *args, **kwargs)

    return run_from_the_last_commit
