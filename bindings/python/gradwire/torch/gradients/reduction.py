"""One reduction of all of an optimizer's gradients, from its submission to its results."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

import gradwire as gw
from gradwire.torch.gradients import watch
from gradwire.torch.gradients.atomic import atomically
from gradwire.torch.gradients.bucket import Bucket, Rules
from gradwire.torch.gradients.norm import Norm
from gradwire.torch.gradients.presence import Floats, Presence, maximum
from gradwire.torch.gradients.transfer import Transfer


class Reduction(watch.Watcher):
    """Any method that waits may be interrupted and called again. A gradwire error ends it."""

    def __init__(
        self,
        rules: Rules,
        prefix: str,
        presence: Presence,
        buckets: Sequence[Bucket],
        sent: dict[Bucket, Transfer],
    ) -> None:
        """`sent` has what left during the backward pass. The other buckets have been collected."""
        super().__init__()
        self.presence = presence
        self.transfers = sent
        #: The parameters that it leaves without a gradient.
        self.unreached: list[Tensor] = []
        self.is_finished = False
        self.has_failed = False
        self._rules, self._prefix, self._buckets = rules, prefix, buckets
        self._norm: Norm | None = None
        self._agreement: Presence | None = None
        self._overflow: gw.Handle[Floats] | None = None
        self._unsent: dict[Bucket, int] = {}
        start = 0
        for bucket in buckets:
            if bucket not in sent:
                self._unsent[bucket] = start
            start += len(bucket.slots)

    def start(self, agreement: Presence | None) -> None:
        """Sends what it can without waiting: nothing, while an `agreement` on the layout is due."""
        self._agreement = agreement
        if agreement is None:
            with self._ending_on_error():
                for bucket in [each for each in self._unsent if not each.needs_presence()]:
                    self._send(bucket)
                self._start_norm()

    def send_rest(self, *, attach: bool = True) -> None:
        """Only a rank that lacks a gradient needs to hear from the others before it can send."""
        if not self._unsent and (self._norm or self._rules.limit is None or self.has_failed):
            return
        with self._ending_on_error():
            if self._agreement is not None:
                self._agreement.wait()
            for bucket in sorted(self._unsent, key=Bucket.needs_presence):
                if bucket.needs_presence():
                    self._wait_for_presence()
                if bucket in self._unsent:  # a signal handler may have got here first
                    self._conform_and_send(bucket, attach)
            self._start_norm()

    def wait(self, transfers: Iterable[Transfer]) -> None:
        """Blocks until these can be delivered."""
        with self._ending_on_error():
            self._wait_for_presence()
            for transfer in transfers:
                transfer.wait()

    def finish_all(self) -> None:
        """Leaves every gradient reduced."""
        if self.is_finished:
            return
        self.send_rest()
        self._deliver(list(self.transfers.values()))
        if self._norm is not None:  # the next reduction's has the same name
            with self._ending_on_error():
                self._norm.wait()
        self.is_finished = True

    def squared_norm(self, scale: float, remaining_scale: float) -> Tensor:
        """Call after send_rest(), under a limit. It leaves in flight what it can."""
        assert self._norm is not None
        self._deliver(self._norm.results_needed())
        with self._ending_on_error():
            return self._norm.squared(scale, remaining_scale)

    def guard(self) -> None:
        """Makes whatever touches a gradient wait for the results."""
        for bucket in self._unsent:
            self._mark(bucket.gradients)
        for transfer in self.transfers.values():
            transfer.watcher = self
            self._mark(transfer.gradients)

    def finish_aliased(self) -> None:
        """Waits for the gradients that guard() cannot protect."""
        exposed = [each for bucket, each in self.transfers.items() if bucket.is_aliased()]
        if exposed:
            self._deliver(exposed)

    def is_using(self, bucket: Bucket) -> bool:
        """Whether the bucket's name and buffer are still taken."""
        return bucket in self.transfers and bool(self.transfers[bucket].gradients)

    def was_dropped(self) -> bool:
        """Whether the script has since set every gradient to None."""
        buckets = [*self.transfers, *self._unsent]
        return bool(buckets) and all(p.grad is None for each in buckets for p in each.parameters)

    def may_overflow(self, *, unsure: bool) -> bool:
        """Collective. Whether a result may not be finite, judged by what the ranks have sent."""
        if self._overflow is None:
            self.send_rest()
            fits = [
                ((lowest >= -limit) & (highest <= limit))
                for bucket in self.transfers
                for lowest, highest, limit in bucket.extremes or ()
            ]
            overflows = bool(fits) and not torch.stack([f.to(fits[0].device) for f in fits]).all()
            flag = np.array([unsure or self.is_finished or overflows], np.float32)
            self._overflow = maximum(self._rules.group, f"{self._prefix}(overflow)", flag)
        return bool(self._overflow.wait()[0])

    def _deliver(self, transfers: Sequence[Transfer]) -> None:
        self.wait(transfers)
        if any(transfer.gradients for transfer in transfers):
            with atomically():
                for transfer in transfers:
                    transfer.deliver()

    def _start_norm(self) -> None:
        if self._rules.limit is not None and self._norm is None and not self._unsent:
            transfers = [self.transfers[each] for each in self._buckets if each in self.transfers]
            with atomically():
                self._norm = self._norm or Norm(self._rules, self._prefix, transfers)

    def _mark(self, gradients: Iterable[Tensor | None]) -> None:
        for gradient in gradients:
            if gradient is not None:
                watch.mark(gradient, self)

    def _wait_for_presence(self) -> None:
        self.presence.wait()
        if not self._rules.sparse_as_dense and (name := self.presence.first_of_mixed_layouts):
            raise gw.MismatchError(
                f"the gradient of '{name}' is sparse on some ranks and dense on others: pass "
                "sparse_as_dense=True, or build its module with sparse=False"
            )

    def _conform_and_send(self, bucket: Bucket, attach: bool) -> None:
        _unmark(bucket.gradients)
        if bucket.needs_presence():
            kinds = self.presence.kinds(self._unsent[bucket], len(bucket.slots))
            bucket.conform(kinds, attach=attach)
            pairs = zip(bucket.parameters, kinds, strict=True)
            self.unreached += [parameter for parameter, kind in pairs if not kind]
        bucket.is_fresh &= attach
        self._send(bucket)

    def _send(self, bucket: Bucket) -> None:
        if any(bucket.kinds):
            self.transfers[bucket] = bucket.send()
        del self._unsent[bucket]

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except gw.Error:
            self.is_finished = self.has_failed = True
            for bucket in self._unsent:
                _unmark(bucket.gradients)
            self._unsent = {}
            for transfer in self.transfers.values():
                transfer.abandon()
            raise


def _unmark(gradients: Iterable[Tensor | None]) -> None:
    for gradient in gradients:
        if gradient is not None:
            watch.unmark(gradient)
