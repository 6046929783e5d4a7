"""nn.Embedding and nn.EmbeddingBag on a table that lives in a store, spread over the ranks."""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.dlpack import from_dlpack

import gradwire as gw
from gradwire import _core
from gradwire.store import KeyDescription
from gradwire.store_arguments import Key
from gradwire.torch.ops import private
from gradwire.torch.store import plain, pushes
from gradwire.torch.store.table import Table, pull_rows, push_tables, tables

_BYTES_A_PULL = 32 << 20
_NO_LIMITS = {"admit_after": 1, "evict_after_rounds": None, "max_rows": None}


class Pulled(NamedTuple):
    """Sorted, unique ids and their rows, and where the padding is among them."""

    ids: Tensor
    rows: Tensor
    padding: int | None

    def on(self, device: torch.device) -> "Pulled":
        """A prefetch may have had its ids elsewhere."""
        return Pulled(self.ids.to(device), self.rows.to(device), self.padding)

    def positions(self, ids: Tensor) -> Tensor:
        return torch.searchsorted(self.ids, ids.contiguous())


class ShardedTable(private.ModuleWithNotes):
    """What the embedding and the bag have in common."""

    def __init__(
        self,
        kv: gw.KVStore,
        key: Key,
        rows: int | None,
        width: int,
        *,
        init: str = "normal:1",
        seed: int | None = None,
        dtype: torch.dtype | None = None,
        padding_idx: int | None = None,
        priority: int = 0,
        admit_after: int = 1,
        evict_after_rounds: int | None = None,
        max_rows: int | None = None,
        weight: Any = None,
        weight_ids: Any = None,
    ) -> None:
        """Collective if it makes the key or changes its limits. The seed defaults to the key's own.

        The store's optimizer trains the table: each step() of the model's optimizer pushes the
        gradients of all lookups since the last. The options that KVStore.init_rows has mean the
        same here. A key that exists keeps its rows, and the limits that are not given.
        """
        super().__init__()
        if padding_idx is not None and rows is not None:
            if not -rows <= padding_idx < rows:
                raise gw.InvalidArgument(
                    f"padding_idx {padding_idx} is out of range for {rows} rows"
                )
            padding_idx %= rows
        self.num_embeddings, self.embedding_dim, self.padding_idx = rows, width, padding_idx
        seed = zlib.crc32(repr(key).encode()) if seed is None else seed
        limits: dict[str, Any] = {
            "admit_after": admit_after,
            "evict_after_rounds": evict_after_rounds,
            "max_rows": max_rows,
        }
        found = kv.keys().get(key)
        if found is None:
            pushes.require_in_checkpoint(kv, [key])
            kv.init_rows(
                key,
                rows,
                width,
                init,
                seed,
                dtype,
                zero_row=padding_idx,
                weight=weight,
                weight_ids=weight_ids,
                **limits,
            )
        type_name = (found or kv.keys()[key]).dtype
        wanted = type_name if dtype is None else str(dtype).removeprefix("torch.")
        if found is not None and found != KeyDescription(wanted, (rows, width), found.table):
            raise gw.InvalidArgument(
                f"the store's key {key!r} is {found.dtype} of shape {list(found.shape)}, "
                f"not {wanted} of shape {[rows, width]}"
            )
        given = {name: limit for name, limit in limits.items() if limit != _NO_LIMITS[name]}
        if not given.items() <= (current := kv.row_limits(key)).items():
            kv.set_row_limits(key, **current | given)
        # A table that was made without its padding, as in checkpoints of version 1, has a random
        # draw there. Nobody chose those values, so they read as zeros.
        self._drawn_padding = torch.empty(0)
        if self.padding_idx is not None:
            drawn = _core.draw_row(self.padding_idx, width, init, seed % 2**64, type_name)
            self._drawn_padding = from_dlpack(drawn)
        self.table = tables.get(kv, key) or tables.add(
            Table(kv, key, width, getattr(torch, type_name), priority, is_new=found is None)
        )
        self.anchor = self.table.anchor
        #: Modules for which it is equal can share a pull.
        self.source = (id(self.table), padding_idx)

    def prefetch(self, ids: Tensor) -> None:
        """Starts fetching the rows for a later lookup of these ids. In "sync" no result changes."""
        self.table.prefetch(self.checked(ids))

    def step(self) -> None:
        """Makes the step's push, for a table that no optimizer holds."""
        self.table.has_owner = True
        push_tables([self.table])

    def to_module(self) -> nn.Module:
        """A copy that needs no gradwire, of the rows after this rank's steps. One rank may call it.

        That of an unbounded table has `ids` and `table`, and takes zeros for any other id.
        """
        return self.plain(*self.pull_all())

    def extra_repr(self) -> str:
        return f"{self.table.key!r}, {self.num_embeddings}, {self.embedding_dim}"

    def state_notes(self) -> dict[str, Tensor]:
        return {"steps": torch.tensor(self.table.steps, device="cpu")}

    def load_state_notes(self, entries: Mapping[str, Tensor]) -> None:
        self.anchor = self.table.anchor  # load_state_dict(assign=True) has replaced it
        if entries:
            self.table.expect_steps(int(entries["steps"]) if "steps" in entries else None)

    def checked(self, ids: Tensor) -> Tensor:
        """The ids as int64."""
        if not isinstance(ids, Tensor):
            raise gw.InvalidArgument(
                f"the ids of the table {self.table.key!r} must be one tensor, not a "
                f"{type(ids).__name__}: a bag's offsets are the next argument"
            )
        if ids.numel() and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
            raise gw.InvalidArgument(
                f"the ids of the table {self.table.key!r} must be integers, not {ids.dtype}"
            )
        return ids.long()

    def prepare(self, ids: Tensor, rows: Tensor) -> Pulled:
        """Makes the result of a pull ready for a lookup."""
        padding = None
        if self.padding_idx is not None and (is_padding := ids == self.padding_idx).any():
            padding = int(is_padding.nonzero())
            if torch.equal(rows[padding], self._drawn_padding.to(rows.device)):
                rows[padding] = 0
        return Pulled(ids, self.table.attach(ids, rows, padding).to(self.anchor.dtype), padding)

    @torch.no_grad()
    def pull_all(self) -> tuple[Tensor | None, nn.Parameter]:
        """The ids of an unbounded table, and all rows. An unbounded one's end with one of zeros."""
        if self.num_embeddings is not None:
            ids = torch.arange(self.num_embeddings, device="cpu")
        else:
            ids = torch.from_numpy(self.table.kv.row_ids(self.table.key))
            if self.padding_idx is not None:
                ids = torch.unique(torch.cat([ids, ids.new_tensor([self.padding_idx])]))
        weight = self.anchor.new_zeros(len(ids) + (self.num_embeddings is None), self.embedding_dim)
        step = _BYTES_A_PULL // (4 * self.embedding_dim + 32) + 1
        for first in range(0, len(ids), step):
            rows = self._pull(ids[first : first + step]).rows
            weight[first : first + len(rows)] = rows
        named = ids.to(weight.device) if self.num_embeddings is None else None
        return named, nn.Parameter(weight, self.anchor.requires_grad)

    def plain(self, ids: Tensor | None, weight: nn.Parameter) -> nn.Module:
        """The module for what pull_all() has returned."""
        padding = self.padding_idx
        if ids is not None and padding is not None:
            padding = int((ids == padding).nonzero())
        table = self._counterpart(len(weight), padding)
        table.weight = weight
        return table if ids is None else plain.by_id(table, ids)

    def _counterpart(self, rows: int, padding: int | None) -> nn.Embedding | nn.EmbeddingBag:
        """PyTorch's module of this kind, with no memory for its weight."""
        raise NotImplementedError

    def _pull(self, ids: Tensor) -> Pulled:
        return self.prepare(*next(pull_rows([(self.table, ids)])))


