"""The agent's shell. Commands are never typed and no prompt is matched: see docs/terminal.md."""

import os
import random
import select
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import pexpect
from pexpect.fdpexpect import fdspawn

from tmax_gym.errors import SandboxError, TaskError
from tmax_gym.sandbox.protocol import SUPPORT_FOLDER, Process, Sandbox
from tmax_gym.tasks.files import File
from tmax_gym.terminal.framing import Report, Splitter, frame
from tmax_gym.terminal.output import Output

TIMEOUT_EXIT_CODE = 124
_START_SECONDS = 120
_READ_BYTES = 65536
# (Seconds to wait after it, whether it ends the shell) for each try at stopping a command.
_INTERRUPTS = ((0.2, False), (1.0, False), (3.0, False), (10.0, True))
_nonces = random.SystemRandom()


@cache
def support_files() -> Sequence[File]:
    """The sandbox must be started with these, and with `supervisor` as its main process."""
    scripts = sorted((Path(__file__).parent / "scripts").iterdir())
    return [File(path.name, path.read_bytes()) for path in scripts]


def supervisor(settings: Process, entrypoint: Sequence[str]) -> Process:
    """`settings` gives the shell's folder, variables and user."""
    # -p: read no $BASH_ENV. -m: hand the terminal to the shell, and take it back when that dies.
    return replace(settings, argv=["bash", "-pm", f"{SUPPORT_FOLDER}/supervisor.bash", *entrypoint])


@dataclass(frozen=True)
class Ending:
    exit_code: int
    timed_out: bool = False
    restarted: bool = False  # A new shell took over, in the same folder.
    lost: bool = False  # There is no shell any more, through something done in the sandbox.


class _ShellLostError(Exception):
    pass


class Shell:
    """Raises SandboxError if the sandbox is lost to something outside it."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        # Any: pexpect's type stubs say that it reads str, but with no encoding it reads bytes.
        self._terminal: Any = fdspawn(sandbox.terminal, maxread=_READ_BYTES, use_poll=True)
        self._terminal.delaybeforesend = self._terminal.delayafterread = None
        self._splitter = Splitter()
        self._unread: deque[bytes | Report] = deque()
        self._pid, self._folder = 0, "/"
        self._restarted = False
        self._await_first_shell()

    def run(self, command: str, timeout: float, output: Output) -> Ending:
        """Run `command` for at most `timeout` seconds, and feed `output` what it prints."""
        self._restarted, timed_out = False, False
        try:
            self._catch_up(output.feed)
            deadline = time.monotonic() + timeout
            nonce = f"{_nonces.getrandbits(48):X}"
            self._send(frame(nonce, command.encode(errors="surrogatepass")), deadline, output.feed)
            report = self._await({nonce, "exit"}, deadline, output.feed)
            if timed_out := report is None:
                report = self._interrupt(nonce)
            assert report
            if report.tag == "exit":
                self._restart()
        except _ShellLostError:
            self.sandbox.usage()  # Raises if it was not the sandbox's own doing.
            return Ending(TIMEOUT_EXIT_CODE if timed_out else 137, timed_out, lost=True)
        return Ending(TIMEOUT_EXIT_CODE if timed_out else report.status, timed_out, self._restarted)

    def is_connected(self) -> bool:
        """False if the sandbox or its shell has ended since the shell was last ready."""
        try:
            self._read(0)
        except _ShellLostError:
            return False
        return not any(isinstance(part, Report) for part in self._unread)

    def _await_first_shell(self) -> None:
        printed = Output(2000)
        try:
            report = self._await({"new", "exit"}, time.monotonic() + _START_SECONDS, printed.feed)
            if report is None:
                raise SandboxError(f"the shell did not start within {_START_SECONDS} s")
            if report.tag == "new":
                return
        except _ShellLostError:
            self.sandbox.usage()
        raise TaskError(
            f"bash does not start in this image, or within its limits. {printed.text()}"
        )

    def _catch_up(self, sink: Callable[[bytes], None]) -> None:
        """Take in what background jobs have printed meanwhile. One may have killed the shell."""
        for _ in range(32):
            if self._await({"exit"}, 0, sink):
                self._restart()
            if not self._read(0):
                return

    def _interrupt(self, nonce: str) -> Report:
        for seconds, end_shell in _INTERRUPTS:
            script = ["bash", f"{SUPPORT_FOLDER}/interrupt.bash", str(self._pid)]
            result = self.sandbox.run(Process(script + ["yes"] * end_shell), timeout=30)
            # What the command prints while it dies, and bash's word on it, would only confuse.
            if report := self._await({nonce, "exit"}, time.monotonic() + seconds, _discard):
                return report
            if result.exit_code != 0 and seconds >= 1:
                break
        raise _ShellLostError

    def _restart(self) -> None:
        self._restarted = True
        for _ in range(3):  # A background job may be killing shells, and then stop.
            deadline = time.monotonic() + 30
            self._send(frame("restart", os.fsencode(self._folder)), deadline, _discard)
            report = self._await({"new", "exit"}, deadline, _discard)
            if report is None:
                break
            if report.tag == "new":
                return
        raise _ShellLostError

    def _await(
        self, tags: set[str], deadline: float, sink: Callable[[bytes], None]
    ) -> Report | None:
        """Pass output to `sink` until a report with one of `tags`. None at the deadline."""
        while True:
            while self._unread:
                part = self._unread.popleft()
                if isinstance(part, bytes):
                    sink(part)
                    continue
                self._pid, self._folder = part.pid or self._pid, part.folder or self._folder
                if part.tag in tags:
                    return part
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                return None
            self._read(remaining)

    def _read(self, timeout: float) -> bool:
        try:
            data = self._terminal.read_nonblocking(_READ_BYTES, min(timeout, 3600))
        except (pexpect.TIMEOUT, BlockingIOError):
            return False
        except pexpect.EOF:
            raise _ShellLostError from None
        self._unread += self._splitter.feed(data)
        return True

    def _send(self, data: bytes, deadline: float, sink: Callable[[bytes], None]) -> None:
        """Keeps reading meanwhile, or a background job could fill the terminal and block us."""
        while True:
            try:
                data = data[self._terminal.send(data[:_READ_BYTES]) :]
            except BlockingIOError:
                pass
            except OSError:
                raise _ShellLostError from None
            if not data or time.monotonic() > deadline:
                return
            poller = select.poll()
            poller.register(self.sandbox.terminal, select.POLLIN | select.POLLOUT)
            poller.poll(100)
            self._read(0)
            while self._unread and isinstance(part := self._unread[0], bytes):
                sink(part)
                self._unread.popleft()


def _discard(_: bytes) -> None:
    pass
