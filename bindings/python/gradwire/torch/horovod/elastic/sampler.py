"""Deals an epoch's samples out among however many ranks there are."""

import inspect
from collections.abc import Iterator, Mapping, Sized

import torch
from torch.utils.data import BatchSampler, Sampler

import gradwire as gw


class ElasticSampler(Sampler[int]):
    """Give it to the TorchState, call record_batch() after each batch, and set_epoch() at the end.

    The epoch has one order, of which a prefix is done, so each sample comes once whatever the
    restarts. But all ranks need as many batches: where a rank would lack its last one, it gets the
    epoch's first sample again. get_indices() leaves that out.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Every rank has done its next batch of `batch_size` samples."""
        done = self.processed_num + batch_size * self.num_replicas
        self.processed_num: int = min(done, len(self.dataset))

    def get_indices(self, batch_idx: int, batch_size: int) -> list[int]:
        """This rank's samples in a batch, counted from the last restart or set_epoch()."""
        return self.indices[batch_idx * batch_size : (batch_idx + 1) * batch_size]

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Deals out what is left."""
        self.rank, self.num_replicas = gw.rank(), gw.size()
        count, generator = len(self.dataset), torch.Generator().manual_seed(self.seed + self.epoch)
        order = (
            torch.randperm(count, generator=generator, device="cpu")
            if self.shuffle
            else torch.arange(count, device="cpu")
        )
        self._filler: list[int] = order[:1].tolist()
        self.indices: list[int] = order[
            self.processed_num + self.rank :: self.num_replicas
        ].tolist()
        self.num_samples = -(-(count - self.processed_num) // self.num_replicas)

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        frame = inspect.currentframe()
        batcher = frame.f_back.f_locals.get("self") if frame and frame.f_back else None
        is_short = len(self.indices) < self.num_samples
        if is_short and isinstance(batcher, BatchSampler):
            last = self.num_samples if batcher.drop_last else len(self.indices)
            is_short = last % batcher.batch_size == 0
        return iter(self.indices + self._filler * is_short)
