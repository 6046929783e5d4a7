"""The registry."""

from registry import comparisons, targets

CASES = [*targets.CASES, *comparisons.CASES]
