"""Reads lists of hosts, and decides which of them a job runs on. It has no clock and no process."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gradwire.errors import InvalidArgument

#: The ranks that each host takes, in the order listed.
Slots = dict[str, int]

# A name can be no option, and has nothing in it that a shell or mpirun would read.
_ENTRY = re.compile(r"(\w[\w.-]{0,252})(?:(?::|\s+slots\s*=\s*)(\d{1,6}))?", re.ASCII)
_FAILURES_TO_BAN, _FAILURE_MEMORY_SECONDS = 3, 600


def parse(entries: Iterable[str], default_slots: int = 1) -> Slots:
    """Each is `host`, `host:2` or `host slots=2`. Of a repeat, the largest number counts."""
    slots: Slots = {}
    for entry in filter(None, (each.partition("#")[0].strip() for each in entries)):
        if not (found := _ENTRY.fullmatch(entry)):
            raise InvalidArgument(
                f"{entry[:80]!r} is not a host: write a name or an IPv4 address, as host, host:2 "
                "or host slots=2"
            )
        slots[found[1]] = max(slots.get(found[1], 0), int(found[2] or default_slots))
    return {host: count for host, count in slots.items() if count}


def place(slots: Mapping[str, int], most: int, first: Iterable[str] = ()) -> Slots:
    """Up to `most` ranks. The hosts of `first` have the commit, and so keep their places."""
    placed: Slots = {}
    for host in dict.fromkeys([*filter(slots.__contains__, first), *slots]):
        if count := min(slots[host], most - sum(placed.values())):
            placed[host] = count
    return placed


def host_of(rank: int, placed: Mapping[str, int]) -> str | None:
    for host, count in placed.items():
        if (rank := rank - count) < 0:
            return host
    return None


@dataclass
class Bans:
    """Leaves out a host that keeps failing, for twice as long each time."""

    shortest_seconds: float
    longest_seconds: float
    _failures: dict[str, list[float]] = field(default_factory=dict)
    _seconds: dict[str, float] = field(default_factory=dict)
    _until: dict[str, float] = field(default_factory=dict)

    def note_failure(self, host: str, now: float) -> float:
        """Returns the seconds for which it is left out."""
        recent = [at for at in self._failures.get(host, []) if now - at < _FAILURE_MEMORY_SECONDS]
        self._failures[host] = [*recent, now]
        if len(recent) + 1 < _FAILURES_TO_BAN:
            return 0
        doubled = max(2 * self._seconds.get(host, 0), self.shortest_seconds)
        self._seconds[host] = min(doubled, self.longest_seconds)
        self._until[host] = now + self._seconds[host]
        return self._seconds[host]

    def allows(self, host: str, now: float) -> bool:
        return now >= self._until.get(host, now)
