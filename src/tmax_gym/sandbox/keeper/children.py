"""Starts the keeper's child processes, and reaps them and every orphan that comes to it."""

import os
import signal
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tmax_gym.host import spawning
from tmax_gym.sandbox.keeper import processes

_REMEMBER_SECONDS = 60
_GATHER_SECONDS = 0.03


@dataclass
class Child:
    pid: int
    ended: threading.Event
    exit_code: int | None = None  # Minus the signal, if one ended it.
    ended_at: float | None = None
    was_rigged: bool = False  # Something has set it up to be killed by the kernel.
    _is_doomed: bool = False

    def look_for_rigging(self) -> None:
        """Its limits can still be read after its end, until it is reaped."""
        if not (self._is_doomed or self.ended.is_set()):
            self.was_rigged = self.was_rigged or processes.is_rigged(self.pid)

    def record_end(self, when: float, code: int) -> None:
        self.ended_at, self.exit_code = when, code
        self.ended.set()

    @property
    def status(self) -> int | None:
        """The exit code as a shell would give it."""
        code = self.exit_code
        return code if code is None or code >= 0 else 128 - code

    def wait(self, timeout: float | None = None) -> int | None:
        self.ended.wait(timeout)
        return self.exit_code

    def kill(self) -> None:
        """Returns once it is gone."""
        self._is_doomed = True
        if not self.ended.is_set():
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self.wait()


class Children:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watched: dict[int, Child] = {}
        # A process can end before anyone knows its pid: (when, exit code) by pid, oldest first.
        self._unclaimed: OrderedDict[int, tuple[float, int]] = OrderedDict()
        self._doomed: list[Path] = []
        self._spawned = threading.Event()
        threading.Thread(target=self._reap, daemon=True).start()

    def spawn(self, argv: Sequence[str | Path], descriptors: Mapping[int, int] = {}) -> Child:
        """The child has this thread's mounts and folder, and `descriptors` as {its: ours}."""
        since = time.monotonic()
        pid = spawning.spawn(argv, descriptors)
        self._spawned.set()
        return self.adopt(pid, since)

    def adopt(self, pid: int, since: float) -> Child:
        """Watch a child or orphan that started after the monotonic time `since`."""
        child = Child(pid, threading.Event())
        with self._lock:
            when, code = self._unclaimed.pop(pid, (-1.0, 0))
            if when >= since:
                child.record_end(when, code)
            else:
                self._watched[pid] = child
        return child

    def output(self, argv: Sequence[str | Path]) -> bytes:
        reader, writer = os.pipe()
        with open(reader, "rb") as pipe, open(writer, "wb") as their_end:  # noqa: PTH123
            child = self.spawn(argv, {1: writer})
            their_end.close()
            output = pipe.read()
        child.wait()
        return output

    def copy(self, source: Path, target: Path) -> None:
        if self.spawn(["cp", "-aT", "--", f"{source}/.", target]).wait():
            raise OSError(f"cannot copy {source}")

    def remove_soon(self, folder: Path) -> None:
        """Returns once this or another thread is on it. Folders that come together share one rm."""
        with self._lock:
            self._doomed.append(folder)
            first = len(self._doomed) == 1
        if first:
            time.sleep(_GATHER_SECONDS)
            with self._lock:
                folders, self._doomed = self._doomed, []
            self.remove(*folders)

    def remove(self, *folders: Path) -> None:
        # Unlike shutil, rm takes any depth that an agent can make, and leaves Python free.
        self.spawn(["rm", "-rf", "--", *folders]).wait()

    def _reap(self) -> None:
        while True:
            self._spawned.clear()
            try:
                ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
                assert ended
                if ended.si_status == signal.SIGKILL and (child := self._watched.get(ended.si_pid)):
                    child.look_for_rigging()
                pid, status = os.waitpid(ended.si_pid, 0)
            except ChildProcessError:
                self._spawned.wait()
                continue
            now, code = time.monotonic(), os.waitstatus_to_exitcode(status)
            with self._lock:
                if child := self._watched.pop(pid, None):
                    child.record_end(now, code)
                    continue
                self._unclaimed.pop(pid, None)
                self._unclaimed[pid] = now, code
                while next(iter(self._unclaimed.values()))[0] < now - _REMEMBER_SECONDS:
                    self._unclaimed.popitem(last=False)
