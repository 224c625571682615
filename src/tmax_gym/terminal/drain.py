"""Reads terminals between steps and during grading.

A terminal holds only some kilobytes. Unread, it would freeze a server that the agent left logging
to it, and the reward would depend on how long the policy took to think.
"""

import itertools
import os
import selectors
import threading
import time
import weakref
from contextlib import suppress
from typing import Protocol

# A timer, because waking for each step's own output would slow the step.
_PERIOD_SECONDS = 0.01
_ROUNDS_PER_SWEEP = 10


class Drainable(Protocol):
    def drain(self) -> None:
        """Read what has arrived, unless the terminal is closed or in use."""


class _Drainer:
    def __init__(self) -> None:
        self._start_afresh()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        # Kept from round to round, so that a round costs nothing for terminals that are silent.
        self._selector: selectors.BaseSelector | None = None

    def add(self, terminal: int, owner: Drainable) -> None:
        with self._lock:
            if not self._selector:
                self._selector = selectors.DefaultSelector()
                threading.Thread(target=self._run, args=[self._selector], daemon=True).start()
            with suppress(KeyError):  # A closed terminal had this number.
                self._selector.unregister(terminal)
            self._selector.register(terminal, selectors.EVENT_READ, weakref.ref(owner))

    def _run(self, selector: selectors.BaseSelector) -> None:
        for number in itertools.count(1):
            time.sleep(_PERIOD_SECONDS)
            if number % _ROUNDS_PER_SWEEP == 0 and not self._sweep(selector):
                return
            self._drain_once(selector)

    def _sweep(self, selector: selectors.BaseSelector) -> bool:
        """Forget the terminals whose owners have gone. False if that leaves none."""
        with self._lock:
            for key in list(selector.get_map().values()):
                if not key.data():
                    selector.unregister(key.fd)
            if not selector.get_map():
                selector.close()
                self._selector = None
            return self._selector is not None

    def _drain_once(self, selector: selectors.BaseSelector) -> None:
        with self._lock:
            try:
                waiting = [key for key, _ in selector.select(0)]
            except OSError:  # On Windows, one that was closed spoils the question for all.
                waiting = list(selector.get_map().values())
        for key in waiting:
            if owner := key.data():
                owner.drain()


keep_drained = _Drainer().add
