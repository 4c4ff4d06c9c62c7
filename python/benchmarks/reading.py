"""What one run measures."""

import statistics
from dataclasses import dataclass


@dataclass
class Reading:
    value: float
    p99: float | None = None

    @classmethod
    def of_times(cls, seconds: list[float]) -> "Reading":
        """The p50 and the p99, in µs."""
        return cls(
            statistics.median(seconds) * 1e6, sorted(seconds)[len(seconds) * 99 // 100] * 1e6
        )
