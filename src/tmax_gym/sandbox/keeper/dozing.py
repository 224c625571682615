"""Lets the threads of idle sandboxes sleep, while one of them looks out for all.

A sandbox cannot take memory, disk or processes unless one of the processes that it has now runs.
So it is enough to read their CPU clocks, which takes about a microsecond each.
"""

import os
import select
import threading
import time
from collections.abc import Iterable

from tmax_gym.sandbox.keeper.processes import CpuClocks

IDLE_SECONDS = 0.2


def poll(descriptors: Iterable[int], deadline: float) -> set[int]:
    """Those that can be read, as soon as there is one."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    pause = min(max(0, deadline - time.monotonic()), 86400)
    return {descriptor for descriptor, _ in poller.poll(pause * 1000)}


class Dormitory:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sleepers: dict[int, CpuClocks] = {}  # By their bells. The first is the lookout.
        self._next_round = 0.0

    def doze(self, clocks: CpuClocks, descriptors: Iterable[int], deadline: float) -> set[int]:
        """As `poll`, but it also ends within IDLE_SECONDS once one of the clocks has moved."""
        watched = [bell := os.eventfd(0, os.EFD_CLOEXEC), *descriptors]
        with self._lock:
            self._sleepers[bell] = clocks
        try:
            while True:
                with self._lock:
                    due = self._next_round if self._lookout() == bell else deadline
                ready = poll(watched, min(due, deadline))
                if ready - {bell} or time.monotonic() >= deadline:
                    return ready - {bell}
                if not ready:
                    self._make_round()
                elif os.eventfd_read(bell) and clocks.have_moved():
                    return set()
        finally:
            with self._lock:
                was_lookout = self._lookout() == bell
                del self._sleepers[bell]
                os.close(bell)
                if was_lookout and self._sleepers:
                    os.eventfd_write(self._lookout(), 1)

    def _lookout(self) -> int:
        return next(iter(self._sleepers))

    def _make_round(self) -> None:
        with self._lock:
            self._next_round = time.monotonic() + IDLE_SECONDS
            for bell in [bell for bell, clocks in self._sleepers.items() if clocks.have_moved()]:
                os.eventfd_write(bell, 1)
