"""Collections of tables, unbounded ones under PyTorch, and the plain modules that they become."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gradwire as gw
import gradwire.torch as hvd
from gradwire.torch.gradients import watch

RANKS = (1, 2)
pytest_plugins = ["store_fixtures"]

RAW_IDS = torch.tensor([-(2**63), -(2**40), -1, 0, 5, 2**33, 2**62, 2**63 - 1])
ODD_NAME = 'user.age "x"\n'


def weight(width):
    return torch.randn(8, width, generator=torch.Generator().manual_seed(width))


def make_tables(kv):
    def shared(kind, **options):
        return kind(kv, "item", None, 3, weight=weight(3), weight_ids=RAW_IDS, **options)

    return hvd.ShardedEmbeddingCollection(
        {
            "items": shared(hvd.ShardedEmbedding),
            ODD_NAME: hvd.ShardedEmbedding(kv, "age", 8, 2, weight=weight(2), padding_idx=1),
            "bought": shared(hvd.ShardedEmbeddingBag, mode="sum"),
            "seen": shared(hvd.ShardedEmbeddingBag, padding_idx=0),
        }
    )


class Reference(nn.Module):
    """The same in plain PyTorch, by the ids' positions in RAW_IDS."""

    def __init__(self):
        super().__init__()
        self.item, self.age = nn.Parameter(weight(3)), nn.Parameter(weight(2))

    def forward(self, ids, offsets, weights):
        bag, lookup = nn.functional.embedding_bag, nn.functional.embedding
        bought = {"mode": "sum", "per_sample_weights": weights["bought"]}
        return {
            "items": lookup(ids["items"], self.item),
            ODD_NAME: lookup(ids[ODD_NAME], self.age, padding_idx=1),
            "bought": bag(ids["bought"], self.item, offsets["bought"], **bought),
            "seen": bag(ids["seen"], self.item, padding_idx=3),
        }


def batch(step, rank, raw):
    random = torch.Generator().manual_seed(10 * step + rank)
    shapes = {"items": (4, 2), ODD_NAME: (4,), "bought": (7,), "seen": (4, 3)}
    ids = {name: torch.randint(8, shape, generator=random) for name, shape in shapes.items()}
    if raw:
        ids = {name: each if name == ODD_NAME else RAW_IDS[each] for name, each in ids.items()}
    return ids, {"bought": torch.tensor([0, 2, 2, 6])}, {"bought": torch.rand(7, generator=random)}


def loss_of(outputs):
    return sum((each - index).square().mean() for index, each in enumerate(outputs.values()))


@pytest.mark.parametrize("prefetches", [False, True])
@pytest.mark.parametrize("max_norm", [None, 0.5])
def test_a_collection_trains_like_plain_tables(kv, prefetches, max_norm):
    kv.set_optimizer("sgd", lr=0.1)
    tables, reference = make_tables(kv), Reference()
    pairs = [(each, torch.optim.SGD(each.parameters(), lr=0.1)) for each in (tables, reference)]
    for step in range(4):
        outputs = tables(*batch(step, gw.rank(), raw=True))
        assert_close(outputs, reference(*batch(step, gw.rank(), raw=False)))
        if prefetches:
            tables.prefetch(batch(step + 1, gw.rank(), raw=True)[0])
        loss_of(outputs).backward()
        for rank in range(gw.size()):
            (loss_of(reference(*batch(step, rank, raw=False))) / gw.size()).backward()
        for model, optimizer in pairs:
            if max_norm:
                nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            optimizer.step()
            optimizer.zero_grad()
    assert_close(kv.row_sparse_pull("item", RAW_IDS)[1], reference.item.detach())


def many_tables(kv):
    """After a backward pass in which the row 3 of table n has got the gradient n."""
    zeros = {str(n): hvd.ShardedEmbedding(kv, n, 5, 1, init="zeros") for n in range(20)}
    tables = hvd.ShardedEmbeddingCollection(zeros)
    rows = tables(dict.fromkeys(zeros, torch.tensor(3)))
    sum(int(name) * row for name, row in rows.items()).backward()
    return tables


@pytest.mark.parametrize("options", [{}, {"clip_norm": 1}], ids=str)
def test_many_tables_each_take_one_step_under_one_norm(kv, options):
    kv.set_optimizer("sgd", lr=1, **options)
    tables = many_tables(kv)
    torch.optim.SGD(tables.parameters()).step()
    gradient = torch.arange(20.0)
    rows = torch.tensor([kv.pull(n)[3, 0] for n in range(20)])
    assert_close(rows, -gradient / (gradient.norm() if options else 1))


def test_if_the_last_table_has_no_optimizer_none_is_pushed(kv):
    tables = many_tables(kv)
    kv.set_optimizer("sgd", lr=1, keys=[*range(19)])
    with pytest.raises(gw.StateError, match="no optimizer for 19"):
        torch.optim.SGD(tables.parameters()).step()
    assert not any(kv.pull(n).any() for n in range(20))


@pytest.mark.parametrize("on_own_thread", [True, False])
def test_deferred_updates_run_while_a_lookup_waits_for_its_rows(kv, on_own_thread):
    if gw.size() == 1:
        pytest.skip("one rank defers nothing")
    kv.set_optimizer("sgd", lr=1)
    torch.manual_seed(0)
    model = nn.Sequential(hvd.ShardedEmbedding(kv, "t", 8, 2), nn.Linear(2, 1))
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model[1].parameters(), lr=1), overlap_forward=model
    )
    model[0].step()  # from now on the table steps only when it is told to
    ids, bias = torch.arange(8), model[1].bias.item()
    model(ids).mean().backward()
    optimizer.step()
    time.sleep(0.5 + gw.rank())  # rank 0 has its gradients long before the table's round ends
    model[0].step()
    assert watch.watcher_of(model[1].bias) is not None
    with ThreadPoolExecutor() as other:
        model[0](ids) if on_own_thread else other.submit(model[0], ids).result()
    assert gw.rank() > 0 or (watch.watcher_of(model[1].bias) is None) == on_own_thread
    assert model[1].bias.item() == pytest.approx(bias - 1)


