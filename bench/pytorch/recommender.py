"""A click model with 26 tables under Adagrad: as a collection, as one merged table, and peers."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from contest import Contender, Row, run_contest
from entrants import wrap_in_ddp
from torch import Tensor, nn

import gradwire as gw
import gradwire.torch as hvd

TABLES, ROWS, WIDTH, BATCH = 26, 100_000, 64, 256
RATE = 0.01
NAMES = [f"feature {number}" for number in range(TABLES)]
FIRST_ROWS = ROWS * torch.arange(TABLES).unsqueeze(1)

#: From ids of shape [TABLES, BATCH] to rows of shape [BATCH, TABLES * WIDTH].
Lookup = Callable[[Tensor], Tensor]


def _batches() -> Iterator[tuple[Tensor, Tensor]]:
    chance = torch.Generator().manual_seed(gw.rank())
    while True:
        ids = torch.randint(ROWS, (TABLES, BATCH), generator=chance)
        yield ids, torch.randint(2, (BATCH, 1), generator=chance).float()


def _head() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(TABLES * WIDTH, 16), nn.ReLU(), nn.Linear(16, 1))


def _stepper(
    model: Callable[[Tensor], Tensor],
    optimizer: torch.optim.Optimizer,
    prefetch: Callable[[Tensor], None] = lambda ids: None,
) -> Callable[[], None]:
    batches = _batches()
    coming = next(batches)

    def step() -> None:
        nonlocal coming
        (ids, clicks), coming = coming, next(batches)
        optimizer.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(model(ids), clicks)
        prefetch(coming[0])
        torch.autograd.backward(loss)
        optimizer.step()

    return step


class Model(nn.Module):
    def __init__(self, tables: nn.Module, lookup: Lookup) -> None:
        super().__init__()
        self.tables, self.lookup, self.head = tables, lookup, _head()

    def forward(self, ids: Tensor) -> object:
        return self.head(self.lookup(ids))


def _merged(table: nn.Module) -> Model:
    return Model(table, lambda ids: table((ids + FIRST_ROWS).T).flatten(1))


def _by_name(ids: Tensor) -> dict[str, Tensor]:
    return dict(zip(NAMES, ids, strict=True))


def _ours(name: str, kv: gw.KVStore) -> Contender:
    kv.set_optimizer("adagrad", lr=RATE)
    if name == "merged":
        model = _merged(hvd.ShardedEmbedding(kv, "all", TABLES * ROWS, WIDTH))
    else:
        tables = hvd.ShardedEmbeddingCollection(
            {each: hvd.ShardedEmbedding(kv, each, ROWS, WIDTH) for each in NAMES}
        )
        model = Model(tables, lambda ids: torch.cat([*tables(_by_name(ids)).values()], dim=1))
    optimizer = hvd.DistributedOptimizer(
        torch.optim.Adagrad(model.parameters(), RATE),
        model.named_parameters(),
        overlap_forward=model,
    )
    step = _stepper(model, optimizer)
    if name == "prefetch":
        step = _stepper(model, optimizer, lambda ids: tables.prefetch(_by_name(ids)))
    # step() does not wait for its push, and the count does.
    last = [*kv.keys()][-1]
    return Contender(f"gradwire, {name}", step, lambda: kv.row_counts(last), least_share=0.5)


def _ddp(name: str) -> Contender:
    torch.manual_seed(0)
    if name == "ddp-merged":
        model = _merged(nn.Embedding(TABLES * ROWS, WIDTH, sparse=True))
    else:
        tables = nn.ModuleList(nn.Embedding(ROWS, WIDTH, sparse=True) for _ in NAMES)
        model = Model(
            tables, lambda ids: torch.cat([t(each) for t, each in zip(tables, ids, strict=True)], 1)
        )
    step = _stepper(wrap_in_ddp(model, 25), torch.optim.Adagrad(model.parameters(), RATE))
    return Contender(name.replace("ddp", "DDP, sparse").replace("-", ", "), step, least_share=0.5)


def _torchrec(name: str) -> Contender:
    """Whole tables on each rank, with Adagrad fused into the backward pass."""
    import torchrec
    from torch.distributed.optim.apply_optimizer_in_backward import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
    from torchrec.streamable import Pipelineable

    @dataclass
    class Batch(Pipelineable):  # type: ignore[misc]
        features: Any
        clicks: Tensor

        def to(self, *_: object, **__: object) -> "Batch":
            return self

        def record_stream(self, _: object) -> None:
            pass

    class Clicks(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            configs = [
                torchrec.EmbeddingBagConfig(ROWS, WIDTH, f"table{number}", feature_names=[each])
                for number, each in enumerate(NAMES)
            ]
            self.tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
            self.head = _head()

        def forward(self, batch: Batch) -> tuple[Tensor, None]:
            logits = self.head(self.tables(batch.features).values())
            return nn.functional.binary_cross_entropy_with_logits(logits, batch.clicks), None

    def batches() -> Iterator[Batch]:
        lengths = torch.ones(TABLES * BATCH, dtype=torch.int32)
        for ids, clicks in _batches():
            yield Batch(torchrec.KeyedJaggedTensor(NAMES, ids.flatten(), lengths=lengths), clicks)

    whole = Clicks()
    _apply_optimizer_in_backward(torch.optim.Adagrad, whole.tables.parameters(), {"lr": RATE})
    model = DistributedModelParallel(whole, device=torch.device("cpu"))
    optimizer = torch.optim.Adagrad(whole.head.parameters(), RATE)
    stream = batches()
    if name == "torchrec-pipelined":
        pipeline = TrainPipelineSparseDist(model, optimizer, torch.device("cpu"))
        return Contender("TorchRec, pipelined", lambda: pipeline.progress(stream), least_share=0.5)

    def step() -> None:
        optimizer.zero_grad()
        model(next(stream))[0].backward()
        optimizer.step()

    return Contender("TorchRec", step, least_share=0.5)


def measure(names: Sequence[str], rounds: int, samples: int) -> Row:
    peers = {"ddp": _ddp, "torchrec": _torchrec}
    stores = {name: gw.KVStore("sync") for name in names if name.partition("-")[0] not in peers}
    contenders = [
        _ours(name, stores[name]) if name in stores else peers[name.partition("-")[0]](name)
        for name in names
    ]
    run_contest(contenders, rounds, samples)
    for kv in stores.values():
        kv.close()
    medians = {
        f"{name}_seconds": statistics.median(each.seconds)
        for name, each in zip(names, contenders, strict=True)
    }
    return medians | {"contenders": [c.result(TABLES * BATCH * WIDTH * 4) for c in contenders]}
