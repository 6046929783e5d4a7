"""Finds the embedding tables among the parameters, and has the ranks agree on how each is sent.

Only the autograd graph shows that a parameter is looked up, and what else uses it. A rank's wish
rides with its gradient presence, and holds from the next reduction on. A wrong wish costs time,
and never changes a result.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

import gradwire as gw
from gradwire.torch.gradients.bucket import Bucket
from gradwire.torch.gradients.layout import Sending, Slot
from gradwire.torch.gradients.presence import Presence
from gradwire.torch.ops import private

_LOOKUPS = ("EmbeddingBackward", "EmbeddingBagBackward", "IndexBackward", "IndexSelectBackward")
# Whole graphs are searched for reductions 1, 2, 4 and so on, and then at this interval.
_SEARCH_INTERVAL = 256

#: A node of the graph, and which of its outputs is a term of a table's gradient.
_Use = tuple[Node, int]
#: Gets a tied table's dense term, and whether it may take that from autograd. Returns if it has.
OnHead = Callable[[Bucket, Tensor, bool], bool]


class Embeddings:
    """Those of one optimizer."""

    def __init__(self, holds_host_gradients: bool) -> None:
        self._holds_host_gradients = holds_host_gradients
        #: The buckets that could be tables, by the ids of their parameters.
        self._buckets: dict[int, Bucket] = {}
        #: How many uses other than lookups each tied table had at the last search.
        self._heads: dict[Bucket, int] = {}
        #: And how many lookups. With several, taking the head aside would reorder their sum.
        self._lookups: dict[Bucket, int] = {}
        #: The number of the coming one.
        self._reduction = 1
        self._hooks: list[RemovableHandle] = []
        self._asked: tuple[Presence, list[Slot]] | None = None

    def follow(self, buckets: Sequence[Bucket]) -> None:
        self._buckets = {id(each.parameters[0]): each for each in buckets if each.may_be_table}
        self._heads, self._lookups, self._reduction = {}, {}, 1

    def before_pass(self, roots: Sequence[Node], on_head: OnHead) -> None:
        """Call for each pass that is reduced."""
        if self._reduction.bit_count() == 1 or self._reduction % _SEARCH_INTERVAL == 0:
            heads = self._search(roots)
        else:
            heads = self._find_heads(roots)
        for bucket, uses in heads.items():
            terms: list[Tensor | None] = []
            for node, index in uses:
                may_take = len(uses) == self._lookups[bucket] == 1
                take = functools.partial(_hand_over, bucket, on_head, may_take)
                hook = functools.partial(_collect, terms, len(uses), index, take)
                self._hooks.append(node.register_hook(hook))

    def end_pass(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def wishes(self) -> bytes:
        return bytes([bucket.slots[0].wish for bucket in self._buckets.values()])

    def ask(self, presence: Presence) -> None:
        """Takes the presence that wishes() rides with."""
        self._reduction += 1
        if self._buckets:
            self._asked = presence, [bucket.slots[0] for bucket in self._buckets.values()]

    def agree(self) -> None:
        """Call before a table is sent, once its last reduction has ended."""
        if self._asked is None:
            return
        presence, slots = self._asked
        try:
            agreed = presence.wishes()
        except gw.Error:  # which ended that reduction on every rank
            agreed = [Sending.WHOLE] * len(slots)
        for slot, sending in zip(slots, agreed, strict=True):
            slot.sending = Sending(sending)
        self._asked = None

    def start_over(self) -> None:
        """A rank that joins does not hear what the others go on to agree."""
        self._asked = None
        for bucket in self._buckets.values():
            bucket.slots[0].sending = Sending.WHOLE

    def _search(self, roots: Sequence[Node]) -> dict[Bucket, list[_Use]]:
        looked_up: collections.Counter[Bucket] = collections.Counter()
        heads: dict[Bucket, list[_Use]] = collections.defaultdict(list)
        for bucket, node, index in self._uses(roots) if self._buckets else ():
            if node.name().startswith(_LOOKUPS):
                looked_up[bucket] += 1
            else:
                heads[bucket].append((node, index))
        for bucket in looked_up:
            bucket.slots[0].wish = self._wish(bucket.parameters[0], is_tied=bucket in heads)
        tied = [each for each in looked_up if each.slots[0].wish is Sending.HEAD_FIRST]
        self._lookups.update(looked_up)
        self._heads.update({bucket: len(heads[bucket]) for bucket in tied})
        return {bucket: heads[bucket] for bucket in tied}

    def _wish(self, table: Tensor, *, is_tied: bool) -> Sending:
        # Inside a host, finding the rows takes longer than reducing them all. What is left to gain
        # is the early start of a head, and on a GPU the wait for the rows costs more than that.
        is_one_host = gw.local_size() == gw.size()
        if not is_tied:
            return Sending.WHOLE if is_one_host else Sending.ROWS
        gains_nothing = is_one_host if table.is_cuda else self._holds_host_gradients
        return Sending.WHOLE if gains_nothing else Sending.HEAD_FIRST

    def _find_heads(self, roots: Sequence[Node]) -> dict[Bucket, list[_Use]]:
        """A head is near the loss, so this seldom goes far."""
        heads: dict[Bucket, list[_Use]] = {
            each: [] for each in self._heads if each.slots[0].wish is Sending.HEAD_FIRST
        }
        missing = sum(self._heads[each] for each in heads)
        for bucket, node, index in self._uses(roots) if missing else ():
            if bucket in heads and not node.name().startswith(_LOOKUPS):
                heads[bucket].append((node, index))
                if (missing := missing - 1) == 0:
                    break
        return heads

    def _uses(self, roots: Sequence[Node]) -> Iterator[tuple[Bucket, Node, int]]:
        """The nearest to the roots first."""
        seen, queue = set(roots), collections.deque(roots)
        while queue:
            node = queue.popleft()
            for index, (earlier, _) in enumerate(node.next_functions):
                if bucket := self._buckets.get(id(getattr(earlier, "variable", None))):
                    yield bucket, node, index
                elif earlier is not None and earlier not in seen:
                    seen.add(earlier)
                    queue.append(earlier)


def _collect(
    terms: list[Tensor | None],
    expected: int,
    index: int,
    take: Callable[[list[Tensor]], bool],
    gradients: Sequence[Tensor | None],
    _upstream: Any,
) -> tuple[Tensor | None, ...] | None:
    terms.append(gradients[index])
    if len(terms) != expected:
        return None
    dense = [each for each in terms if each is not None and not each.is_sparse]
    terms.clear()
    return (*gradients[:index], None, *gradients[index + 1 :]) if dense and take(dense) else None


def _hand_over(bucket: Bucket, on_head: OnHead, may_take: bool, terms: list[Tensor]) -> bool:
    # Neither a hook of the script's own nor a second derivative may miss a term.
    parameter = bucket.parameters[0]
    is_hooked = private.gradient_hooks(parameter) > 1 or private.has_term_hooks(parameter)
    total = functools.reduce(Tensor.add, (each.detach() for each in terms))
    return on_head(bucket, total, may_take and not (is_hooked or terms[0].requires_grad))
