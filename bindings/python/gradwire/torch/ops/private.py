"""Every private name of PyTorch or Python that we touch, so that a new release breaks one file.

scripts/lint refuses such a name anywhere else.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import functools
import importlib
import itertools
import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import torch
from torch import Tensor, _compile, nn
from torch._C import _distributed_c10d
from torch._subclasses import meta_utils
from torch.amp.grad_scaler import GradScaler, OptState
from torch.autograd.graph import Node
from torch.distributed import distributed_c10d
from torch.optim import Optimizer
from torch.optim import optimizer as torch_optimizer
from torch.utils import _python_dispatch, _pytree

# `signal` wraps these to make enums of their results, which takes nearly thirty times as long.
signal_handler, set_signal_handler = _signal.getsignal, _signal.signal


def is_called_from(package: str, frames: int | None = None) -> bool:
    """Whether a module of the package is among the callers, or among the nearest `frames`."""
    callers = itertools.islice(traceback.walk_stack(sys._getframe(1)), frames)
    return any(frame.f_globals.get("__name__", "").startswith(package) for frame, _ in callers)


# Tensors

foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_
#: What a GradScaler runs on a list of gradients.
unscale_and_check_ = torch._amp_foreach_non_finite_check_and_unscale_
tree_map_only = _pytree.tree_map_only
#: Counts the writes to a tensor and its views.
version: Callable[[Tensor], int] = operator.attrgetter("_version")
#: In this block no subclass's `__torch_function__` runs.
no_subclass_dispatch = torch._C.DisableTorchFunctionSubclass


def wraps_other_tensors(tensor: Tensor) -> bool:
    """Whether it is of a subclass, as DTensor is, whose values are not in its own storage."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_own_memory(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not wraps_other_tensors(tensor)


def _storage_users(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)


_SOLE_USER = _storage_users(torch.empty(1, device="cpu"))


def aliases(tensor: Tensor) -> int:
    """How many other tensors use this one's memory."""
    return 0 if tensor.is_sparse else _storage_users(tensor) - _SOLE_USER


