"""horovodrun's flags, and what they become here."""

import argparse
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from gradwire import _core
from gradwire.errors import InvalidArgument
from gradwire.launcher import hosts

_SIZED_BY_THE_LINK = "gradwire sizes its traffic by the link that it measures"
_MEANINGLESS = {
    _SIZED_BY_THE_LINK: """--cycle-time-ms --cache-capacity --autotune --no-autotune
        --autotune-log-file --autotune-warmup-samples --autotune-steps-per-sample
        --autotune-bayes-opt-max-samples --autotune-gaussian-process-noise""",
    "gradwire chooses its algorithm by the hosts": """--hierarchical-allreduce
        --no-hierarchical-allreduce --hierarchical-allgather --no-hierarchical-allgather
        --torus-allreduce --no-torus-allreduce --num-nccl-streams""",
    "gradwire always runs on mpirun, elastic jobs too": "--gloo --gloo-timeout-seconds --jsrun",
    "leave it out": """--config-file --disable-cache --timeline-mark-cycles
        --no-timeline-mark-cycles --mpi-threads-disable --no-mpi-threads-disable --thread-affinity
        --log-with-timestamp --log-without-timestamp --log-hide-timestamp
        --no-log-hide-timestamp""",
}


@dataclass(frozen=True)
class Elasticity:
    least_ranks: int
    most_ranks: int
    discovery: list[str] | None
    default_slots: int
    wait_seconds: float
    most_restarts: int | None
    ban_seconds: tuple[float, float]
    state_dir: Path | None


@dataclass(frozen=True)
class Launch:
    command: list[str]
    ranks: int
    slots: hosts.Slots
    elasticity: Elasticity | None
    start_seconds: float
    ssh_arguments: list[str]
    mpirun_arguments: list[str]
    variables: dict[str, str]
    output_folder: Path | None
    has_timestamps: bool
    is_verbose: bool


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InvalidArgument(message)


class _Refused(argparse.Action):
    def __call__(self, _parser: Any, _options: Any, _values: Any, flag: str | None = None) -> None:
        raise InvalidArgument(f"horovodrun's {flag} has no meaning here: {self.const}")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("gradwire-run", description="Starts a job on some hosts.", allow_abbrev=False)
    built = f"{_core.__version__}: MPI, CUDA {_core.cuda_built()}, NCCL {_core.nccl_built() > 0}"
    add = parser.add_argument
    add("-v", "--version", action="version", version=_core.__version__)
    add("-cb", "--check-build", action="version", version=built, help="show what is built in")
    add("-np", "--num-proc", type=positive, required=True, metavar="N", help="the number of ranks")
    add("--verbose", action="store_true", help="show mpirun's command")
    add("command", nargs=argparse.REMAINDER)

    add = parser.add_mutually_exclusive_group().add_argument
    add("-H", "--hosts", help="as in host0:2,host1:2; by default this one")
    add("-hostfile", "--hostfile", type=Path, help="a line for each, as in host0 slots=2")
    add("--host-discovery-script", metavar="COMMAND", help="prints a line for each, as in host0:2")

    add = parser.add_argument_group("elastic jobs").add_argument
    add("--min-np", "--min-num-proc", type=positive, metavar="N", help="by default -np")
    add("--max-np", "--max-num-proc", type=positive, metavar="N", help="by default -np")
    add("--slots-per-host", type=positive, default=1, metavar="N", help="where a line gives none")
    add("--state-dir", type=Path, help="for the commits, on each host; by default a temporary one")
    add("--elastic-timeout", type=positive, default=600, metavar="SECONDS",
        help="to wait for --min-np ranks (%(default)s)")  # fmt: skip
    add("--start-timeout", type=positive, default=600, metavar="SECONDS",
        help="for the ranks to get through init() (%(default)s)")  # fmt: skip
    add("--reset-limit", type=int, metavar="N", help="the most restarts")
    add("--blacklist-cooldown-range", type=positive, nargs=2, default=(10, 3600), metavar="SECONDS",
        help="how long a host that keeps failing is left out (10 to 3600)")  # fmt: skip

    add = parser.add_argument_group("the network").add_argument
    add("-p", "--ssh-port", type=positive, metavar="PORT")
    add("-i", "--ssh-identity-file", metavar="FILE")
    add("--network-interfaces", "--network-interface", action="append", default=[], metavar="NAMES")
    add("--tcp", action="store_true", help="use nothing else between hosts")
    add("--mpi", action="store_true", help="always so")
    add("--mpi-args", default="", help="more arguments for mpirun")
    add("--binding-args", default="--bind-to none --map-by slot", help="by default %(default)s")

    add = parser.add_argument_group("output and settings").add_argument
    add("--output-filename", type=Path, metavar="FOLDER", help="also keeps each rank's output")
    add("-prefix-timestamp", "--prefix-output-with-timestamp", action="store_true")
    add(
        "--log-level",
        type=str.lower,
        choices=["trace", "debug", "info", "warning", "error", "fatal"],
    )
    add("--timeline-filename", metavar="FILE")
    add("--fusion-threshold-mb", type=int, metavar="MIB")
    add("--stall-check", action=argparse.BooleanOptionalAction, default=True)
    add("--stall-check-warning-time-seconds", type=int, metavar="SECONDS")
    add("--stall-check-shutdown-time-seconds", type=int, metavar="SECONDS")
    for reason, flags in _MEANINGLESS.items():
        add(*flags.split(), action=_Refused, nargs="?", const=reason, help=argparse.SUPPRESS)
    return parser


