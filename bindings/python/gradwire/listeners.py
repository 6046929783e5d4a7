"""Tells objects of an event without keeping them alive."""

import weakref
from collections.abc import Callable


class Listeners:
    """Bound methods, called in the order in which they were added."""

    def __init__(self) -> None:
        self._methods: list[weakref.WeakMethod[Callable[[], None]]] = []

    def add(self, method: Callable[[], None]) -> None:
        self._methods = [*(each for each in self._methods if each()), weakref.WeakMethod(method)]

    def call(self) -> None:
        for reference in self._methods:
            if (method := reference()) is not None:
                method()


#: Called when a group's join() returns.
after_join = Listeners()
#: Called while operations can still be submitted.
before_shutdown = Listeners()
