"""Compresses what a model under fully_shard reduces between its replicas."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import gradwire as gw
from gradwire.handle import together
from gradwire.torch.distributed.process_group import ProcessGroup, op_name
from gradwire.torch.gradients import by_rank, hooks, steps
from gradwire.torch.gradients.residuals import Residuals
from gradwire.torch.ops import operations, private
from gradwire.torch.ops.compression import AUTO, Codec, CompressionChoice, codec_of_parameter
from gradwire.torch.ops.tensors import result_of

_VERSION = 1
_SAMPLED_ELEMENTS = 256


@dataclass(frozen=True)
class _Shard:
    name: str
    parameter: Any
    #: With FSDP's padding.
    elements: int
    codec: Codec


def fsdp_hook(model: nn.Module, compression: CompressionChoice = "int8") -> "FSDPHookState":
    """Collective. Call it after fully_shard() on a mesh that replicates across the hosts.

    The result holds the residuals, and belongs in the checkpoint.
    """
    units = [module for module in model.modules() if hasattr(module, "set_requires_all_reduce")]
    units = [unit for unit in units if private.fsdp_parameters(unit)]
    if not units:
        raise gw.InvalidArgument("fsdp_hook needs a model that fully_shard() has been applied to")
    if not hasattr(units[0], "set_custom_all_reduce"):
        raise gw.InvalidArgument(
            "fsdp_hook needs a PyTorch with FSDPModule.set_custom_all_reduce, such as 2.16"
        )
    replicas = {private.fsdp_replicas(unit) for unit in units}
    if None in replicas or len(replicas) > 1:
        raise gw.InvalidArgument(
            "fsdp_hook compresses the reduction between replicas, of which this model needs one "
            "set: give each fully_shard() the same mesh of (hosts, ranks of a host)"
        )
    if not isinstance(group := replicas.pop(), ProcessGroup):
        raise gw.InvalidArgument(
            "fsdp_hook needs a mesh that was made after hvd.init_process_group()"
        )

    names = {id(parameter): name for name, parameter in model.named_parameters()}

    def shard_of(parameter: Tensor, elements: int) -> _Shard:
        name = names[id(parameter)]
        codec = codec_of_parameter(compression, name, parameter.dtype, parameter.numel())
        if codec is AUTO or codec.may_starve:
            raise gw.InvalidArgument(
                f"fsdp_hook supports int8, int4, int2, fp16 and bf16, not {codec.spelling}"
            )
        return _Shard(name, parameter, elements, codec)

    shards = [[shard_of(*each) for each in private.fsdp_parameters(unit)] for unit in units]
    every = [shard for of_unit in shards for shard in of_unit]
    codecs = ", ".join(sorted({shard.codec.spelling for shard in every}))
    operations.require_same(group.group, "fsdp_hook", "fsdp_hook", f"compression={codecs}").wait()
    state = FSDPHookState(group.group, every)
    for unit, of_unit in zip(units, shards, strict=True):
        unit.set_custom_all_reduce(_Allreduce(state, of_unit))  # type: ignore[operator]
    return state


class FSDPHookState:
    """The residuals of fsdp_hook. torch.distributed.checkpoint saves and loads it as it is."""

    def __init__(self, group: gw.Group, shards: list[_Shard]) -> None:
        self._group = group
        self._shards = [shard for shard in shards if shard.codec.keeps_residual]
        self._residuals = Residuals(group, "fsdp")
        self._residuals.track(
            {shard.name: torch.empty(shard.elements, device="meta") for shard in self._shards}
        )
        self._unclipped: Tensor | None = None
        steps.follow(self)
        hooks.follow_clipping(self._before_clipping)

    def state_dict(self) -> dict[str, Any]:
        """This rank's residuals as of the last step, as DTensors on the parameters' mesh."""
        own = self._residuals.own()
        rows = {
            shard.name: by_rank.as_row(
                own[shard.name]
                if shard.name in own
                else torch.zeros(shard.elements, dtype=torch.float32),
                shard.parameter.device_mesh,
            )
            for shard in self._shards
        }
        return {"gradwire_version": _VERSION, "gradwire_residuals": rows}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads what state_dict() gave on this rank."""
        if state_dict.get("gradwire_version") != _VERSION:
            raise gw.InvalidArgument(
                f"this is not a state_dict of fsdp_hook in a format up to {_VERSION}: upgrade "
                "gradwire if a later one saved it"
            )
        own = {
            name: by_rank.own_part(row) for name, row in state_dict["gradwire_residuals"].items()
        }
        self._residuals.load_state_dict(self._residuals.own_state_dict(own))

    def reduce(self, flat: Tensor, shards: list[_Shard], op: str) -> None:
        """`flat` has the shards' gradients, one after another."""
        # With no gradient yet, any pass since the last step has been dropped.
        self._residuals.drop(shard.name for shard in shards if shard.parameter.grad is None)
        parts, prefix = (
            flat.split_with_sizes([shard.elements for shard in shards]),
            self._residuals.prefix,
        )
        result_of(
            together(
                [
                    operations.allreduce(
                        self._group, part, part, prefix + shard.name, op, codec=shard.codec
                    )
                    for shard, part in zip(shards, parts, strict=True)
                ]
            )
        )

    def _sampled_norm(self) -> Tensor:
        gradients = [shard.parameter.grad for shard in self._shards]
        samples = [
            g.to_local().reshape(-1)[:_SAMPLED_ELEMENTS].float() for g in gradients if g is not None
        ]
        norm: Tensor = torch.linalg.vector_norm(torch.cat(samples)) if samples else torch.zeros(())
        return norm

    def _before_clipping(self) -> None:
        if self._unclipped is None:
            self._unclipped = self._sampled_norm()

    def before_step(self, step: steps.Step) -> None:
        pass

    def before_update(self, step: steps.Step) -> None:
        """Clipping must shrink what the codec held back too, or an outlier would come later."""
        if step.parameter_ids.isdisjoint(id(shard.parameter) for shard in self._shards):
            return
        unclipped, self._unclipped = self._unclipped, None
        if step.is_skipped():
            return
        share = 1.0 if unclipped is None else float(self._sampled_norm() / unclipped)
        self._residuals.commit(share if share < 1 else 1.0, with_absent=True)

    def after_step(self, step: steps.Step) -> None:
        pass

    def on_new_pass(self) -> None:
        self._unclipped = None


class _Allreduce:
    """What FSDP calls for one module's gradients, with its AllReduce's signature."""

    def __init__(self, state: FSDPHookState, shards: list[_Shard]) -> None:
        self._state, self._shards = state, shards

    def __call__(self, tensor: Tensor, group: Any, op: Any, async_op: bool = False) -> None:
        self._state.on_new_pass()
        trained = [shard for shard in self._shards if shard.parameter.requires_grad]
        if sum(shard.elements for shard in trained) == tensor.numel():
            self._state.reduce(tensor, trained, op_name(op))
            return
        warnings.warn(
            f"the module of '{self._shards[0].name}' travels uncompressed in a step in which some "
            "of its parameters get no gradient: freeze those, or shard them apart",
            stacklevel=2,
        )
        dist.all_reduce(tensor, op, group)