def test_all_pulls_start_in_one_call_and_a_prefetch_leaves_none(kv, monkeypatch):
    tables, calls, pull = make_tables(kv), [], kv.row_sparse_pull_async
    arguments = batch(0, gw.rank(), raw=True)
    tables.prefetch(arguments[0])
    monkeypatch.setattr(kv, "row_sparse_pull_async", lambda *a: calls.append(a[0]) or pull(*a))
    with torch.no_grad():
        tables(*arguments)
        assert calls == []
        tables(*arguments)
    assert calls == [["item", "age", "item"]], "only the other padding needs a pull of its own"


def test_padding_takes_no_row_and_minus_one_does(kv):
    kv.set_optimizer("sgd", lr=1)
    table = hvd.ShardedEmbedding(kv, "t", None, 2, padding_idx=-5)
    rows = table(torch.tensor([-5, -1, 3]))
    assert [bool(row.any()) for row in rows] == [False, True, True]
    rows.sum().backward()
    table.step()
    assert kv.row_ids("t").tolist() == [-1, 3]


def test_the_plain_module_serves_in_a_process_without_gradwire(kv, tmp_path):
    tables = make_tables(kv)
    if gw.rank() != 0:
        return
    arguments = batch(1, 0, raw=True)
    with torch.no_grad():
        torch.save((tables.to_module(), arguments, tables(*arguments)), tmp_path / "served.pt")
    code = """if True:
        import sys, torch
        sys.modules["gradwire"] = None
        plain, arguments, expected = torch.load(sys.argv[1], weights_only=False)
        torch.testing.assert_close(plain(*arguments), expected, rtol=0, atol=0)
        assert len(list(plain.parameters())) == 3
    """
    subprocess.run([sys.executable, "-c", code, tmp_path / "served.pt"], check=True, timeout=100)


def test_one_table_becomes_pytorchs_own_module_or_one_with_its_ids(kv):
    fixed = hvd.ShardedEmbeddingBag(kv, "fixed", 8, 2, mode="max", dtype=torch.bfloat16)
    plain, bags = fixed.to_module(), torch.tensor([[1, 2], [7, 0]])
    assert type(plain) is nn.EmbeddingBag
    assert_close(plain(bags), fixed(bags), rtol=0, atol=0)

    plain = hvd.ShardedEmbedding(
        kv, "any", None, 3, weight=weight(3), weight_ids=RAW_IDS
    ).to_module()
    assert plain.ids.tolist() == RAW_IDS.tolist()
    assert_close(plain(RAW_IDS.flip(0)), weight(3).flip(0))
    assert not plain(torch.tensor([-2, 6])).any()
    assert not hvd.ShardedEmbedding(kv, "empty", None, 3).to_module()(RAW_IDS).any()


def test_a_module_on_an_existing_table_sets_the_limits_that_it_is_given(kv):
    kv.init_rows("t", None, 3, weight=weight(3))
    hvd.ShardedEmbedding(kv, "t", None, 3, max_rows=5)
    hvd.ShardedEmbedding(kv, "t", None, 3, admit_after=2)
    if gw.rank() == 0:
        hvd.ShardedEmbedding(kv, "t", None, 3, max_rows=5)
    kv.push("t", None)
    assert kv.row_counts("t").held == 5
    assert kv.row_limits("t") == {"admit_after": 2, "evict_after_rounds": None, "max_rows": 5}


@pytest.mark.parametrize("saves", [False, True])
def test_a_prefetch_that_nobody_claims_hides_no_dropped_round(kv, folder, saves):
    kv.set_optimizer("sgd", lr=1)
    table = hvd.ShardedEmbedding(kv, "t", None, 3, max_rows=5)
    table(RAW_IDS).sum().backward()
    table.prefetch(RAW_IDS[:2])
    table.step()
    with pytest.raises(gw.InvalidArgument, match="was dropped"):
        if saves:
            kv.save(folder)
        table.step()
        table.step()


def test_an_export_that_would_lack_a_written_parameter_is_refused(kv, folder, tmp_path):
    model = nn.Linear(2, 2)
    _optimizer = hvd.StoreOptimizer(kv, model)
    nn.init.constant_(model.bias, 7)
    with pytest.raises(gw.StateError, match="'bias' was written"):
        kv.export_values(tmp_path / "values")
    kv.save(folder)
    kv.export_values(tmp_path / "values", "bias")
    assert (tmp_path / "values").read_bytes().endswith(model.bias.detach().numpy().tobytes())


def test_bad_input_names_the_feature_or_the_table(kv):
    tables, ids = make_tables(kv), torch.tensor([1])
    for arguments, complaint in (
        ([{"user": ids}], "no feature 'user'"),
        ([{"items": ids, "bought": ids.float()}], "'item' must be integers"),
        ([{"bought": (ids, ids)}], "'item' must be one tensor"),
        ([{"items": ids}, {"items": ids}], "'items' is no bag"),
        ([{ODD_NAME: ids + 7}], "'age'.* out of range"),
    ):
        with pytest.raises(gw.InvalidArgument, match=complaint):
            tables(*arguments)
    with pytest.raises(gw.InvalidArgument, match="ShardedEmbedding"):
        hvd.ShardedEmbeddingCollection({"user": nn.Embedding(2, 2)})
