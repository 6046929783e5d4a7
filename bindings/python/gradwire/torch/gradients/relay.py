"""Operations that start as soon as an earlier one has ended, whatever the script is doing then."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

import gradwire as gw
from gradwire import listeners
from gradwire.handle import Handle
from gradwire.torch.gradients.atomic import atomically


class Relay:
    """Whoever comes first starts them: the callback thread, or a thread that needs their result.

    The other ranks wait for them, so they cannot be left to the script's next call into gradwire.
    """

    def __init__(
        self,
        first: Handle[Tensor],
        start_rest: Callable[[Tensor], Handle[object]],
        device: torch.device,
    ) -> None:
        """`first` is on the host. `start_rest` takes its result, and must not wait."""
        self._first = first
        self._rest: Handle[object] | Callable[[Tensor], Handle[object]] = start_rest
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        listeners.before_shutdown.add(self._try_to_start)
        first.add_done_callback(lambda _: self._try_to_start())

    def done(self) -> bool:
        if not self._first.done():
            return False
        self._try_to_start()
        return not isinstance(self._rest, Handle) or self._rest.done()

    def rest(self) -> Handle[object]:
        """Waits for the first operation."""
        if not isinstance(self._rest, Handle):
            result = self._first.wait()
            with atomically(), _on(self._stream):
                if not isinstance(self._rest, Handle):
                    self._rest = self._rest(result)
        return self._rest

    def _try_to_start(self) -> None:
        with contextlib.suppress(gw.Error):  # whoever needs the result meets it again
            self.rest()


def _on(stream: torch.cuda.Stream | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)
