"""PyTorch on a real GPU. Each result is held to the same computation on the host."""

import copy
import os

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


def delay(cycles=50_000_000):
    """Keeps the current stream busy, so that whatever does not wait for it reads too early."""
    torch.cuda._sleep(cycles)


def uses_nccl():
    route = os.environ.get("GRADWIRE_GPU_ROUTE")
    return route == "nccl" or (route is None and gw.local_size() <= torch.cuda.device_count())


def batch(step, width=20):
    generator = torch.Generator().manual_seed(100 * step + gw.rank())
    return torch.randn(8, width, generator=generator)


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(20, 300), nn.Tanh(), nn.Linear(300, 30))


def train(model, optimizer, device, clip=None, scaler=None):
    scaler = scaler or torch.amp.GradScaler(enabled=False)
    for step in range(4):
        optimizer.zero_grad()
        overflows = scaler.is_enabled() and step == 1 and gw.rank() == 0
        loss = model(batch(step).to(device)).square().mean()
        scaler.scale(loss * (torch.inf if overflows else 1)).backward()
        if clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        scaler.step(optimizer)
        scaler.update()
    return [value.cpu() for value in model.state_dict().values()]


def distributed(model, overlap=False, **options):
    return hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5),
        model.named_parameters(),
        overlap_forward=model if overlap else None,
        **options,
    )


def trained_on(device, overlap=False, clip=None, scaled=False, **options):
    model = small_model().to(device)
    scaler = torch.amp.GradScaler(device) if scaled else None
    optimizer = distributed(model, overlap, grad_scaler=scaler, **options)
    return train(model, optimizer, device, clip, scaler)


@pytest.mark.parametrize(
    "spec", [None, "fp16", "bf16", "int4", "2bit:0.5", "threshold:1.5", "topk:0.05"]
)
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


def test_a_name_can_be_used_again_after_wait_on():
    ours, hosts = batch(0, 5000).cuda(), batch(0, 5000)
    for _ in range(20):
        delay(1_000_000)
        gw.allreduce_async(ours, name="w", compression="2bit:0.5", out=ours).wait_on(
            torch.cuda.current_stream()
        )
        gw.allreduce(hosts, name="w on the host", compression="2bit:0.5", out=hosts)
    assert torch.equal(ours.cpu(), hosts)


def test_a_captured_collective_is_refused_and_one_beside_a_capture_works():
    values = batch(0, 3000).cuda()
    expected = gw.allgather(values.cpu().repeat(7, 1))
    delay()
    pending = gw.allgather_async(values.repeat(7, 1))  # whose result is a new allocation
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        graph.capture_begin()  # torch.cuda.graph() would first wait for the device
        doubled = values * 2
        with pytest.raises(gw.InvalidArgument, match="outside the capture"):
            gw.allreduce(doubled)
        gathered = pending.wait()
        graph.capture_end()
    graph.replay()
    assert torch.equal(doubled, values * 2) and torch.equal(gathered.cpu(), expected)


@pytest.mark.parametrize("managed", [False, True])
def test_a_cupy_array_gives_a_cupy_array(managed):
    cupy = pytest.importorskip("cupy")
    allocator = cupy.cuda.malloc_managed if managed else cupy.cuda.get_allocator()
    values = batch(0).numpy()
    with cupy.cuda.Device(torch.cuda.current_device()), cupy.cuda.using_allocator(allocator):
        for collective in gw.allreduce, gw.allgather:
            result = collective(cupy.asarray(values))
            assert isinstance(result, cupy.ndarray)
            assert (result.get() == collective(values)).all()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"clip": 0.05},
        {"scaled": True},
        {"scaled": True, "clip": 0.05},
        {"scaled": True, "compression": "2bit:0.002"},
        {"max_grad_norm": 0.05},
        {"max_grad_norm": 0.05, "scaled": True},
        {"max_grad_norm": 0.05, "compression": "topk:0.05"},
        *(
            {"compression": spec}
            for spec in ["fp16", "bf16", "int8", "int4", "int2", "threshold:0.002", "topk:0.05"]
        ),
    ],
    ids=str,
)
def test_the_optimizer_trains_as_on_the_host(overlap, options):
    # The two round differently, so a codec may send a rare element a step sooner or later.
    weights = zip(trained_on("cuda", overlap, **options), trained_on("cpu", **options), strict=True)
    for ours, hosts in weights:
        is_off = ~torch.isclose(ours, hosts, rtol=1e-5, atol=1e-5)
        assert is_off.float().mean() <= (0.005 if "compression" in options else 0)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"compression": "2bit:0.002"}, {"max_grad_norm": 1}], ids=str
)
@pytest.mark.parametrize("scaled", [False, True])
def test_the_host_runs_ahead_of_the_gpu(overlap, options, scaled):
    model, inputs = small_model().cuda(), batch(0).cuda()
    scaler = torch.amp.GradScaler(enabled=scaled)
    optimizer = distributed(model, overlap, grad_scaler=scaler if scaled else None, **options)
    computed = torch.cuda.Event()
    for step in range(4):  # the first ones load kernels and allocate
        optimizer.zero_grad()
        loss = model(inputs).square().mean()
        delay(600_000_000 if step == 3 else 0)
        computed.record()
        scaler.scale(loss).backward()
        was_ahead_after_backward = not computed.query()
        scaler.step(optimizer)
        was_ahead_after_step = not computed.query()
        scaler.update()
        torch.cuda.synchronize()
    assert was_ahead_after_backward
    waits_for_staging = not uses_nccl() and (not overlap or "max_grad_norm" in options)
    assert was_ahead_after_step or waits_for_staging or scaled  # a scaler looks for infinities


