"""What opt.report() returns."""

from dataclasses import dataclass
from typing import Any

from gradwire.torch.report.advice import best_change
from gradwire.torch.report.steps import Setup, Steps


@dataclass(frozen=True)
class Report:
    """Times and bytes are those of an average rank in an average step. See docs/observing.md."""

    steps: int
    step_seconds: float
    #: These four add up to step_seconds.
    compute_seconds: float
    link_wait_seconds: float
    late_wait_seconds: float
    codec_seconds: float
    #: The rank that was late in over three quarters of the waiting, if one was.
    late_rank: int | None
    bytes_sent: int
    #: Both are None on one host.
    link_bytes_per_second: float | None
    round_trip_seconds: float | None
    overlap_off: str | None
    cause: str
    advice: str
    #: The optimizer's arguments that follow the advice, if it has any.
    settings: dict[str, Any]
    predicted_step_seconds: float

    def figures(self) -> dict[str, float]:
        """The fields that are numbers, for a logger."""
        numbers = {k: value for k, value in vars(self).items() if isinstance(value, int | float)}
        return {f"gradwire/{name}": float(value) for name, value in numbers.items()}

    def __str__(self) -> str:
        late = "the last rank" if self.late_rank is None else f"rank {self.late_rank}"
        exchange = "exchanges in the host" if self.round_trip_seconds is None else "the link"
        parts = {
            "computing": self.compute_seconds,
            f"waiting for {exchange}": self.link_wait_seconds,
            f"waiting for {late}": self.late_wait_seconds,
            "waiting for codecs": self.codec_seconds,
        }
        lines = [f"A step takes {1e3 * self.step_seconds:.1f} ms, over the last {self.steps}:"]
        for what, seconds in parts.items():
            lines.append(f"{1e3 * seconds:10.1f} ms {seconds / self.step_seconds:5.0%}  {what}")
        lines.append(f"A rank sends {self.bytes_sent / 1e6:.3g} MB a step.")
        if self.link_bytes_per_second is not None and self.round_trip_seconds is not None:
            lines[-1] += (
                f" The link has carried {8 * self.link_bytes_per_second / 1e6:,.0f} Mbit/s, and a "
                f"round trip takes {1e3 * self.round_trip_seconds:.1f} ms."
            )
        if self.overlap_off is not None:
            lines.append(f"The overlap is off: {self.overlap_off}.")
        lines.append(f"{self.advice}.")
        if (predicted := self.predicted_step_seconds) < self.step_seconds:
            gain = self.step_seconds / predicted
            lines[-1] += f" A step would take about {1e3 * predicted:.0f} ms, {gain:.1f}x as fast."
        return "\n".join(lines)


def make_report(steps: Steps, setup: Setup, ranks: list[int]) -> Report:
    """`ranks` are the job's numbers for the rows of `steps`."""
    change = best_change(steps, setup, ranks)
    lateness = steps.compute.max(axis=0) - steps.compute.mean(axis=0)
    last = steps.compute.argmax(axis=0)
    caused = {rank: lateness[last == row].sum() for row, rank in enumerate(ranks)}
    is_noise = steps.late_seconds < steps.step_seconds / 50
    guilty = [rank for rank, share in caused.items() if share > 0.75 * lateness.sum()]
    has_link = setup.hosts > 1
    return Report(
        steps=steps.seconds.shape[1],
        step_seconds=steps.step_seconds,
        compute_seconds=steps.step_seconds - steps.waited_seconds - steps.late_seconds,
        link_wait_seconds=steps.waited_seconds - steps.codec_wait_seconds,
        late_wait_seconds=steps.late_seconds,
        codec_seconds=steps.codec_wait_seconds,
        late_rank=guilty[0] if guilty and not is_noise else None,
        bytes_sent=round(steps.bytes_sent),
        link_bytes_per_second=steps.link_rate * len(ranks) / setup.hosts if has_link else None,
        round_trip_seconds=steps.round_trip_seconds if has_link else None,
        overlap_off=setup.overlap_off,
        cause=change.cause,
        advice=change.advice,
        settings=change.settings,
        predicted_step_seconds=change.step_seconds,
    )
