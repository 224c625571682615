"""Lists and ends the processes of one sandbox."""

import os
import re
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

_TIME_LIMITS = re.compile(r"Max (?:cpu time|realtime timeout) +\S+ +(\S+)")


def family(roots: Iterable[int]) -> list[int]:
    """`roots` and their descendants. psutil would read every sandbox's processes to find them."""
    found = list(roots)
    for pid in found:
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):  # noqa: PTH208
                found += map(int, Path(f"/proc/{pid}/task/{thread}/children").read_bytes().split())
    return found


class CpuClocks:
    """How long each of some processes has run so far, to the nanosecond."""

    def __init__(self, pids: Iterable[int]) -> None:
        self._clocks = [~pid << 3 | 2 for pid in pids]  # As clock_getcpuclockid() gives them.
        self.readings = self._read()

    def have_moved(self) -> bool:
        """Also if one of them has ended."""
        return self.readings is None or self._read() != self.readings

    def _read(self) -> list[int] | None:
        try:
            return list(map(time.clock_gettime_ns, self._clocks))
        except OSError:
            return None


def count(main: int) -> int:
    """How many processes share a pid namespace with `main`, however fast they come and go."""
    try:
        return sum(map(str.isdigit, os.listdir(f"/proc/{main}/root/proc")))  # noqa: PTH208
    except OSError:
        return 0


def mount_namespace(pid: int) -> int | None:
    """None once the process has begun to exit."""
    try:
        return Path(f"/proc/{pid}/ns/mnt").stat().st_ino
    except OSError:
        return None


def is_rigged(pid: int) -> bool:
    """Whether it has a debugger, or a lower limit on CPU time than it was given."""
    with suppress(OSError):
        ours, its = (
            _TIME_LIMITS.findall(Path(f"/proc/{p}/limits").read_text()) for p in ("self", pid)
        )
        return (
            bool(its and its != ours)
            or b"TracerPid:\t0" not in Path(f"/proc/{pid}/status").read_bytes()
        )
    return False


def hold_mount_namespaces(pids: Iterable[int], cleanup: ExitStack) -> set[int]:
    """Held open, because the number of one that ends would go to the next."""
    numbers: set[int] = set()
    for pid in pids:
        if mount_namespace(pid) not in numbers:
            with suppress(OSError):
                cleanup.callback(os.close, held := os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY))
                numbers.add(os.fstat(held).st_ino)
    return numbers


def kill_all(find: Callable[[], Iterable[int]]) -> None:
    """Kill what `find` lists. All are stopped first, so that none can fork a successor."""
    stopped: set[int] = set()
    while new := set(find()) - stopped:
        send(new, signal.SIGSTOP)
        stopped |= new
    send(stopped, signal.SIGKILL)


def send(pids: Iterable[int], number: signal.Signals) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
