"""Keeps the next sandbox ready, so that `reset` does not wait for one to start."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future

from tmax_gym.errors import SandboxError
from tmax_gym.terminal.shell import Shell


class Standby:
    def __init__(self, start: Callable[[], Shell]) -> None:
        self._start = start
        self._next: Future[Shell] | None = None
        self._pid = os.getpid()

    def take(self) -> Shell:
        ready = self._next if self._pid == os.getpid() else None  # Threads do not survive a fork.
        self._pid, self._next = os.getpid(), None
        if ready:
            self._next = self._start_in_background()
            try:
                shell = ready.result()
                if shell.is_connected():
                    return shell
                shell.sandbox.close()
            except SandboxError:
                pass  # No episode ran there. Whatever went wrong, it may be over by now.
            except BaseException:
                _discard(ready)
                raise
        shell = self._start()
        self._next = self._next or self._start_in_background()
        return shell

    def close(self) -> None:
        if self._next:
            _discard(self._next)
            self._next = None

    def _start_in_background(self) -> Future[Shell]:
        future: Future[Shell] = Future()

        def work(start: Callable[[], Shell]) -> None:
            try:
                future.set_result(start())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=work, args=(self._start,), daemon=True).start()
        return future


def _discard(future: Future[Shell]) -> None:
    def close(done: Future[Shell]) -> None:
        if not done.exception():
            done.result().sandbox.close()

    future.add_done_callback(close)
