"""The exceptions that gradwire raises. Each message names the cause, the tensor and the ranks."""


class Error(RuntimeError):
    """The base of every gradwire exception."""


class InvalidArgument(Error, ValueError):
    """A call or a setting was refused on this rank. Nothing was sent; the runtime stays usable."""


class StateError(Error):
    """The call does not fit the runtime's state: before init, after shutdown, in a forked child."""


class MismatchError(Error):
    """The ranks described one operation differently. The runtime stays usable."""


class PeerError(Error):
    """The operation needs a rank that has shut down or aborted."""


class TimeoutError(Error):
    """An operation outlasted the timeout. Fatal: every pending and later call fails with it."""


class TransportError(Error):
    """MPI failed, or bytes from a peer made no sense. Fatal, like TimeoutError."""


class OutOfMemory(Error):
    """Work that was under way could not get memory. Fatal, unless a table could not grow."""


class CheckpointError(Error):
    """A store's checkpoint could not be written, or is missing, damaged or too new."""
