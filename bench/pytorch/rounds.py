"""The settings that gradwire's local steps and torchft's DiLoCo have in common."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rounds:
    steps: int
    delay: int = 0
    outer_rate: float = 1.0
    outer_momentum: float = 0.0

    @staticmethod
    def parse(text: str) -> "Rounds":
        numbers = text.split(",")
        return Rounds(*map(int, numbers[:2]), *map(float, numbers[2:]))

    def __str__(self) -> str:
        return (
            f"{self.steps} local steps"
            + f", delay {self.delay}" * (self.delay > 0)
            + f", outer rate {self.outer_rate:g}" * (self.outer_rate != 1)
            + f", momentum {self.outer_momentum:g}" * (self.outer_momentum > 0)
        )
