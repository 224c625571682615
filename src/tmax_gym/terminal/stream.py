"""A sandbox's terminal, as a stream of output and reports."""

import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Container
from typing import Any

import pexpect
from pexpect.fdpexpect import fdspawn
from pexpect.socket_pexpect import SocketSpawn

from tmax_gym.host import polling
from tmax_gym.terminal.framing import Report, Splitter

Sink = Callable[[bytes], None]
_CHUNK_BYTES = 65536


def discard(_: bytes) -> None:
    pass


class StreamEndedError(Exception):
    pass


class Stream:
    """Each method raises StreamEndedError once the terminal is gone."""

    def __init__(self, terminal: int) -> None:
        self.shell_pid, self.status, self.folder = 0, 0, "/"  # As last reported.
        self._descriptor = terminal
        # Any: pexpect's type stubs say that it reads str, but with no encoding it reads bytes.
        self._terminal: Any
        if sys.platform == "win32":  # There a socket is not a file.
            connection = socket.socket(fileno=socket.dup(terminal))
            connection.setblocking(False)
            self._terminal, self._write = SocketSpawn(connection), connection.send
        else:
            self._terminal = fdspawn(terminal, maxread=_CHUNK_BYTES, use_poll=True)
            self._write = self._terminal.send
        self._terminal.delaybeforesend = self._terminal.delayafterread = None
        self._splitter = Splitter()
        self._unread: deque[bytes | Report] = deque()

    def until(self, tags: Container[str], deadline: float, sink: Sink) -> Report | None:
        """Pass output to `sink` up to a report with one of `tags`. None at the deadline."""
        while True:
            while self._unread:
                part = self._unread.popleft()
                if isinstance(part, bytes):
                    sink(part)
                    continue
                if part.pid:
                    self.shell_pid, self.status = part.pid, part.status
                self.folder = part.folder or self.folder
                if part.tag in tags:
                    return part
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                return None
            self._read(remaining)

    def catch_up(self, tags: Container[str], sink: Sink) -> Report | None:
        """As `until`, for what has arrived already. A flood is left for next time."""
        for _ in range(16):
            more = self._read(0)
            if (report := self.until(tags, 0, sink)) or not more:
                return report
        return None

    def send(self, data: bytes, deadline: float, sink: Sink) -> None:
        """Keeps reading meanwhile, or a background job could fill the terminal and block us."""
        while True:
            try:
                data = data[self._write(data[:_CHUNK_BYTES]) :]
            except BlockingIOError:
                pass
            except OSError:
                raise StreamEndedError from None
            if not data or time.monotonic() > deadline:
                return
            polling.await_readable_or_writable(self._descriptor, 0.1)
            self._read(0)
            while self._unread and isinstance(part := self._unread[0], bytes):
                sink(part)
                self._unread.popleft()

    def _read(self, timeout: float) -> bool:
        try:
            data = self._terminal.read_nonblocking(_CHUNK_BYTES, min(timeout, 3600))
        except (pexpect.TIMEOUT, BlockingIOError):
            return False
        except (pexpect.EOF, OSError):
            raise StreamEndedError from None
        self._unread += self._splitter.feed(data)
        return True
