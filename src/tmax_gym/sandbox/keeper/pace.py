"""Keeps the sampling of all sandboxes together within a share of one core."""

import threading
import time

_SHARE = 0.4
_MOST_CHARGED = 0.02  # So that a sandbox which is costly to sample cannot hold up the others.


class Pace:
    """A queue of turns. Below the share it is empty, and nobody waits."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free_at = 0.0

    def next_turn(self, cpu_seconds: float) -> float:
        """The earliest time for the next sample, of one whose last has cost that much."""
        with self._lock:
            start = max(self._free_at, time.monotonic())
            self._free_at = start + min(cpu_seconds, _MOST_CHARGED) / _SHARE
        return start
