"""Limits on memory, processes and CPU: the interface, and the way without cgroups."""

import os
import resource
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import psutil

from tmax_gym.host import linux, spawning
from tmax_gym.host.ids import available_ids
from tmax_gym.sandbox.keeper import processes
from tmax_gym.sandbox.protocol import Enforcement, LimitName
from tmax_gym.tasks.model import Limits

# Lets the verifier, or a timeout, start in a sandbox whose agent used up its processes.
SPARE_PROCESSES = 512
_PID_MAX = Path("/proc/sys/kernel/pid_max")
_PIDS_USED_ONCE, _LEAST_PIDS_PER_CPU = 300, 8


@dataclass(frozen=True)
class Reading:
    ram_bytes: int
    memory_kills: int
    refused_forks: int
    starved: bool = False  # A process was killed for memory, though the sandbox's limit had room.
    ended_main: bool = False  # Enforcing a limit took the main process's life.


class Limiter(Protocol):
    """`roots` are the sandbox's main process, then any that `run` started beside it."""

    @property
    def enforced(self) -> Mapping[LimitName, Enforcement]: ...

    @property
    def join_files(self) -> Sequence[Path]:
        """A process that writes 0 to each of these comes under the limits."""

    @property
    def views(self) -> Mapping[str, Path]:
        """Folders to show in the sandbox, read-only, where programs look for their limits."""

    def started(self, root: int) -> None: ...

    def activity(self, roots: Sequence[int]) -> object:
        """A cheap value that changes whenever the sandbox has run."""

    def cpu_seconds(self, roots: Sequence[int]) -> float: ...

    def read(self, roots: Sequence[int]) -> Reading: ...

    def allow_processes(self, count: int) -> None: ...


class SampledLimiter:
    """Watches with psutil, and kills what is over a limit."""

    enforced: Mapping[LimitName, Enforcement] = {
        "cpus": "none",
        "memory": "sampled",
        "processes": "sampled",
    }
    join_files = ()
    views: Mapping[str, Path] = {}

    def __init__(self, limits: Limits) -> None:
        self._memory = limits.memory_mb << 20
        self._processes = limits.processes
        self._peak = self._memory_kills = self._refused_forks = 0
        self._ended_main = self._has_started = False
        self._is_root = available_ids().mode == "root"
        with suppress(OSError):  # To get ahead of a fork bomb, where no rlimit binds.
            os.sched_setscheduler(0, os.SCHED_OTHER | os.SCHED_RESET_ON_FORK, os.sched_param(0))
            os.setpriority(os.PRIO_PROCESS, 0, -20)

    def started(self, root: int) -> None:
        # Not through crun: it sets rlimits before it makes the user namespace, and the kernel
        # would then count all sandboxes against this one's limit. Root is exempt from it.
        def limit(pid: int) -> None:
            with suppress(OSError, ValueError):
                resource.prlimit(pid, resource.RLIMIT_NPROC, (self._processes, self._processes))

        if self._is_root and not self._has_started:
            _limit_pids(root, self._processes + SPARE_PROCESSES)
        self._has_started = True
        limit(root)  # First, so that a child is either listed next or inherits it.
        for pid in processes.family([root]):
            limit(pid)

    def activity(self, roots: Sequence[int]) -> object:
        if self._stop_fork_bomb(roots):
            return object() if roots else None
        readings = processes.CpuClocks(processes.family(roots)).readings
        return object() if readings is None else readings

    def cpu_seconds(self, roots: Sequence[int]) -> float:
        total = 0.0
        for pid in processes.family(roots):
            with suppress(psutil.Error):
                total += sum(psutil.Process(pid).cpu_times()[:4])  # With its ended children's.
        return total

    def read(self, roots: Sequence[int]) -> Reading:
        sizes, threads = {}, 0
        roots = () if self._stop_fork_bomb(roots) else roots
        for pid in processes.family(roots):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                memory = process.memory_info()
                sizes[process] = memory.rss - memory.shared
                threads += process.num_threads()
        if threads >= self._processes:
            self._refused_forks += 1
            processes.kill_all(lambda: processes.family(roots[:1])[1:])
        elif sum(sizes.values()) > min(self._peak * 1.05, self._memory):
            # Forked processes each count the pages that they share. The exact figure is slower.
            for process, size in sizes.items():
                with suppress(psutil.Error):
                    sizes[process] = min(size, process.memory_full_info().pss)
            self._peak = max(self._peak, sum(sizes.values()))
            if sum(sizes.values()) > self._memory:
                self._memory_kills += 1
                largest = max(sizes, key=lambda process: sizes[process])
                processes.send([largest.pid], signal.SIGKILL)
        return Reading(self._peak, self._memory_kills, self._refused_forks, False, self._ended_main)

    def allow_processes(self, count: int) -> None:
        self._processes = count

    def _stop_fork_bomb(self, roots: Sequence[int]) -> bool:
        """Without an rlimit, no hunt keeps up with one. PID 1's death stops all forks at once."""
        if self._is_root and roots and processes.count(roots[0]) >= self._processes:
            processes.send(roots[:1], signal.SIGKILL)
            self._refused_forks += not self._ended_main
            self._ended_main = True
        return self._ended_main


def _limit_pids(main: int, count: int) -> None:
    """The one bound that the kernel puts on root's forks without a cgroup: it runs out of pids."""
    highest = max(count + _PIDS_USED_ONCE, _LEAST_PIDS_PER_CPU * os.sysconf("SC_NPROCESSORS_CONF"))
    # Before Linux 6.14 it would find the same file as we do, which is the whole machine's.
    ours = "/proc/self/fd/0"
    script = f"[ -e {ours} ] && [ ! {ours} -ef {_PID_MAX} ] && echo {highest} >{_PID_MAX}"

    def write_from_inside() -> None:
        with _PID_MAX.open() as file:
            linux.join_namespace(main, "pid")
            writer = spawning.spawn(["/bin/sh", "-c", script], {0: file.fileno()})
        os.waitid(os.P_PID, writer, os.WEXITED | os.WNOWAIT)

    with suppress(OSError, psutil.Error):
        if psutil.Process(main).ppid() == os.getpid():  # So what reaps it will reap the writer.
            linux.in_passing_thread(write_from_inside)
