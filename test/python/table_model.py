"""The rules of an unbounded table of width 5 under row-wise Adagrad, as a Python dictionary."""

import functools
from collections import Counter

import numpy as np
from numpy.testing import assert_allclose

import gradwire as gw
from gradwire import _core

IDS = sorted({-(2**63), 2**63 - 1, *range(-40, 200, 6), *(n << 56 for n in range(-60, 60))})


@functools.cache
def first_value(id_):
    return np.asarray(_core.draw_row(id_, 5, "normal:1", 3, "float32"), np.float64)


class DictionaryTable:
    def __init__(self, admit_after=1, evict_after_rounds=np.inf, max_rows=np.inf):
        self.admit_after, self.patience, self.max_rows = admit_after, evict_after_rounds, max_rows
        self.rows, self.sums, self.last_round, self.pushes = {}, {}, {}, Counter()
        self.round = self.evicted = 0

    def step(self, gradients):
        self.round += 1
        for id_, gradient in gradients.items():
            if id_ not in self.rows:
                self.pushes[id_] += 1
                if self.pushes[id_] < self.admit_after:
                    continue
                del self.pushes[id_]
                self.rows[id_], self.sums[id_] = first_value(id_), 0
            self.sums[id_] += np.mean(gradient**2)
            self.rows[id_] = self.rows[id_] - 0.5 * gradient / (np.sqrt(self.sums[id_]) + 1e-10)
            self.last_round[id_] = self.round
        for id_ in sorted(self.rows, key=lambda each: (self.last_round[each], each)):
            if len(self.rows) > self.max_rows or self.round - self.last_round[id_] >= self.patience:
                del self.rows[id_]
                self.evicted += 1


def batch(step):
    """The same on any number of ranks, which share it out. Ids repeat, also across ranks."""
    random = np.random.default_rng(step)
    return random.choice(IDS, 60), random.integers(1, 9, (60, 5)).astype(np.float32) - 4.5


def train_beside(kv, model, steps):
    """Trains the table "t" and the model, and compares them after each step. `kv` may be None."""
    for step in steps:
        ids, rows = batch(step)
        model.step({int(each): rows[ids == each].sum(axis=0) for each in set(ids)})
        if kv is None:
            continue
        mine = slice(gw.rank(), None, gw.size())
        kv.row_sparse_push("t", ids[mine], rows[mine])
        expected = [model.rows.get(each, first_value(each)) for each in IDS]
        assert_allclose(kv.row_sparse_pull("t", IDS)[1], expected, atol=1e-5)
        assert kv.row_ids("t").tolist() == sorted(model.rows)
        held = len(model.rows)
        assert kv.row_counts("t") == (held, held + model.evicted, model.evicted)
