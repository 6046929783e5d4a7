"""Makes an optimizer of the same class and with the same state as another, with methods added."""

import functools
import weakref
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, Protocol, TypeVar, cast

from torch.optim import Optimizer
from typing_extensions import Self

from gradwire.torch.optim.slots import parameters_of
from gradwire.torch.report.meter import Meter
from gradwire.torch.report.report import Report


class _Metered(Protocol):
    meter: Meter


_Helper = TypeVar("_Helper", bound=_Metered)
_Added = TypeVar("_Added", bound="Wrapper[Any]")


@dataclass(frozen=True)
class _Parts(Generic[_Helper]):
    helper: _Helper
    wrapped: Optimizer
    optimizer: "weakref.ref[Optimizer]"


class Wrapper(Optimizer, Generic[_Helper]):
    """Lightning wraps an optimizer in a subclass of its class that only forwards reads. So `self`
    may be such a wrapper, and no method keeps anything on it, but on the helper.
    """

    _gradwire: _Parts[_Helper]

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("gradwire's optimizers cannot be copied or pickled: save the state_dict()")

    def report(self) -> Report:
        """Collective. Where the recent steps' time went, and the change that would help most."""
        return self.meter.report(parameters_of(self._real))

    @property
    def meter(self) -> Meter:
        return self._gradwire.helper.meter

    @property
    def _real(self) -> Self:
        return cast(Self, self._gradwire.optimizer())

    def _load_wrapped_state_dict(self, state_dict: Any) -> None:
        real = self._real
        own = {key: value for key, value in state_dict.items() if "gradwire_" not in str(key)}
        super(Wrapper, real).load_state_dict(own)
        # A scheduler that was built before the wrapping holds the wrapped optimizer.
        for key in vars(real).keys() & {"state", "param_groups"}:
            vars(self._gradwire.wrapped)[key] = vars(real)[key]


def wrap(optimizer: Optimizer, added: type[_Added], helper: _Metered) -> _Added:
    wrapper: _Added = object.__new__(_combined(added, type(optimizer)))  # type: ignore[arg-type]
    # A scheduler leaves its own `step` on the instance, which would bypass ours.
    vars(wrapper).update({key: value for key, value in vars(optimizer).items() if key != "step"})
    vars(wrapper)["_gradwire"] = _Parts(helper, optimizer, weakref.ref(wrapper))
    return wrapper


@functools.cache
def _combined(added: type, base: type) -> Any:
    return type(base.__name__, (added, base), {})
