"""Batch normalisation over the batches of all ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import gradwire as gw
from gradwire.torch.ops import operations, private

# The passes stand still until these few numbers are back, so they overtake the gradients.
_PRIORITY = 1


class SyncBatchNorm(private.BatchNorm):
    """Like torch.nn.BatchNorm1d, 2d or 3d on the ranks' joined batch. A share may be empty.

    In training every rank must run the forward and the backward pass. Evaluation is local.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2 or input.shape[1] != self.num_features:
            raise gw.InvalidArgument(
                f"expected an input of shape [batch, {self.num_features}, ...], not "
                f"{list(input.shape)}"
            )

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        if not self.training or gw.size() == 1:
            return super().forward(input)
        with torch.no_grad():
            count, mean, variance = _joined_moments(input)
            self._track(count, mean, variance)
        output: Tensor = _Normalise.apply(
            input, self.weight, self.bias, mean, torch.rsqrt(variance + self.eps), count
        )
        return output

    def _track(self, count: int, mean: Tensor, variance: Tensor) -> None:
        batches = self.num_batches_tracked
        if self.running_mean is None or self.running_var is None or batches is None:
            return
        batches.add_(1)
        weight = 1 / int(batches) if self.momentum is None else self.momentum
        unbiased = variance * (count / (count - 1))
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), weight)
        self.running_var.lerp_(unbiased.to(self.running_var.dtype), weight)


def _all_but_channels(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.ndim)]


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(1, -1, *[1] * (like.ndim - 2))


def _joined_moments(input: Tensor) -> tuple[int, Tensor, Tensor]:
    """The count, mean and variance of each channel over all ranks."""
    channels, precise = input.shape[1], torch.promote_types(input.dtype, torch.float32)
    mine = input.new_zeros((1, 3, channels), dtype=torch.float64)
    if input.numel():
        moments = torch.var_mean(input.to(precise), _all_but_channels(input), correction=0)
        mine[0, 0], (mine[0, 2], mine[0, 1]) = input.numel() // channels, moments
    everyone = operations.allgather(gw.world, mine, priority=_PRIORITY).wait()
    counts, means, variances = everyone.unbind(1)
    count = int(counts[:, 0].sum())
    if count < 2:
        raise gw.InvalidArgument(f"batch norm needs 2 values a channel over all ranks, not {count}")
    # Merging centred moments avoids the cancellation in E[x²] - E[x]².
    mean = (counts * means).sum(0) / count
    variance = (counts * (variances + (means - mean) ** 2)).sum(0) / count
    return count, mean.to(precise), variance.to(precise)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        inverse_std: Tensor,
        count: int,
    ) -> Tensor:
        gain = inverse_std if weight is None else inverse_std * weight
        ctx.save_for_backward(input, mean, inverse_std, gain)
        ctx.count = count
        output = (input - _per_channel(mean, input)).mul_(_per_channel(gain, input))
        if bias is not None:
            output.add_(_per_channel(bias, input))
        return output.to(input.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, mean, inverse_std, gain = ctx.saved_tensors
        wants_input, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        normalised = (input - _per_channel(mean, input)).mul_(_per_channel(inverse_std, input))
        gradient, dims = gradient.to(normalised.dtype), _all_but_channels(input)
        # The optimizer averages these two over the ranks, like any parameter's gradient.
        of_weight, of_bias = (gradient * normalised).sum(dims), gradient.sum(dims)
        of_input = None
        if wants_input:
            sums = torch.stack([of_weight, of_bias])
            operations.allreduce(gw.world, sums, sums, priority=_PRIORITY).wait()
            slope, offset = (_per_channel(total / ctx.count, input) for total in sums)
            of_input = (gradient - offset - normalised * slope) * _per_channel(gain, input)
        wanted = of_weight if wants_weight else None, of_bias if wants_bias else None
        return of_input, *wanted, None, None, None