@pytest.mark.parametrize("tied", [False, True])
def test_a_table_s_rows_give_the_host_s_weights(monkeypatch, tied):
    monkeypatch.setattr(gw, "local_size", lambda: 1)  # inside a host, GPUs send tables whole
    results = []
    for device in "cuda", "cpu":
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(3000, 32), nn.Tanh(), nn.Linear(32, 3000)).to(device)
        if tied:
            model[2].weight = model[0].weight
        optimizer = distributed(model, overlap=True, max_grad_norm=0.05)
        for step in range(5):
            optimizer.zero_grad()
            loss = model((batch(step).abs() * 99).long().to(device)).square().mean()
            delay(5_000_000)
            loss.backward()
            optimizer.step()
        results.append([value.cpu() for value in model.state_dict().values()])
    torch.testing.assert_close(*results)


def test_a_message_follows_the_streams_of_both_ends():
    gw.allreduce(torch.ones(1, device="cuda"))  # which chooses the route
    values, peer = batch(0, 50_000).cuda(), gw.size() - 1 - gw.rank()
    delay()
    out = torch.zeros_like(values)
    for handle in [gw.send_async(values + 0, peer), gw.recv_async(out, peer)]:
        handle.wait_on(torch.cuda.current_stream())
    assert torch.equal(out.cpu(), gw.allgather(values.cpu()[None])[peer])


@pytest.mark.usefixtures("no_trainer_before")
def test_lightning_trains_as_on_the_host():
    lightning = pytest.importorskip("lightning")
    strategy = pytest.importorskip("gradwire.lightning").GradwireStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = small_model()

        def training_step(self, inputs):
            return self.layers(inputs).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)

    module = Module()
    lightning.Trainer(
        accelerator="cuda",
        strategy=strategy(),
        gradient_clip_val=0.05,
        max_epochs=1,
        barebones=True,
    ).fit(module, [*map(batch, range(4))])
    torch.testing.assert_close([*module.cpu().state_dict().values()], trained_on("cpu", clip=0.05))


def test_local_steps_train_as_on_the_host():
    results = []
    for device in "cuda", "cpu":
        model = small_model().to(device)
        sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer = hvd.LocalStepOptimizer(sgd, model, 2, "int8", 0.7, 0.9, delay_steps=1)
        train(model, optimizer, device)
        optimizer.synchronize()
        results.append([value.cpu() for value in model.state_dict().values()])
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)


@pytest.fixture
def process_group():
    hvd.init_process_group()
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("process_group")
def test_the_backends_wait_holds_up_the_stream():
    values = batch(0).cuda()
    for cycles in 0, 600_000_000:
        total, gathered = values.clone(), values.new_empty(8 * gw.size(), 20)
        delay(cycles)
        torch.distributed.all_reduce(total, async_op=True).wait()
        torch.distributed.all_gather_into_tensor(gathered, values)
        was_ahead = not torch.cuda.current_stream().query()
        torch.testing.assert_close(total, gathered.unflatten(0, (-1, 8)).sum(0))
    assert was_ahead or not uses_nccl()
    assert torch.equal(gathered.cpu(), gw.allgather(batch(0)))


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("hooked", [False, True])
def test_ddp_trains_as_on_the_host(hooked):
    model = nn.parallel.DistributedDataParallel(small_model().cuda())
    if hooked:
        model.register_comm_hook(*hvd.ddp_hook(model, compression="topk:1"))
    weights = train(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5), "cuda")
    torch.testing.assert_close(weights, trained_on("cpu"))


def test_sync_batch_norm_is_the_hosts():
    results = []
    for device in "cuda", "cpu":
        layer, inputs = hvd.SyncBatchNorm(20).to(device), batch(0).to(device).requires_grad_()
        (layer(inputs) * batch(1).to(device)).sum().backward()
        results.append([inputs.grad.cpu(), layer.running_var.cpu()])
    torch.testing.assert_close(*results)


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
