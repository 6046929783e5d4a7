"""The servers' optimizers and schedules, and PyTorch models that train through the store.

Each is held to one process that runs torch.optim on the gradients of all ranks.
"""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gradwire as gw
import gradwire.torch as hvd

RANKS = (1, 2, 3)
pytest_plugins = ["store_fixtures"]

OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}


def noise(shape, *seeds, dtype=torch.float32):
    generator = torch.Generator().manual_seed(hash(seeds) % 2**31)
    return torch.randn(shape, generator=generator).to(dtype)


def summed(shape, step, dtype=torch.float32, into=None):
    return sum(noise(shape, step, rank, dtype=dtype).to(into) for rank in range(gw.size()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in OPTIMIZERS),
        ("sgd", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("sgd", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "maximize": True}),
        ("adagrad", {"lr": 0.1, "lr_decay": 0.2, "initial_accumulator_value": 0.5, "eps": 0.1}),
        ("adam", {"lr": 0.1, "betas": (0.5, 0.6), "amsgrad": True, "weight_decay": 0.125}),
        ("adamw", {"lr": 0.1, "eps": 0.01, "weight_decay": 0.3}),
    ],
)
def test_each_optimizer_matches_torch(kv, name, options, dtype):
    master = torch.promote_types(dtype, torch.float32)
    start = noise(20_003, 99, dtype=dtype)
    weights = nn.Parameter(start.to(master, copy=True))
    reference = OPTIMIZERS[name]([weights], **options)
    kv.init("w", start)
    kv.set_optimizer(name, **options)
    for step in range(6):
        weights.grad = summed(20_003, step, dtype, into=master)
        reference.step()
        pulled = kv.pushpull("w", noise(20_003, step, gw.rank(), dtype=dtype))
        assert_close(pulled, weights.detach().to(dtype))


@pytest.mark.parametrize("clip", ["clip_value", "clip_norm"])
def test_rescaling_comes_before_clipping_and_then_decay_and_the_rate(kv, clip):
    sizes = {"a": 30_000, "b": 5}
    weights = [nn.Parameter(noise(size, 99)) for size in sizes.values()]
    groups = [{"params": weights[:1]}, {"params": weights[1:], "lr": 0.2, "weight_decay": 0.05}]
    reference = torch.optim.SGD(groups, lr=0.1, weight_decay=0.5)
    kv.init(list(sizes), [each.detach() for each in weights])
    kv.set_optimizer("sgd", lr=0.1, weight_decay=0.5, rescale_grad=0.25, **{clip: 0.3})
    kv.set_multipliers("b", lr=2, weight_decay=0.1)
    for step in range(3):
        for each in weights:
            each.grad = summed(each.shape, step) * 0.25
        getattr(nn.utils, f"clip_grad_{clip.removeprefix('clip_')}_")(weights, 0.3)
        reference.step()
        pulled = kv.pushpull(list(sizes), [noise(n, step, gw.rank()) for n in sizes.values()])
        assert_close(pulled, [each.detach() for each in weights])


def test_sparse_adam_is_lazy_and_counts_steps_per_key(kv):
    kv.init_rows("emb", 20, 5, "normal:1")
    kv.set_optimizer("adam", lr=0.1, eps=1e-20)  # SparseAdam adds eps at another point
    weights = nn.Parameter(torch.from_numpy(kv.pull("emb")))
    reference = torch.optim.SparseAdam([weights], lr=0.1, eps=1e-20)
    for step in range(6):
        ids = torch.tensor([step, 7, 2 * step])
        gradient = torch.zeros(20, 5).index_add_(0, ids, summed((3, 5), step))
        weights.grad = gradient.to_sparse(1)
        reference.step()
        kv.row_sparse_push("emb", ids, noise((3, 5), step, gw.rank()))
    assert_close(kv.row_sparse_pull("emb", torch.arange(20))[1], weights.detach())


DECAY = {"decay_steps": 3, "decay_rate": 0.5}
POLYNOMIAL = {"type": "polynomial", "decay_steps": 4, "end_lr": 0.5, "power": 2}


