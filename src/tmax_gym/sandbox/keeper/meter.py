"""Samples one sandbox's memory and disk, keeps the peaks, and enforces the disk limit."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from tmax_gym.host.room import NEARLY_FULL, free_bytes
from tmax_gym.sandbox.keeper import disk, processes
from tmax_gym.sandbox.keeper.dozing import IDLE_SECONDS
from tmax_gym.sandbox.keeper.limiter import Limiter, Reading
from tmax_gym.sandbox.keeper.site import Site
from tmax_gym.sandbox.keeper.starvation import Starvation
from tmax_gym.sandbox.protocol import LimitName, Usage
from tmax_gym.tasks.model import Limits

_BUSY_SECONDS, _DISK_SECONDS = 0.05, 0.25
_DISK_TIME_SHARE = 0.1  # Of one core, however many files the sandbox has made.
_MB = 1 << 20
_GRADING_ROOM = 256 * _MB  # What the verifier may still write once the disk limit is hit.
_LEAST_GREED = 1024 * _MB


class Meter:
    def __init__(
        self, limits: Limits, limiter: Limiter, folders: Sequence[Path], site: Site
    ) -> None:
        self._limits, self._limiter = limits, limiter
        self._folders, self._site = folders, site
        self._lent: Sequence[Path] = ()
        self._lent_bytes = 0
        site.reserve.renew()
        # A sandbox that takes this much of a disk that fills up has itself to blame.
        self._greedy = max(self._room() / 2, _LEAST_GREED)
        self._activity: object = None
        self._reading = Reading(0, 0, 0)
        self._peak_ram = self._peak_disk = self._disk_kills = 0
        self._disk_ceiling = limits.disk_mb * _MB
        self._disk_is_stale, self._disk_cost = True, 0.002
        self._disk_read_at = time.monotonic()
        self.due = self._disk_read_at + _BUSY_SECONDS
        self._last_memory_kill = -float("inf")
        self.starvation = Starvation(limiter, limits.cpus)
        self.is_busy = False
        self.fault = ""  # Why the machine has spoilt this sandbox, if it has.

    def tick(self, roots: Sequence[int]) -> None:
        """Call at `due`."""
        activity = self._limiter.activity(roots)
        self.is_busy, self._activity = activity != self._activity, activity
        self.starvation.sample(roots, self.is_busy)
        if self.is_busy:
            self._read_memory(roots)
            self.notice_full_disk(roots)
            self._disk_is_stale = True
        if self._disk_is_stale:
            self._read_disk(roots, max(_DISK_SECONDS, self._disk_cost / _DISK_TIME_SHARE))
        self.due = time.monotonic() + (_BUSY_SECONDS if self.is_busy else IDLE_SECONDS)

    def at_rest(self, roots: Sequence[int]) -> processes.CpuClocks | None:
        """If the last tick left nothing to measure: no other is needed until these have moved."""
        if self.is_busy or self._disk_is_stale or self.starvation.is_awake:
            return None
        clocks = processes.CpuClocks(processes.family(roots))
        # Had it run meanwhile, they could lack a new process.
        return clocks if self._limiter.activity(roots) == self._activity else None

    def usage(self, roots: Sequence[int], exact: bool) -> Usage:
        self._read_memory(roots)
        self._read_disk(roots, 0 if exact else self._disk_cost / _DISK_TIME_SHARE)
        hits: dict[LimitName, int] = {
            "memory": self._reading.memory_kills,
            "processes": self._reading.refused_forks,
            "disk": self._disk_kills,
        }
        return Usage(
            round(self._peak_ram / _MB, 1),
            round(self._peak_disk / _MB, 1),
            hits,
            starved_seconds=self.starvation.seconds,
        )

    @contextmanager
    def lending(self, folders: Sequence[Path]) -> Iterator[None]:
        """Meanwhile, what is added to these folders counts as written too."""
        self._lent, self._lent_bytes = folders, self._size(folders)
        try:
            yield
        finally:
            self._lent, self._lent_bytes = (), 0

    def explains_kill(self, when: float) -> bool:
        """Whether a limit may be what sent SIGKILL to the main process at that time."""
        self._read_memory([])
        return self._reading.ended_main or self._last_memory_kill > when - 2

    def notice_full_disk(self, roots: Sequence[int]) -> None:
        """Cheap, unless it is."""
        if not (self._disk_kills or self.fault) and self._room() < NEARLY_FULL:
            self._read_disk(roots, 0)

    def _room(self) -> float:
        with suppress(IndexError, OSError):  # An engine removes the folder when the sandbox ends.
            return free_bytes(self._folders[0])
        return float("inf")

    def _read_memory(self, roots: Sequence[int]) -> None:
        before, self._reading = self._reading, self._limiter.read(roots)
        self._peak_ram = max(self._peak_ram, self._reading.ram_bytes)
        if self._reading.starved:
            self.fault = "the machine ran out of memory, and killed a process of the sandbox"
        elif self._reading.memory_kills > before.memory_kills:
            self._last_memory_kill = time.monotonic()
            self._peak_ram = max(self._peak_ram, self._limits.memory_mb * _MB)

    def _read_disk(self, roots: Sequence[int], unless_within: float) -> None:
        started = time.monotonic()
        if started - self._disk_read_at < unless_within or not self._folders:
            return
        # Open files first: one that is deleted in between is then missed once, not counted twice.
        used = disk.in_deleted_files(processes.family(roots)) + self._in_files()
        self._peak_disk = max(self._peak_disk, used)
        is_full = not self._disk_kills and self._room() < NEARLY_FULL
        if used >= self._disk_ceiling or (is_full and used >= self._greedy):
            self._disk_kills += 1
            self._disk_ceiling = used + _GRADING_ROOM
            processes.kill_all(lambda: processes.family(roots)[1:])
            if is_full:
                self._site.reserve.release()
        elif is_full:
            self.fault = f"the disk that holds the sandboxes is full ({self._folders[0]})"
        self._disk_is_stale, self._disk_read_at = False, time.monotonic()
        self._disk_cost = self._disk_read_at - started

    def _in_files(self) -> int:
        return self._size(self._folders) + max(0, self._size(self._lent) - self._lent_bytes)

    def _size(self, folders: Sequence[Path]) -> int:
        if (size := disk.in_few_files(folders)) is not None:
            return size
        rows = self._site.children.output(["du", "-sxk0", "--", *folders]).split(b"\0")
        return sum(int(row.split()[0]) * 1024 for row in rows if row)
