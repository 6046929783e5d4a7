"""Names the cure when a plugin's outside package is missing."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def importing(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"gradwire.{extra} needs {error.name}: pip install 'gradwire[{extra}]'", name=error.name
        ) from error
