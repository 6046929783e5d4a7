"""The empty parameter that stands for a table in `model.parameters()`, and its `.grad`.

PyTorch's tools know only parameters and their gradients. So the anchor's `.grad` is a proxy that
turns into the gradient of the table's rows in whatever call it is given to: zero_grad() drops that
gradient, clipping clips it, and a GradScaler unscales it.
"""

from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self

import gradwire as gw
from gradwire.torch.gradients import steps
from gradwire.torch.ops import private
from gradwire.torch.store.row_gradient import RowGradient

# Calls that the empty tensor can answer, so that they need no other rank.
_OF_THE_PROXY = {
    *(
        getattr(Tensor, name).__get__
        for name in (
            *("device", "dtype", "grad_fn", "is_cpu", "is_cuda", "is_sparse", "layout", "ndim"),
            *("requires_grad", "shape"),
        )
    ),
    *(getattr(Tensor, name) for name in ("__hash__", "__repr__", "detach_", "requires_grad_")),
    *(Tensor.is_complex, Tensor.is_floating_point, torch.is_complex),
}
_AUTOGRADS_OWN: Any = Tensor.grad


class Anchor(nn.Parameter):
    #: Tells the optimizers to leave it to its store.
    gradwire_anchor = True
    rows: RowGradient

    @classmethod
    def of(cls, rows: RowGradient) -> Self:
        anchor = cls(torch.zeros(0, dtype=rows.dtype, device="cpu"))
        anchor.rows = rows
        # The first also runs under autograd.grad(), the second only under backward().
        anchor.register_hook(rows.collect)  # type: ignore[no-untyped-call]
        anchor.register_post_accumulate_grad_hook(lambda _: rows.accumulate())  # type: ignore[no-untyped-call]
        return anchor

    @property
    def differs_by_rank(self) -> bool:
        """Whether its gradient is this rank's own, though there are others."""
        return not self.rows.is_shared and gw.size() > 1

    @property
    def grad(self) -> Tensor | None:
        # The store runs this parameter's update, so an optimizer must find nothing to do.
        if not (self.requires_grad and self.rows.exists()) or steps.is_updating():
            return None
        proxy = torch.empty(0, dtype=self.rows.master_dtype, device=self.device).as_subclass(_Proxy)
        proxy.rows = self.rows
        return proxy

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        if not isinstance(gradient, _Proxy):
            _AUTOGRADS_OWN.__set__(self, None)
            self.rows.replace(gradient)


class _Proxy(Tensor):
    rows: RowGradient

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _OF_THE_PROXY:
            with private.no_subclass_dispatch():
                return func(*args, **kwargs)
        if func in (Tensor.zero_, private.foreach_zero_):
            func(private.tree_map_only(_Proxy, _Proxy.drop, args[0]))
            return args[0]
        if func is private.unscale_and_check_:
            return _unscale(*args, **kwargs)
        args, kwargs = private.tree_map_only(_Proxy, _Proxy.average, (args, kwargs))
        return func(*args, **kwargs)

    def drop(self) -> Tensor:
        self.rows.drop()
        return torch.empty(0, dtype=self.dtype, device=self.device)

    def average(self) -> Tensor:
        return self.rows.average(self.device)


def _unscale(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """Each rank unscales its own rows, so that only the verdict has to travel."""
    tables = [each.rows for each in gradients if isinstance(each, _Proxy)]
    plain = [each for each in gradients if not isinstance(each, _Proxy)]
    plain += [values for rows in tables for values in rows.local_values(found_inf.device)]
    if plain:
        private.unscale_and_check_(plain, found_inf, inverse_scale)
    tables[0].share_maximum(found_inf)
