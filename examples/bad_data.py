"""How the examples refuse a file."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class DataError(Exception):
    """The input files cannot be used. The message says which, and why."""


@contextmanager
def exit_on_bad_data() -> Iterator[None]:
    try:
        yield
    except (DataError, OSError) as error:
        sys.exit(f"error: {error}")
