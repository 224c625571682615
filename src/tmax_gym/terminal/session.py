"""What every mode shares: a shell under supervisor.bash, whose terminal is read between steps."""

import os
import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress

from tmax_gym.errors import SandboxError, TaskError
from tmax_gym.sandbox.protocol import Sandbox
from tmax_gym.terminal.framing import escape, frame
from tmax_gym.terminal.output import Output
from tmax_gym.terminal.stream import Stream, StreamEndedError, discard

_START_SECONDS = 120


class Session(ABC):
    """Raises SandboxError if the sandbox is lost to something outside it."""

    def __init__(self, sandbox: Sandbox) -> None:
        """Waits until the first shell has started."""
        self.sandbox, self._stream = sandbox, Stream(sandbox.terminal)
        self._lock = threading.RLock()  # Held for each action.
        self._exited = self._closed = False
        self._await_first_shell()

    def is_ready(self) -> bool:
        try:
            with self._lock:
                return not self._catch_up()
        except StreamEndedError:
            return False

    def drain(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                with suppress(StreamEndedError):  # The next action will find that out too.
                    if not self._closed:
                        self._catch_up()
            finally:
                self._lock.release()

    def close(self) -> None:
        """Closes the sandbox too."""
        self._closed = True
        # Let a drain finish, or it could read from whatever gets the descriptor's number next.
        if self._lock.acquire(timeout=1):
            self._lock.release()
        self.sandbox.close()

    @abstractmethod
    def _take(self, data: bytes) -> None:
        """Receives what the terminal prints."""

    def _await_first_shell(self) -> None:
        printed, deadline = Output(2000), time.monotonic() + _START_SECONDS
        try:
            report = self._stream.until({"new", "exit"}, deadline, printed.feed)
            if report is None:
                raise SandboxError(f"the shell did not start within {_START_SECONDS} s")
            if report.tag == "new":
                return
        except StreamEndedError:
            self.sandbox.usage()
        raise TaskError(f"no shell starts in this image, within its limits. {printed.text()}")

    def _catch_up(self) -> bool:
        """Take in what has been printed since the last action. True if the shell has ended."""
        self._exited |= bool(self._stream.catch_up({"exit"}, self._take))
        return self._exited

    def _restart(self, request: str = "restart") -> None:
        self._exited = False
        for _ in range(3):  # A background job may be killing shells, and then stop.
            deadline = time.monotonic() + 30
            folder = escape(os.fsencode(self._stream.folder))
            self._stream.send(frame(request, folder), deadline, discard)
            report = self._stream.until({"new", "exit"}, deadline, discard)
            if report is None:
                break
            if report.tag == "new":
                return
        raise StreamEndedError
