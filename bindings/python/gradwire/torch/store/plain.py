"""Modules made of PyTorch's own classes alone, so that they unpickle and run with no gradwire.

What nn.Embedding cannot do is traced into an fx.GraphModule, which carries its code with it.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, fx, nn


class _ById(nn.Module):
    ids: Tensor

    def __init__(self, table: nn.Embedding | nn.EmbeddingBag, ids: Tensor) -> None:
        super().__init__()
        self.table, self.count = table, len(ids)
        self.register_buffer("ids", ids)

    def rows_of(self, ids: Tensor) -> Tensor:
        ids = ids.long().contiguous()
        row = torch.searchsorted(self.ids, ids)
        is_held = torch.searchsorted(self.ids, ids, right=True) > row
        return torch.where(is_held, row, self.count)


class _EmbeddingById(_ById):
    def forward(self, ids: Tensor) -> object:
        return self.table(self.rows_of(ids))


class _BagById(_ById):
    def forward(
        self, ids: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> object:
        return self.table(self.rows_of(ids), offsets, per_sample_weights)


class _Features(nn.Module):
    def __init__(self, tables: Mapping[str, nn.Module], bags: set[str]) -> None:
        super().__init__()
        # By position, since a feature's name may be any text.
        self.tables, self.names, self.bags = nn.ModuleList(tables.values()), list(tables), bags

    def forward(
        self,
        ids: Mapping[str, Tensor],
        offsets: Mapping[str, Tensor] = {},  # a trace cannot test for None
        per_sample_weights: Mapping[str, Tensor] = {},
    ) -> object:
        return {
            name: table(ids[name], offsets.get(name), per_sample_weights.get(name))
            if name in self.bags
            else table(ids[name])
            for name, table in zip(self.names, self.tables, strict=True)
        }


def _traced(module: nn.Module) -> nn.Module:
    graph = fx.Tracer().trace(module)
    for node in graph.nodes:
        node.type = None  # or it goes into the code, and not every PyTorch can write every type
    return fx.GraphModule(module, graph, type(module).__name__)


def by_id(table: nn.Embedding | nn.EmbeddingBag, ids: Tensor) -> nn.Module:
    """`table` has a row for each of the ascending `ids`, and a last one for any other id."""
    kind = _BagById if isinstance(table, nn.EmbeddingBag) else _EmbeddingById
    return _traced(kind(table, ids))


def collection(tables: Mapping[str, nn.Module], bags: set[str]) -> nn.Module:
    return _traced(_Features(tables, bags))
