"""A recommender's tables as one module, which looks them all up in one trip."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

import gradwire as gw
from gradwire.torch.store import plain
from gradwire.torch.store.embedding import ShardedEmbedding, ShardedEmbeddingBag, ShardedTable
from gradwire.torch.store.table import pull_rows


class ShardedEmbeddingCollection(nn.Module):
    """Features whose modules have one key share its table, and its rows travel once."""

    def __init__(self, tables: Mapping[str, ShardedEmbedding | ShardedEmbeddingBag]) -> None:
        super().__init__()
        if not isinstance(tables, Mapping) or not all(
            isinstance(name, str) and isinstance(table, ShardedTable)
            for name, table in tables.items()
        ):
            raise gw.InvalidArgument(
                "a collection takes a dict from each feature's name to its ShardedEmbedding or "
                "ShardedEmbeddingBag"
            )
        # A ModuleDict would refuse such names as "items" and "user.age".
        self.tables = nn.ModuleList(tables.values())
        self._features = dict(tables)

    def __getitem__(self, name: str) -> ShardedEmbedding | ShardedEmbeddingBag:
        if name not in self._features:
            raise gw.InvalidArgument(
                f"the collection has no feature {name!r}: it has {list(self._features)}"
            )
        return self._features[name]

    def forward(
        self,
        ids: Mapping[str, Tensor],
        offsets: Mapping[str, Tensor] | None = None,
        per_sample_weights: Mapping[str, Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """Each feature's result, in the order of `ids`. The last two are for its bags."""
        offsets, weights = offsets or {}, per_sample_weights or {}
        for name in (*offsets, *weights):
            if not isinstance(self[name], ShardedEmbeddingBag):
                raise gw.InvalidArgument(f"{name!r} is no bag, so it takes no offsets or weights")
        lookups = self._group(ids)
        pulls = pull_rows([(first.table, joined) for first, joined, _ in lookups])
        results = {}
        for (first, _, features), pull in zip(lookups, pulls, strict=True):
            pulled = first.prepare(*pull)
            for name, own_ids in features.items():
                module = self[name]
                if isinstance(module, ShardedEmbeddingBag):
                    results[name] = module.pool(
                        pulled, own_ids, offsets.get(name), weights.get(name)
                    )
                else:
                    results[name] = module.select(pulled, own_ids)
        return {name: results[name] for name in ids}

    def prefetch(self, ids: Mapping[str, Tensor]) -> None:
        """Starts fetching the rows for a later lookup of these ids. In "sync" no result changes."""
        for first, joined, _ in self._group(ids):
            first.table.prefetch(joined)

    def to_module(self) -> nn.Module:
        """A copy that needs no gradwire. It is called in the same way, with every feature."""
        rows: dict[object, tuple[Tensor | None, nn.Parameter]] = {}
        modules = {}
        for name, module in self._features.items():
            if module.source not in rows:
                rows[module.source] = module.pull_all()
            modules[name] = module.plain(*rows[module.source])
        bags = {name for name in modules if isinstance(self[name], ShardedEmbeddingBag)}
        return plain.collection(modules, bags)

    def _group(
        self, ids: Mapping[str, Tensor]
    ) -> list[tuple[ShardedTable, Tensor, dict[str, Tensor]]]:
        """For each pull: a module that it serves, all its ids, and each feature's."""
        if not isinstance(ids, Mapping):
            raise gw.InvalidArgument(
                "a collection takes a dict from each feature's name to its ids"
            )
        groups: dict[object, dict[str, Tensor]] = {}
        for name, given in ids.items():
            module = self[name]
            groups.setdefault(module.source, {})[name] = module.checked(given)
        return [
            (self[next(iter(each))], _joined([*each.values()]), each) for each in groups.values()
        ]


def _joined(ids: list[Tensor]) -> Tensor:
    return ids[0] if len(ids) == 1 else torch.cat([each.flatten() for each in ids])
