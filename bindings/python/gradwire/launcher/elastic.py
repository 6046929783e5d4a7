"""Starts a job again and again, on the hosts that are left and those that have come."""

import concurrent.futures
import hashlib
import json
import os
import secrets
import time
from pathlib import Path

from gradwire import launched
from gradwire.errors import StateError
from gradwire.launched import Report
from gradwire.launcher import hosts
from gradwire.launcher.attempt import Attempt
from gradwire.launcher.flags import Elasticity, Launch
from gradwire.launcher.lookout import Lookout
from gradwire.launcher.output import say
from gradwire.launcher.supervisor import GRACE_SECONDS, Supervisor, show_error

#: A host that was lost rejoins later, if it takes longer than this to answer.
_SUSPECT_SECONDS = 1.0
#: A running job's host may be too busy for ssh for a while.
_SILENCE_SECONDS = 30.0
_MOST_FAILURES_IN_VAIN = 5


class ElasticJob:
    def __init__(
        self, supervisor: Supervisor, launch: Launch, rules: Elasticity, lookout: Lookout
    ) -> None:
        self._supervisor, self._launch, self._rules, self._lookout = (
            supervisor,
            launch,
            rules,
            lookout,
        )
        self._bans = hosts.Bans(*rules.ban_seconds)
        self._state_dir = rules.state_dir or Path(f"/var/tmp/gradwire-{secrets.token_hex(8)}")
        #: Every host that has had ranks, the latest first.
        self._used: list[str] = []
        #: The hosts of the last attempt that got through init(), and those that the next is for.
        self._proven: set[str] = set()
        self._wanted: set[str] = set()
        self._last_commits: dict[str, int] = {}

    def run(self) -> int:
        try:
            status = self._run_attempts()
        except BaseException:
            self._say_where_the_commit_is()
            raise
        if status != 0:
            self._say_where_the_commit_is()
        elif self._rules.state_dir is None:
            with concurrent.futures.ThreadPoolExecutor(32) as pool:  # a lost host keeps its copy
                for host in self._used:
                    pool.submit(self._lookout.run_on, host, ["rm", "-rf", str(self._state_dir)])
        return status

    def _say_where_the_commit_is(self) -> None:
        if self._last_commits:
            say(f"the last commit is kept: go on from it with --state-dir {self._state_dir}")

    def _run_attempts(self) -> int:
        restarts = failures_in_vain = 0
        suspect = None
        while True:
            placed = self._wait_for_hosts(suspect)
            self._used = list(dict.fromkeys([*placed, *self._used]))
            listed = ",".join(f"{host}:{count}" for host, count in placed.items())
            say(f"{'starting again' if restarts else 'starting'} on {listed}")
            with self._supervisor.attempting(placed, self._variables(restarts)) as attempt:
                status = self._watch(attempt)
            reports, suspect = attempt.reports, attempt.lost
            self._proven = set(placed) if reports[Report.STARTED] else self._proven
            newer = {
                series: number
                for series, number in attempt.last_commits.items()
                if number > self._last_commits.get(series, 0)
            }
            self._last_commits |= newer
            failures_in_vain = 0 if newer else failures_in_vain
            if status == 0:
                return 0
            if not reports[Report.READY_TO_RESTART]:
                if self._is_the_scripts_fault(attempt, status):
                    show_error(attempt)
                    return status or 1
                self._note_loss(attempt, status)
                failures_in_vain += 1
            restarts += 1
            if failures_in_vain > _MOST_FAILURES_IN_VAIN:
                raise StateError(
                    f"the job has failed {failures_in_vain} times with no commit between"
                )
            if self._rules.most_restarts is not None and restarts > self._rules.most_restarts:
                raise StateError(f"the job has reached its --reset-limit of {restarts - 1}")

    def _variables(self, restarts: int) -> dict[str, str]:
        command = b"\0".join(map(os.fsencode, self._launch.command))
        return {
            launched.STATE_DIR: str(self._state_dir),
            launched.JOB: hashlib.sha256(command).hexdigest()[:16],
            launched.RESTARTS: str(restarts),
            launched.COMMITS: json.dumps(self._last_commits),
        }

    def _usable(self, since: float) -> dict[str, bool | None]:
        allowed = [
            host for host in self._lookout.slots if self._bans.allows(host, time.monotonic())
        ]
        return {host: self._lookout.answers(host, since) for host in allowed}

    def _place(self, usable: dict[str, bool | None]) -> hosts.Slots:
        slots = {host: count for host, count in self._lookout.slots.items() if usable.get(host)}
        return hosts.place(slots, self._rules.most_ranks, first=self._used)

    def _wait_for_hosts(self, suspect: str | None) -> hosts.Slots:
        """Hosts that the last attempt did not want hold up no restart: they join later."""
        began, has_said = time.monotonic(), False
        while True:
            usable, waited = self._usable(began), time.monotonic() - began
            is_early = waited < _SUSPECT_SECONDS
            expected = usable if is_early or not self._wanted else self._wanted - {suspect}
            awaited = [host for host in expected if usable.get(host, False) is None]
            ranks = sum((placed := self._place(usable)).values())
            if not awaited and ranks >= self._rules.least_ranks:
                return placed
            short = f"the hosts have room for {ranks} of at least {self._rules.least_ranks} ranks"
            if waited > self._rules.wait_seconds and not awaited:
                raise StateError(f"after {self._rules.wait_seconds} s (--elastic-timeout) {short}")
            if not awaited and not has_said:
                has_said = True
                say(f"{short}: waiting up to {self._rules.wait_seconds} s for more")
            self._supervisor.tick()

    def _watch(self, attempt: Attempt) -> int | None:
        """Until the attempt has ended, or must be ended. Returns mpirun's status, if it has one."""
        has_asked, next_look = False, 0.0
        while (status := self._supervisor.tick(attempt)) is None:
            if attempt.lost or attempt.reports[Report.READY_TO_RESTART]:
                return None
            if attempt.reports[Report.FAILED]:
                return attempt.wait(GRACE_SECONDS)
            if (now := time.monotonic()) < next_look:
                continue
            next_look = now + 0.25
            if (
                not attempt.reports[Report.STARTED]
                and now - attempt.began > self._launch.start_seconds
            ):
                say(
                    f"after {self._launch.start_seconds} s (--start-timeout) the ranks are not "
                    "through init(), or their command has redirected their standard error"
                )
                return None
            # Before init() and after shutdown() no rank would notice a lost host. And none can
            # tell the launcher that all are lost.
            watched = list(attempt.placed)[: 1 if attempt.is_watched else None]
            for host in watched:
                if self._lookout.silent_seconds(host) > _SILENCE_SECONDS * attempt.is_watched:
                    attempt.lost = host
            placed = self._place(
                self._usable(attempt.began)
                | {host: True for host in attempt.placed if host in self._lookout.slots}
            )
            self._wanted = {*attempt.placed, *placed}
            if placed != attempt.placed and not has_asked:
                has_asked = attempt.ask_to_restart()
                if has_asked:
                    say("the hosts have changed: the job starts again at its next commit")
        return status

    def _is_the_scripts_fault(self, attempt: Attempt, status: int | None) -> bool:
        if attempt.lost:
            return False
        if attempt.reports[Report.FAILED]:
            return True
        is_own_status = status is not None and status < 128
        return is_own_status and (not self._proven or bool(attempt.reports[Report.ENDED]))

    def _note_loss(self, attempt: Attempt, status: int | None) -> None:
        # A start that fails is put down to the hosts that are new.
        new = [host for host in attempt.placed if self._proven and host not in self._proven]
        if not attempt.lost:
            say(f"the job has ended {'early' if status is None else f'with status {status}'}")
        for host in [attempt.lost] if attempt.lost else new:
            seconds = self._bans.note_failure(host, time.monotonic())
            what = f"a rank on {host} is lost" if attempt.lost else f"{host} has failed to start"
            say(what + f", so often that it is left out for {seconds:g} s" * (seconds > 0))