@pytest.mark.parametrize(
    ("schedule", "formula"),
    [
        ({"type": "exponential", **DECAY}, lambda s: 2 * 0.5 ** (s / 3)),
        ({"type": "exponential", **DECAY, "staircase": True}, lambda s: 2 * 0.5 ** (s // 3)),
        ({"type": "natural_exp", **DECAY}, lambda s: 2 * math.exp(-0.5 * s / 3)),
        ({"type": "inverse_time", **DECAY}, lambda s: 2 / (1 + 0.5 * s / 3)),
        (POLYNOMIAL, lambda s: 1.5 * (1 - min(s / 4, 1)) ** 2 + 0.5),
        (
            {**POLYNOMIAL, "cycle": True},
            lambda s: 1.5 * (1 - s / (4 * max(1, math.ceil(s / 4)))) ** 2 + 0.5,
        ),
        (
            {"type": "piecewise", "boundaries": [2, 5], "values": [3, 1, 0.25]},
            lambda s: 3 if s < 2 else 1 if s < 5 else 0.25,
        ),
        ({"type": "cosine", "decay_steps": 6}, lambda s: 1 + math.cos(math.pi * min(s / 6, 1))),
        ({"warmup_steps": 4}, lambda s: 2 * min((s + 1) / 4, 1)),
        (
            {"type": "exponential", **DECAY, "warmup_steps": 2},
            lambda s: s + 1 if s < 2 else 2 * 0.5 ** ((s - 2) / 3),
        ),
    ],
)
def test_each_schedule_follows_its_formula_on_every_shard(kv, schedule, formula):
    weights = [torch.zeros(size, dtype=torch.float64) for size in (1, 1, 20_000)]
    kv.init([0, 1, 2], weights)
    kv.set_optimizer("sgd", lr=2, rescale_grad=1 / gw.size(), schedule=schedule)
    for s in range(10):
        assert [kv.learning_rate(key) for key in range(3)] == pytest.approx([formula(s)] * 3)
        weights = [each - formula(s) for each in weights]
        assert_close(kv.pushpull([0, 1, 2], [torch.ones_like(each) for each in weights]), weights)


def test_priority_two_bit_and_a_scheduled_optimizer_work_together(kv):
    sizes = [5, 70_000, 3000]
    weights = [nn.Parameter(noise(size, 99)) for size in sizes]
    reference = torch.optim.Adam(weights, lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(reference, 2, 0.5)
    residuals = [torch.zeros(gw.size(), size) for size in sizes]
    kv.init([0, 1, 2], [each.detach() for each in weights])
    kv.set_gradient_compression("2bit:0.5")
    schedule = {"type": "exponential", "decay_steps": 2, "decay_rate": 0.5, "staircase": True}
    kv.set_optimizer("adam", lr=0.1, schedule=schedule)
    for step in range(6):
        for each, residual in zip(weights, residuals, strict=True):
            residual += torch.stack([noise(len(each), step, rank) for rank in range(gw.size())])
            sent = 0.5 * residual.sign() * (residual.abs() >= 0.5)
            residual -= sent
            each.grad = sent.sum(0)
        reference.step()
        scheduler.step()
        handles = [
            kv.pushpull_async(key, noise(sizes[key], step, gw.rank()), priority=-key)
            for key in (2, 1, 0)
        ]
        assert_close([h.wait() for h in reversed(handles)], [each.detach() for each in weights])


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(150, 2)
        self.body = nn.Linear(4, 150)
        self.sometimes = nn.Parameter(torch.ones(2))
        self.never = nn.Parameter(torch.ones(()))

    def forward(self, step, rank, part=0):
        scores = self.head(self.body(noise((5, 4), step, rank, part)).tanh())
        return (scores * self.sometimes if rank == 0 else scores).square().mean()


def reference_step(optimizer, loss_of_rank, clip=None):
    optimizer.zero_grad()
    (sum(loss_of_rank(rank) for rank in range(gw.size())) / gw.size()).backward()
    if clip is not None:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip)
    optimizer.step()


def same_start(make):
    torch.manual_seed(0)
    reference = make()
    torch.manual_seed(gw.rank())
    return make(), reference


@pytest.mark.parametrize("clip", [None, 0.05])
def test_store_optimizer_trains_like_one_process(kv, clip):
    model, reference = same_start(Dense)
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}
    optimizer = hvd.StoreOptimizer(kv, model, backward_passes_per_step=2)
    kv.set_optimizer("sgd", clip_norm=clip, **options)
    plain = torch.optim.SGD(reference.parameters(), **options)
    for step in range(4):
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        with optimizer.no_sync():
            model(step, gw.rank(), 0).backward()
        for part in (1, 2):
            model(step, gw.rank(), part).backward()
        optimizer.step()
        reference_step(plain, lambda r, s=step: sum(reference(s, r, p) for p in range(3)), clip)
    assert_close(model.state_dict(), reference.state_dict())


def test_store_optimizer_follows_a_loaded_checkpoint_and_names_misuse(kv, folder):
    model = Dense()
    optimizer = hvd.StoreOptimizer(kv, model)
    with pytest.raises(gw.StateError, match="set_optimizer"):
        optimizer.step()
    kv.set_optimizer("adam")
    kv.save(folder)
    saved = copy.deepcopy(model.state_dict())
    model(0, 0).backward()
    optimizer.step()
    assert not torch.equal(model.head.weight, saved["head.weight"])
    kv.load(folder)
    assert_close(model.state_dict(), saved, rtol=0, atol=0)


class Sparse(nn.Module):
    def __init__(self, words, bags):
        super().__init__()
        self.words, self.bags, self.head = words, bags, nn.Linear(6, 1)

    @staticmethod
    def ids(step, rank):
        return (noise((4, 3), step, rank).abs() * 10).long() % 30

    def forward(self, step, rank):
        ids = self.ids(step, rank)
        x = self.words(ids).sum(1) + self.words(ids[:, 0].int())
        if (step + rank) % 2 == 0:
            x = x + self.bags(ids.flatten(), torch.tensor([0, 2, 2, 7]))
        return self.head(x).square().mean()


@pytest.mark.parametrize("dense", ["store", "allreduce", "overlap", "head only"])
@pytest.mark.parametrize("prefetch", [None, "before forward", "before step"])
def test_sharded_embeddings_train_like_one_process(kv, dense, prefetch):
    kv.set_optimizer("adagrad", lr=0.1, initial_accumulator_value=0.1)
    words = hvd.ShardedEmbedding(kv, "words", 30, 6, padding_idx=1)
    bags = hvd.ShardedEmbeddingBag(kv, "bags", 30, 6, mode="mean", padding_idx=2)
    start = [torch.from_numpy(kv.pull(key)) for key in ("words", "bags")]
    start[0][1] = 0
    torch.manual_seed(0)
    model = Sparse(words, bags)
    reference = Sparse(
        nn.Embedding.from_pretrained(start[0], freeze=False, padding_idx=1),
        nn.EmbeddingBag.from_pretrained(start[1], freeze=False, padding_idx=2),
    )
    reference.head.load_state_dict(model.head.state_dict())

    def adagrad(module):
        return torch.optim.Adagrad(module.parameters(), lr=0.1, initial_accumulator_value=0.1)

    if dense == "store":
        optimizer = hvd.StoreOptimizer(kv, model)
    else:
        part = model.head if dense == "head only" else model
        optimizer = hvd.DistributedOptimizer(
            adagrad(part),
            part.named_parameters(),
            overlap_forward=model if dense == "overlap" else None,
        )
    for step in range(5):
        if dense != "head only":
            with optimizer.no_sync():
                model(99, gw.rank()).backward()  # which zero_grad() must drop
        optimizer.zero_grad()
        if prefetch == "before forward":
            words.prefetch(model.ids(step + 1, gw.rank()))
        with optimizer.no_sync():
            model(step + 10, gw.rank()).backward()
        model(step, gw.rank()).backward()
        if prefetch == "before step":
            words.prefetch(model.ids(step + 1, gw.rank()))
        optimizer.step()
    with torch.no_grad():
        trained = words(torch.arange(30)), torch.from_numpy(kv.pull("bags"))
    kv.close()  # so that the reference's optimizer steps no table

    plain = adagrad(reference)
    for step in range(5):
        reference_step(plain, lambda r, s=step: reference(s, r) + reference(s + 10, r))
    assert_close(trained, (reference.words.weight, reference.bags.weight))
    assert_close(model.head.state_dict(), reference.head.state_dict())


def test_tied_embeddings_make_one_push_and_a_prefetch_serves_the_lookup(kv):
    kv.set_optimizer("sgd", lr=1, schedule={"warmup_steps": 10})
    first, second = (hvd.ShardedEmbedding(kv, "emb", 4, 2, init="zeros") for _ in range(2))
    ids = torch.tensor([3])
    (first(ids) + second(ids)).sum().backward()
    first.prefetch(ids)
    first.step()
    operations = gw.stats()["operations"]
    assert_close(second(ids).detach(), torch.full((1, 2), -0.2))
    assert gw.stats()["operations"] == operations
    assert kv.learning_rate("emb") == pytest.approx(0.2)
    with pytest.raises(gw.InvalidArgument, match="out of range"):
        first(torch.tensor([4]))
    with pytest.raises(gw.InvalidArgument, match=r"\[4, 2\]"):
        hvd.ShardedEmbedding(kv, "emb", 5, 2)
