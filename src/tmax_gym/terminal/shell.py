"""The agent's shell. Commands are never typed and no prompt is matched: see docs/terminal.md."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tmax_gym.errors import SandboxError
from tmax_gym.sandbox.protocol import SUPPORT_FOLDER, Process, Sandbox, Wait
from tmax_gym.tasks.files import File
from tmax_gym.terminal.framing import IN_FILE, Report, escape, frame, new_tag
from tmax_gym.terminal.output import Output
from tmax_gym.terminal.session import Session
from tmax_gym.terminal.stream import StreamEndedError, discard

TIMED_OUT, KILLED = 124, 137
_LONG_COMMAND_BYTES = 600  # Bash reads a terminal a byte at a time, and a file in blocks.
# (How far interrupt.bash goes, seconds to wait for the shell) for each try at stopping a command.
_INTERRUPTS = (("command", 0.3), ("group", 1.0), ("group", 3.0), ("shell", 10.0))


@cache
def support_files() -> Sequence[File]:
    """The sandbox must be started with these, and with `modes.main_process`."""
    scripts = sorted((Path(__file__).parent / "scripts").iterdir())
    return [File(path.name, path.read_bytes()) for path in scripts]


@dataclass(frozen=True)
class Ending:
    exit_code: int
    timed_out: bool = False
    restarted: bool = False  # A new shell took over, in the same folder.
    waiting: bool = False  # The command has not ended: the next action goes to its input.
    lost: bool = False  # There is no shell any more, through something done in the sandbox.


class Shell(Session):
    def __init__(self, sandbox: Sandbox, main: Process, new_output: Callable[[], Output]) -> None:
        self._new_output, self._output = new_output, new_output()
        self._search_path = {name: value for name, value in main.env.items() if name == "PATH"}
        self._end_tags = {"exit"}  # Of the reports that can end the latest command.
        super().__init__(sandbox)

    def run(self, action: str, timeout: float) -> tuple[Output, Ending]:
        """The output begins with what background jobs have printed since the last action."""
        with self._lock:
            ending = self._run(action, timeout)
            output, self._output = self._output, self._new_output()
        return output, ending

    def _take(self, data: bytes) -> None:
        self._output.feed(data)

    def _run(self, action: str, timeout: float) -> Ending:
        timed_out = False
        try:
            if restarted := self._catch_up():
                self._restart()
            result = self._perform(action, time.monotonic() + timeout)
            if isinstance(result, Wait):
                return Ending(0, restarted=restarted, waiting=True)
            timed_out = result is None
            report = result or self._interrupt()
            if report.tag == "exit":
                restarted = True
                self._restart()
        except StreamEndedError:
            self.sandbox.usage()  # Raises if it was not the sandbox's own doing.
            return Ending(TIMED_OUT if timed_out else KILLED, timed_out, lost=True)
        return Ending(TIMED_OUT if timed_out else report.status, timed_out, restarted)

    def _perform(self, action: str, deadline: float) -> Report | Wait | None:
        """None at the deadline."""
        self._begin(action, deadline)
        return self._stream.until(self._end_tags, deadline, self._take)

    def _begin(self, command: str, deadline: float) -> None:
        nonce = new_tag()
        self._end_tags = {nonce, "exit"}
        escaped = escape(command.encode(errors="surrogatepass"))
        if len(escaped) > _LONG_COMMAND_BYTES:
            with suppress(
                SandboxError
            ):  # The agent can fill that folder. The terminal still works.
                self.sandbox.put("/dev", [File(".tmax-command", escaped + b"\n", 0o666)])
                escaped = IN_FILE
        self._stream.send(frame(nonce, escaped), deadline, self._take)

    def _interrupt(self) -> Report:
        for reach, seconds in _INTERRUPTS:
            script = f"{SUPPORT_FOLDER}/interrupt.bash"
            argv = ["bash", script, str(self._stream.shell_pid), reach]
            result = self.sandbox.run(Process(argv, env=self._search_path), timeout=30)
            # What the command prints while it dies, and bash's word on it, would only confuse.
            if report := self._stream.until(self._end_tags, time.monotonic() + seconds, discard):
                return report
            if result.exit_code != 0 and reach != "command":
                break
        raise StreamEndedError
