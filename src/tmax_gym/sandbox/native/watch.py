"""Looks after a running sandbox, and tells its own doing from the machine's faults."""

import select
import signal
import time
from collections.abc import Sequence

from tmax_gym.errors import SandboxError
from tmax_gym.sandbox.native import processes
from tmax_gym.sandbox.native.children import Child
from tmax_gym.sandbox.native.meter import Meter
from tmax_gym.sandbox.native.network import Network
from tmax_gym.sandbox.protocol import Usage


class Watch:
    def __init__(self, main: Child, meter: Meter, network: Network | None, channel: int) -> None:
        self.main, self.channel = main, channel
        self.joined: Child | None = None  # The process that `run` has started, while it runs.
        self._meter, self._network = meter, network

    def wait(self, descriptors: Sequence[int], deadline: float) -> set[int]:
        """Sample and serve the network until the deadline, the channel or a descriptor is due."""
        meter = self._meter
        while True:
            tap = self._network.waiting_on if self._network else None
            poller = select.poll()
            for descriptor in filter(None, (self.channel, tap, *descriptors)):
                poller.register(descriptor, select.POLLIN)
            pause = max(0, min(deadline, meter.due) - time.monotonic())
            ready = {descriptor for descriptor, _ in poller.poll(pause * 1000)}
            try:
                if time.monotonic() >= meter.due:
                    meter.tick(self.roots())
                if self._network and tap in ready:
                    ready.remove(tap)
                    self._network.connect()
            except OSError as error:  # Nobody is asking now, so tell the next call.
                meter.fault = f"looking after the sandbox failed: {error}"
                meter.due, self._network = time.monotonic() + 1, None
            if ready or time.monotonic() >= deadline:
                return ready

    def usage(self, exact: bool) -> Usage:
        usage = self._meter.usage(self.roots(), exact)
        self.check()
        return usage

    def roots(self) -> list[int]:
        if self.main.ended.is_set():
            return []
        return [child.pid for child in (self.main, self.joined) if child]

    def is_alive(self) -> bool:
        return not self.main.ended.is_set() and bool(processes.mount_namespace(self.main.pid))

    def check(self) -> None:
        """Raise SandboxError if something outside the sandbox has spoilt it."""
        if not self.is_alive():
            # From inside, nothing can send SIGKILL to PID 1, except by passing a limit.
            explained = self._meter.explains_kill(self.main.ended_at or time.monotonic())
            if not explained and self.main.wait(30) in (None, -signal.SIGKILL):
                raise SandboxError(self._meter.fault or "the sandbox was killed from outside")
        elif self._network:
            self._network.check()
        if self._meter.fault:
            raise SandboxError(self._meter.fault)
