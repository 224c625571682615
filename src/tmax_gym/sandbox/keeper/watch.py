"""Looks after a running sandbox, and tells its own doing from the machine's faults."""

import os
import signal
import time
from collections.abc import Sequence
from dataclasses import replace

from tmax_gym.errors import SandboxError
from tmax_gym.sandbox.keeper import processes
from tmax_gym.sandbox.keeper.children import Child
from tmax_gym.sandbox.keeper.dozing import Dormitory, poll
from tmax_gym.sandbox.keeper.meter import Meter
from tmax_gym.sandbox.keeper.network import Network
from tmax_gym.sandbox.keeper.pace import Pace
from tmax_gym.sandbox.kept import KilledError
from tmax_gym.sandbox.protocol import Usage

_dormitory, _pace = Dormitory(), Pace()


def read_pipe(pipe: int) -> bytes | None:
    """What has arrived, or None at its end."""
    try:
        return os.read(pipe, 1 << 20) or None
    except BlockingIOError:
        return b""


class Watch:
    def __init__(self, main: Child, meter: Meter, network: Network | None, channel: int) -> None:
        self.main, self.channel = main, channel
        self.joined: list[Child] = []  # The processes that were started beside the main one.
        self.unwanted: set[int] = set()  # Pipes to empty until their end, and then to close.
        self._meter, self.network = meter, network

    def wait(self, descriptors: Sequence[int], deadline: float) -> set[int]:
        """Sample and serve the network until the deadline, the channel or a descriptor is due."""
        meter, at_rest = self._meter, None
        while True:
            cpu_before = time.thread_time()
            tap = self.network.waiting_on if self.network else None
            watched = filter(None, (self.channel, tap, *descriptors, *self.unwanted))
            if at_rest:
                ready, at_rest = _dormitory.doze(at_rest, watched, deadline), None
                meter.starvation.skip()
            else:
                ready = poll(watched, min(deadline, meter.due))
            for pipe in ready & self.unwanted:
                ready.remove(pipe)
                if read_pipe(pipe) is None:
                    self.unwanted.remove(pipe)
                    os.close(pipe)
            try:
                if time.monotonic() >= meter.due:
                    meter.tick(roots := self.roots())
                    if meter.is_busy:
                        self.main.look_for_rigging()
                    at_rest = None if ready else meter.at_rest(roots)
                    meter.due = max(meter.due, _pace.next_turn(time.thread_time() - cpu_before))
                if self.network and tap in ready:
                    ready.remove(tap)
                    self.network.connect()
            except OSError as error:  # Nobody is asking now, so tell the next call.
                meter.fault = f"looking after the sandbox failed: {error}"
                meter.due, self.network = time.monotonic() + 1, None
            if ready or time.monotonic() >= deadline:
                return ready

    def usage(self, exact: bool) -> Usage:
        usage = self._meter.usage(self.roots(), exact)
        self.check()
        return replace(usage, exit_code=self.main.status)

    @property
    def starved_seconds(self) -> float:
        return self._meter.starvation.seconds

    def roots(self) -> list[int]:
        if self.main.ended.is_set():
            return []
        self.joined = [child for child in self.joined if not child.ended.is_set()]
        return [child.pid for child in (self.main, *self.joined)]

    def is_alive(self) -> bool:
        return not self.main.ended.is_set() and bool(processes.mount_namespace(self.main.pid))

    def check(self) -> None:
        """Raise SandboxError if something outside the sandbox has spoilt it."""
        self._meter.notice_full_disk(self.roots())
        if not self.is_alive():
            # From inside, only a limit or a debugger can bring SIGKILL upon PID 1.
            explained = self._meter.explains_kill(self.main.ended_at or time.monotonic())
            was_killed = self.main.wait(30) in (None, -signal.SIGKILL)
            if was_killed and not (explained or self.main.was_rigged):
                raise KilledError(self._meter.fault or "the sandbox was killed from outside")
        elif self.network:
            self.network.check()
        if self._meter.fault:
            raise SandboxError(self._meter.fault)
