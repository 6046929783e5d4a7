"""The two ways in: the command gradwire-run, and gradwire.run()."""

import base64
import contextlib
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from gradwire.errors import Error, InvalidArgument
from gradwire.launched import Report
from gradwire.launcher import flags
from gradwire.launcher.elastic import ElasticJob
from gradwire.launcher.flags import Launch
from gradwire.launcher.lookout import Lookout
from gradwire.launcher.output import say
from gradwire.launcher.supervisor import Supervisor


def _run(launch: Launch, supervisor: Supervisor) -> int:
    if launch.elasticity is None:
        return supervisor.supervise(supervisor.run_once)
    with contextlib.closing(Lookout(launch, launch.elasticity)) as lookout:
        return supervisor.supervise(ElasticJob(supervisor, launch, launch.elasticity, lookout).run)


def main() -> NoReturn:
    try:
        launch = flags.parse(sys.argv[1:])
        sys.exit(_run(launch, Supervisor(launch)))
    except Error as error:
        say(str(error))
        sys.exit(2 if isinstance(error, InvalidArgument) else 1)


def run(
    func: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: tuple[int, int] | None = None,
    hosts: str | None = None,
    hostfile: str | None = None,
    host_discovery_script: str | None = None,
    start_timeout: int | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    disable_cache: bool | None = None,
    output_filename: str | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Sequence[str] | str | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[Any]:
    """Calls `func(*args, **kwargs)` on each rank of a new job, and returns the ranks' results.

    The arguments are horovod.run's, and mean what gradwire-run's flags do. Raises Error if the job
    fails.
    """
    import cloudpickle  # no rank of an ordinary job needs it

    interfaces = network_interfaces or network_interface or ()
    values = {
        "num-proc": np or num_proc,
        "min-np": min_np or min_num_proc,
        "max-np": max_np or max_num_proc,
        "slots-per-host": slots,
        "reset-limit": reset_limit,
        "hosts": hosts,
        "hostfile": hostfile,
        "host-discovery-script": host_discovery_script,
        "start-timeout": start_timeout,
        "ssh-port": ssh_port,
        "ssh-identity-file": ssh_identity_file,
        "output-filename": output_filename,
        "mpi-args": mpi_args,
        "network-interfaces": (interfaces if isinstance(interfaces, str) else ",".join(interfaces))
        or None,
    }
    switches = {
        "disable-cache": disable_cache,
        "verbose": verbose,
        "gloo": use_gloo,
        "mpi": use_mpi,
    }
    launch = flags.parse([
        *(f"--{name}={value}" for name, value in values.items() if value is not None),
        *(f"--{name}" for name, is_on in switches.items() if is_on),
        *(["--blacklist-cooldown-range", *map(str, cooldown_range)] if cooldown_range else []),
        *(executable or sys.executable, "-m", "gradwire.launcher.function"),
    ])  # fmt: skip
    call = cloudpickle.dumps((func, args, kwargs or {}))
    supervisor = Supervisor(launch, len(call).to_bytes(8, "little") + call)
    status = _run(launch, supervisor)
    if status != 0 or supervisor.attempt is None:
        errors = [*supervisor.attempt.reports[Report.FAILED].values()] if supervisor.attempt else []
        raise Error("\n".join([f"the job has ended with status {status}", *errors[:1]]))
    results = supervisor.attempt.reports[Report.RESULT]
    ranks = range(sum(supervisor.attempt.placed.values()))
    return [
        pickle.loads(base64.b64decode(results[rank])) if rank in results else None for rank in ranks
    ]