@contextlib.contextmanager
def outside_forward() -> Iterator[None]:
    """Sets aside what an interrupted forward pass has switched on."""
    has_modes = torch._C._len_torch_dispatch_stack() > 0
    with (
        no_subclass_dispatch(),
        torch._C._DisableAutocast(),
        torch._C._DisableFuncTorch(),
        _python_dispatch._disable_current_modes() if has_modes else contextlib.nullcontext(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


# Autograd


def wrap_backward(around: Callable[[Callable[[], Any], list[Node]], Any]) -> None:
    """Has `around(run, roots)` take the place of each pass that accumulates into `.grad`."""
    engine: Any = vars(torch.autograd)["_engine_run_backward"]

    @functools.wraps(engine)
    def run(outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("accumulate_grad"):
            return engine(outputs, *args, **kwargs)
        nodes = [each.grad_fn if isinstance(each, Tensor) else each.node for each in outputs]
        is_partial = bool(args[3])  # its `inputs`: a node may then give terms that go nowhere
        roots = [node for node in nodes if node is not None and not is_partial]
        return around(lambda: engine(outputs, *args, **kwargs), roots)

    # The tracer patches both for a while, and then restores both from the second.
    for module in (torch.autograd, torch.autograd.graph):
        vars(module)["_engine_run_backward"] = never_compiled(run)


def report_clipping(report: Callable[[list[Tensor]], None]) -> None:
    """From now on, calls `report` with the gradients that torch.nn.utils is about to clip by norm.

    A script may have imported clip_grad_norm_ already, so this wraps a function that it calls.
    """
    module = vars(torch.nn.utils.clip_grad)
    clippers = ("clip_grad_norm_", "_clip_grads_with_norm_")
    sort = module["_group_tensors_by_device_and_dtype"]

    def report_and_sort(lists: list[list[Tensor]], *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and sys._getframe(1).f_code.co_name in clippers:
            report(lists[0])
        return sort(lists, *args, **kwargs)

    module["_group_tensors_by_device_and_dtype"] = report_and_sort


def gradient_hooks(parameter: Tensor) -> int:
    """How many hooks run after the parameter's gradient has been accumulated."""
    return len(parameter._post_accumulate_grad_hooks or ())


def has_term_hooks(parameter: Tensor) -> bool:
    """Whether register_hook() has added any, which see a pass's gradient before it accumulates."""
    with no_subclass_dispatch():
        return bool(parameter._backward_hooks)


def reconnect_gradient_hooks(parameter: Tensor) -> None:
    """torch.utils.swap_tensors leaves a parameter its hooks, but autograd no longer calls them."""
    with no_subclass_dispatch():
        if (hooks := parameter._post_accumulate_grad_hooks) is not None:
            parameter._post_accumulate_grad_hooks = hooks


# torch.compile

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function) -> _Function:
    """Like torch.compiler.disable, but the compiler is imported only at the first call."""
    return cast(_Function, _compile._disable_dynamo(function))


def call_before_compiling(callback: Callable[..., None]) -> None:
    """Call this again after torch.compiler.reset(), which forgets the callback."""
    handler = importlib.import_module("torch._dynamo").callback_handler
    if callback not in handler.start_callbacks:
        handler.register_start_callback(callback)


@contextlib.contextmanager
def outside_compiler() -> Iterator[None]:
    """Optimizers round differently while they believe that they are being traced."""
    # Each release keeps the flag behind this function somewhere else.
    before, torch.compiler.is_compiling = torch.compiler.is_compiling, lambda: False
    try:
        yield
    finally:
        torch.compiler.is_compiling = before


def report_traced_tensors(report: Callable[[Tensor], None]) -> None:
    """From now on, calls `report` with each tensor that the compiler takes as an input."""
    describer: Any = meta_utils.MetaTensorDescriber
    identify = describer.get_tensor_id

    def identify_and_report(self: object, tensor: Tensor) -> Any:
        report(tensor)
        return identify(self, tensor)

    describer.get_tensor_id = identify_and_report


def is_compiled(module: nn.Module) -> bool:
    """Whether `module` is what torch.compile returned."""
    return "_orig_mod" in module._modules


def compiled_call(module: nn.Module) -> Any:
    """What module.compile() has put in the place of the module's call, or None."""
    return module._compiled_call_impl


def set_compiled_call(module: nn.Module, call: Callable[..., Any]) -> None:
    module._compiled_call_impl = call


# Modules

BatchNorm: TypeAlias = nn.modules.batchnorm._BatchNorm


is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled


def record_until(name: str, future: torch.futures.Future[None]) -> None:
    """Starts a profiler's span that ends with the future, on whatever thread sets that."""
    with torch.profiler.record_function(name) as span:
        span._call_end_callbacks_on_future(future)


def call_before_profiler_stops(callback: Callable[[], None]) -> None:
    module = vars(torch.autograd.profiler)
    disable = module["_disable_profiler"]

    def call_and_disable() -> Any:
        callback()
        return disable()

    module["_disable_profiler"] = call_and_disable


class ModuleWithNotes(nn.Module):
    """Has entries in its state_dict that are no parameters or buffers, and that a file may lack."""

    def state_notes(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def load_state_notes(self, entries: Mapping[str, Tensor]) -> None:
        """Runs after the parameters have been loaded, with all of this module's entries."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: note for name, note in self.state_notes().items()})

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        mine = [*self._parameters, *self.state_notes()]
        entries = {name: state_dict[prefix + name] for name in mine if prefix + name in state_dict}
        for name in self.state_notes():
            state_dict.pop(prefix + name, None)  # load_state_dict() has made a copy
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self.load_state_notes(entries)


def own_parameters(module: nn.Module) -> list[Tensor]:
    """A quick parameters(recurse=False), with those in the module's parameter lists and dicts."""
    found: list[Tensor] = [each for each in module._parameters.values() if each is not None]
    for child in module._modules.values():
        if isinstance(child, (nn.ParameterList, nn.ParameterDict)):
            found += own_parameters(child)
    return found


# Optimizers


def note_step_for_scheduler(optimizer: Optimizer) -> None:
    """Or a learning-rate scheduler would warn that it is stepped before its optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def step_pre_hooks(optimizer: Optimizer) -> list[Callable[..., Any]]:
    return [
        *torch_optimizer._global_optimizer_pre_hooks.values(),
        *optimizer._optimizer_step_pre_hooks.values(),
    ]


#: GradScaler.step() reads this attribute of an optimizer just before it looks at the gradients.
UNSCALES_ITSELF = "_step_supports_amp_scaling"


def loss_scale(scaler: GradScaler) -> Tensor | None:
    """The scale where it lies, or None before the scaler's first use."""
    return scaler._get_scale_async()


def has_unscaled(scaler: GradScaler, optimizer: Optimizer) -> bool:
    """Whether the scaler has unscaled the optimizer's gradients since its last update()."""
    return scaler._per_optimizer_states[id(optimizer)]["stage"] is not OptState.READY


def declare_unscaled_and_finite(scaler: GradScaler, optimizer: Optimizer) -> None:
    """Keeps the scaler from touching the optimizer's gradients in this step."""
    state = scaler._per_optimizer_states[id(optimizer)]
    state["found_inf_per_device"] = {torch.device("cpu"): torch.zeros((), device="cpu")}
    state["stage"] = OptState.UNSCALED


# torch.distributed

HashStore = _distributed_c10d.HashStore
GradBucket: TypeAlias = _distributed_c10d.GradBucket


def wrap_new_process_group(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wraps the one function that every rank passes through in dist.new_group()."""
    distributed_c10d._new_process_group_helper = wrap(distributed_c10d._new_process_group_helper)


def wrap_barrier_after_init(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wraps the barrier that TORCH_DIST_INIT_BARRIER asks for, which needs a shared store."""
    distributed_c10d._store_based_barrier = wrap(distributed_c10d._store_based_barrier)


def is_destroyed(group: distributed_c10d.ProcessGroup) -> bool:
    return group not in distributed_c10d._world.pg_map


def dtensor_module() -> Any:
    """PyTorch 2.4 has it only under this name."""
    return importlib.import_module("torch.distributed._tensor")


def _fsdp_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group] if groups is None else groups))


def fsdp_parameters(module: nn.Module) -> list[tuple[Tensor, int]]:
    """The shards that this module's fully_shard() reduces, in order, and their padded sizes."""
    shards = [each for group in _fsdp_groups(module) for each in group.fsdp_params]
    for shard in shards:
        shard.reset_sharded_param()  # to_empty() and loading with `assign` replace a parameter
    return [(each.sharded_param, each.padded_sharded_param_size.numel()) for each in shards]


def fsdp_replicas(module: nn.Module) -> distributed_c10d.ProcessGroup | None:
    return getattr(_fsdp_groups(module)[0].mesh_info, "replicate_process_group", None)
