"""What each rank of gradwire.run() runs. Rank 0 has the pickled call on its standard input."""

import base64
import os
import pickle

import cloudpickle

import gradwire as gw
from gradwire import launched


def _read(count: int) -> bytes:
    """No more than that: what follows would be the launcher's request to restart."""
    data = bytearray()
    while len(data) < count:
        if not (more := os.read(0, count - len(data))):
            raise gw.StateError("mpirun has not passed the whole function on to rank 0")
        data += more
    return bytes(data)


if __name__ == "__main__":
    gw.init()
    call = _read(int.from_bytes(_read(8), "little")) if gw.rank() == 0 else b""
    call = gw.allgather(call, "gradwire.run's function")
    gw.shutdown()  # the function has its own init(), perhaps with other settings
    function, args, kwargs = pickle.loads(call)
    result = cloudpickle.dumps(function(*args, **kwargs))
    launched.report(launched.Report.RESULT, base64.b64encode(result).decode())