class ShardedEmbedding(ShardedTable):
    """Looks rows up by id. Only a batch's own rows travel."""

    def forward(self, ids: Tensor) -> Tensor:
        ids = self.checked(ids)
        return self.select(self._pull(ids), ids)

    def select(self, pulled: Pulled, ids: Tensor) -> Tensor:
        pulled = pulled.on(ids.device)
        return functional.embedding(pulled.positions(ids), pulled.rows)

    def _counterpart(self, rows: int, padding: int | None) -> nn.Embedding:
        return nn.Embedding(rows, self.embedding_dim, padding, device="meta")


class ShardedEmbeddingBag(ShardedTable):
    """Reduces bags of rows by "mean", "sum" or "max", with nn.EmbeddingBag's arguments."""

    def __init__(
        self,
        kv: gw.KVStore,
        key: Key,
        rows: int | None,
        width: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        if mode not in ("mean", "sum", "max"):
            raise gw.InvalidArgument(f'the mode must be "mean", "sum" or "max", not {mode!r}')
        super().__init__(kv, key, rows, width, **options)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, ids: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        ids = self.checked(ids)
        return self.pool(self._pull(ids), ids, offsets, per_sample_weights)

    def pool(
        self, pulled: Pulled, ids: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None
    ) -> Tensor:
        pulled = pulled.on(ids.device)
        return functional.embedding_bag(
            pulled.positions(ids),
            pulled.rows,
            None if offsets is None else offsets.long(),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=pulled.padding,
        )

    def _counterpart(self, rows: int, padding: int | None) -> nn.EmbeddingBag:
        return nn.EmbeddingBag(
            rows,
            self.embedding_dim,
            mode=self.mode,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
            device="meta",
        )