def parse(arguments: Sequence[str]) -> Launch:
    """Raises InvalidArgument."""
    given = _parser().parse_args(arguments)
    command = given.command[1:] if given.command[:1] == ["--"] else given.command
    if not command:
        raise InvalidArgument("give the command that each rank runs, as in: python train.py")
    slots, elasticity = _slots(given), _elasticity(given)
    needed = elasticity.least_ranks if elasticity else given.num_proc
    if not given.host_discovery_script and sum(slots.values()) < needed:
        raise InvalidArgument(f"the hosts have {sum(slots.values())} slots, for {needed} ranks")
    return Launch(
        command,
        given.num_proc,
        slots,
        elasticity,
        given.start_timeout,
        _ssh_arguments(given),
        [*_words("--binding-args", given.binding_args), *_words("--mpi-args", given.mpi_args)],
        _variables(given),
        given.output_filename,
        given.prefix_output_with_timestamp,
        given.verbose,
    )


def _words(flag: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InvalidArgument(f"{flag}: {error}") from None


def _slots(given: argparse.Namespace) -> hosts.Slots:
    if given.hostfile:
        try:
            lines = given.hostfile.read_text("utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            raise InvalidArgument(f"cannot read {given.hostfile} as UTF-8 text: {error}") from None
        return hosts.parse(lines, given.slots_per_host)
    if given.hosts is not None:
        return hosts.parse(given.hosts.split(","), given.slots_per_host)
    return {} if given.host_discovery_script else {"localhost": given.num_proc}


def _elasticity(given: argparse.Namespace) -> Elasticity | None:
    script = given.host_discovery_script
    if not (script or given.min_np or given.max_np or given.state_dir):
        return None
    least, most = given.min_np or given.num_proc, given.max_np or given.num_proc
    if not least <= given.num_proc <= most:
        raise InvalidArgument(f"-np must be from --min-np to --max-np: {least} to {most}")
    discovery = None
    if script:
        is_file = Path(script).is_file()
        discovery = [str(Path(script).absolute())] if is_file else _words("the script", script)
    shortest, longest = sorted(given.blacklist_cooldown_range)
    return Elasticity(
        least, most, discovery, given.slots_per_host, given.elastic_timeout, given.reset_limit,
        (shortest, longest), given.state_dir and given.state_dir.absolute(),
    )  # fmt: skip


def _ssh_arguments(given: argparse.Namespace) -> list[str]:
    port, identity = given.ssh_port, given.ssh_identity_file
    if identity and re.search(r"\s", identity):
        raise InvalidArgument(
            "mpirun cannot pass ssh a path with a space: link to the identity file"
        )
    return [*(["-p", str(port)] if port else []), *(["-i", identity] if identity else [])]


def _variables(given: argparse.Namespace) -> dict[str, str]:
    interfaces = ",".join(given.network_interfaces) or None
    fusion = given.fusion_threshold_mb
    is_checked = given.stall_check
    wanted = {
        "OMPI_MCA_btl_tcp_if_include": interfaces,
        "NCCL_SOCKET_IFNAME": interfaces,
        "OMPI_MCA_pml": "ob1" if given.tcp else None,
        "OMPI_MCA_btl": "^openib,uct,ofi,usnic" if given.tcp else None,
        "GRADWIRE_LOG_LEVEL": "error" if given.log_level == "fatal" else given.log_level,
        "GRADWIRE_TIMELINE": given.timeline_filename,
        "GRADWIRE_FUSION_BYTES": None if fusion is None else f"{fusion}M",
        "GRADWIRE_STALL_WARNING_SECONDS": given.stall_check_warning_time_seconds
        if is_checked
        else 0,
        "GRADWIRE_TIMEOUT_SECONDS": given.stall_check_shutdown_time_seconds,
    }
    return {name: str(value) for name, value in wanted.items() if value is not None}
