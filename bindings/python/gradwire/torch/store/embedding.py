"""nn.Embedding and nn.EmbeddingBag on a table that lives in a store, spread over the ranks."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.dlpack import from_dlpack

import gradwire as gw
from gradwire import _core
from gradwire.store import Key, KeyDescription
from gradwire.torch.ops import private
from gradwire.torch.store import pushes
from gradwire.torch.store.table import Table, push_tables, tables


class _Sharded(private.ModuleWithNotes):
    def __init__(
        self,
        kv: gw.KVStore,
        key: Key,
        rows: int,
        width: int,
        *,
        init: str = "normal:1",
        seed: int | None = None,
        dtype: torch.dtype = torch.float32,
        padding_idx: int | None = None,
        priority: int = 0,
    ) -> None:
        """Collective, unless the store has the key already. The seed defaults to one of the key's.

        The store's optimizer trains the table: each step() of the model's optimizer pushes the
        gradients of all lookups since the last.
        """
        super().__init__()
        if padding_idx is not None and not -rows <= padding_idx < rows:
            raise gw.InvalidArgument(f"padding_idx {padding_idx} is out of range for {rows} rows")
        self.num_embeddings, self.embedding_dim = rows, width
        self.padding_idx = None if padding_idx is None else padding_idx % rows
        seed = zlib.crc32(repr(key).encode()) if seed is None else seed
        type_name = str(dtype).removeprefix("torch.")
        found = kv.keys().get(key)
        if found is None:
            pushes.require_in_checkpoint(kv, [key])
            kv.init_rows(key, rows, width, init, seed, dtype, zero_row=self.padding_idx)
        elif found != KeyDescription(type_name, (rows, width), found.table):
            raise gw.InvalidArgument(
                f"the store's key {key!r} is {found.dtype} of shape {list(found.shape)}, "
                f"not {dtype} of shape {[rows, width]}"
            )
        # A table that was made without its padding, as in checkpoints of version 1, has a random
        # draw there. Nobody chose those values, so they read as zeros.
        self._drawn_padding = torch.empty(0)
        if self.padding_idx is not None:
            drawn = _core.draw_row(self.padding_idx, width, init, seed % 2**64, type_name)
            self._drawn_padding = from_dlpack(drawn)
        self._table = tables.get(kv, key) or tables.add(
            Table(kv, key, width, dtype, priority, is_new=found is None)
        )
        self.anchor = self._table.anchor

    def prefetch(self, ids: Tensor) -> None:
        """Starts fetching the rows for a later lookup of these ids. In "sync" no result changes."""
        self._table.prefetch(ids)

    def step(self) -> None:
        """Makes the step's push, for a table that no optimizer holds."""
        self._table.has_owner = True
        push_tables([self._table])

    def extra_repr(self) -> str:
        return f"{self._table.key!r}, {self.num_embeddings}, {self.embedding_dim}"

    def state_notes(self) -> dict[str, Tensor]:
        return {"steps": torch.tensor(self._table.steps, device="cpu")}

    def load_state_notes(self, entries: Mapping[str, Tensor]) -> None:
        self.anchor = self._table.anchor  # load_state_dict(assign=True) has replaced it
        if entries:
            self._table.expect_steps(int(entries["steps"]) if "steps" in entries else None)

    def _fetch(self, ids: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """Returns the ids' positions in a table of their rows, that table, and the padding's."""
        unique, rows = self._table.lookup(ids, self.padding_idx)
        unique, rows = unique.to(ids.device), rows.to(ids.device)
        padding = None
        if self.padding_idx is not None and (is_padding := unique == self.padding_idx).any():
            padding = int(is_padding.nonzero())
            if torch.equal(rows[padding], self._drawn_padding.to(ids.device)):
                rows = rows.masked_fill(is_padding.unsqueeze(1), 0)
        positions = torch.searchsorted(unique, ids.long().contiguous())
        return positions, rows.to(self.anchor.dtype), padding


class ShardedEmbedding(_Sharded):
    """Looks rows up by id. Only a batch's own rows travel."""

    def forward(self, ids: Tensor) -> Tensor:
        positions, rows, _ = self._fetch(ids)
        return functional.embedding(positions, rows)


class ShardedEmbeddingBag(_Sharded):
    """Reduces bags of rows by "mean", "sum" or "max", with nn.EmbeddingBag's arguments."""

    def __init__(
        self,
        kv: gw.KVStore,
        key: Key,
        rows: int,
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
        positions, rows, padding = self._fetch(ids)
        return functional.embedding_bag(
            positions,
            rows,
            None if offsets is None else offsets.long(),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )
