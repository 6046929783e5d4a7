"""PyTorch on a real GPU. Each result is held to the same computation on the host."""

import copy

import pytest
import torch
from torch import nn

import gradwire as gw
import gradwire.torch as hvd

RANKS = (2,)
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")


@pytest.fixture(autouse=True)
def _own_gpu():
    torch.cuda.set_device(gw.local_rank() % torch.cuda.device_count())


def delay():
    """Keeps the current stream busy, so that whatever does not wait for it reads too early."""
    torch.cuda._sleep(50_000_000)


def batch(step, width=20):
    generator = torch.Generator().manual_seed(100 * step + gw.rank())
    return torch.randn(8, width, generator=generator)


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(20, 300), nn.Tanh(), nn.Linear(300, 30))


def train(model, optimizer, device):
    for step in range(3):
        optimizer.zero_grad()
        model(batch(step).to(device)).square().mean().backward()
        optimizer.step()
    return [value.cpu() for value in model.state_dict().values()]


def trained_on_the_host():
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return train(model, hvd.DistributedOptimizer(optimizer, model.named_parameters()), "cpu")


@pytest.mark.parametrize("spec", [None, "bf16", "2bit:0.5", "threshold:1.5", "topk:0.05"])
def test_a_tensor_is_read_after_its_stream_and_kept_from_the_allocator(spec):
    side = torch.cuda.Stream()
    for step in range(3):
        values = batch(step, 50_000)
        with torch.cuda.stream(side):
            source = values.cuda()
            delay()
            handle = gw.allreduce_async(source + 0, name=f"gpu {spec}", compression=spec)
            reused = torch.full_like(source, torch.nan)
            result = handle.wait_on(side).cpu()
        expected = gw.allreduce(values, name=f"host {spec}", compression=spec)
        torch.testing.assert_close(result, expected)
        assert reused.isnan().all()


@pytest.mark.parametrize("overlap", [False, True])
def test_the_optimizer_trains_as_on_the_host(overlap):
    model = small_model().cuda()
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), lr=0.1),
        model.named_parameters(),
        overlap_forward=model if overlap else None,
    )
    torch.testing.assert_close(train(model, optimizer, "cuda"), trained_on_the_host())


def test_ddp_trains_as_on_the_host():
    hvd.init_process_group()
    model = nn.parallel.DistributedDataParallel(small_model().cuda())
    weights = train(model, torch.optim.SGD(model.parameters(), lr=0.1), "cuda")
    torch.distributed.destroy_process_group()
    torch.testing.assert_close(weights, trained_on_the_host())


def test_the_store_trains_a_sharded_embedding_and_a_dense_model_as_on_the_host():
    dense, results = small_model(), []
    for device in "cuda", "cpu":
        kv = gw.KVStore("sync")
        kv.set_optimizer("sgd", lr=0.1)
        table = hvd.ShardedEmbedding(kv, "table", 100, 20)
        model = nn.Sequential(table, copy.deepcopy(dense)).to(device)
        optimizer = hvd.StoreOptimizer(kv, model)
        for step in range(3):
            optimizer.zero_grad()
            ids = torch.tensor([step, 50 + gw.rank(), step], device=device)
            model(ids).square().mean().backward()
            optimizer.step()
        with torch.no_grad():
            results.append(model(torch.arange(100, device=device)).cpu())
        kv.close()
    torch.testing.assert_close(*results)
