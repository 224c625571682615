"""Counts the time that a sandbox loses because the machine has no CPU for it."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tmax_gym.sandbox.keeper import processes
from tmax_gym.sandbox.keeper.limiter import Limiter

_SAMPLE_SECONDS = 0.25
_MOST_PROCESSES = 64


class Starvation:
    """A sandbox that competes with itself, or has used up its quota, loses nothing."""

    def __init__(self, limiter: Limiter, cpus: float | None) -> None:
        self._limiter, self._share = limiter, min(cpus or 1, 1)
        self._sampled_at, self._used = time.monotonic(), 0.0
        self._priority = max(0, os.getpriority(os.PRIO_PROCESS, os.getpid()))
        self.is_awake = False
        self.seconds = 0.0

    def sample(self, roots: Sequence[int], has_run: bool) -> None:
        self.is_awake |= has_run
        if (passed := time.monotonic() - self._sampled_at) < _SAMPLE_SECONDS:
            return
        self._sampled_at += passed
        if self.is_awake:  # An idle sandbox costs nothing.
            before, self._used = self._used, self._limiter.cpu_seconds(roots)
            unused = passed - max(0, self._used - before) / self._share
            newest = processes.family(roots)[-_MOST_PROCESSES:] if unused > 0.2 * passed else []
            self.is_awake = any(map(self._wants_cpu, newest))
            self.seconds += unused * self.is_awake

    def skip(self) -> None:
        """After an idle spell without samples, in which it lost nothing."""
        self._sampled_at = max(self._sampled_at, time.monotonic() - _SAMPLE_SECONDS)

    def _wants_cpu(self, pid: int) -> bool:
        """One that has lowered its own priority has chosen to wait."""
        with suppress(OSError, IndexError):
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            state, nice, policy = fields[0], int(fields[16]), int(fields[38])
            return state == b"R" and nice <= self._priority and policy != os.SCHED_IDLE
        return False
