"""What one run measures."""

import statistics
from dataclasses import dataclass


@dataclass
class Reading:
    value: float
    p99: float | None = None
    cpu_ms: float | None = None  # The CPU time of all the process's threads, for each batch.
    checksum: int | None = None  # Of what was received, where every side must receive the same.

    @classmethod
    def of_times(cls, seconds: list[float]) -> "Reading":
        """The p50 and the p99, in µs."""
        return cls(
            statistics.median(seconds) * 1e6, sorted(seconds)[len(seconds) * 99 // 100] * 1e6
        )
