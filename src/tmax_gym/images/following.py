"""Runs buildah to its end, or stops it for a reason that it would not notice itself."""

import os
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from tmax_gym.errors import SandboxError
from tmax_gym.host.launcher import SETUP_FAILED, in_namespaces
from tmax_gym.images.batches import report_step
from tmax_gym.images.budget import named_size
from tmax_gym.images.recipes import LOG_LINES, STALLED, BuildError

MEMORY = "TMAX_GYM_BUILD_MEMORY"
_LINE_CHARS, _LOOK_SECONDS = 2000, 0.1
_PROGRESS_BYTES = 16 << 10  # An idle program reads a little too.
# A machine that is short of memory is then to kill this, rather than the trainer.
_FIRST_TO_GO = ["/bin/sh", "-c", 'echo 1000 >/proc/self/oom_score_adj; exec "$@"', "sh"]

Check = Callable[[int], str]  # Given the launcher's pid, it says why to stop, or nothing.


def follow(
    command: Sequence[str],
    env: Mapping[str, str],
    timeout: float,
    keep_all: bool = False,
    files: Sequence[int] = (),
    checks: Sequence[Check] = (),
    read: Callable[[str], str] = lambda _: "",
) -> str:
    """In namespaces, showing each build step. Returns the output, or its last lines.

    `read` gets every other line, and may say why to stop. Raises BuildError.
    """
    lines: deque[str] = deque(maxlen=None if keep_all else LOG_LINES)
    step, ended, deadline = "", threading.Event(), time.monotonic() + timeout
    stops: list[BuildError] = []
    with subprocess.Popen(
        [*_FIRST_TO_GO, *in_namespaces(command)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=env,
        encoding="utf-8",
        errors="replace",
        pass_fds=files,
        start_new_session=True,
    ) as process:

        def stop(mishap: str, timed_out: bool = False) -> None:
            if (mishap or timed_out) and not stops:
                stops.append(BuildError(step, "".join(lines).rstrip(), timed_out, mishap))
                process.terminate()

        def watch() -> None:
            while not ended.wait(_LOOK_SECONDS):
                for check in checks:
                    stop(check(process.pid))
                stop("", time.monotonic() > deadline)

        assert process.stdout
        try:
            threading.Thread(target=watch, daemon=True).start()
            while line := process.stdout.readline(_LINE_CHARS):
                lines.append(line)
                if line.startswith(("STEP ", "[")) and "STEP " in line[:16]:
                    report_step(step := line.strip())
                else:
                    stop(read(line))
            process.wait()
        finally:
            ended.set()
            process.terminate()
    log, code = "".join(lines), process.returncode
    if stops:
        raise stops[0]
    if code == SETUP_FAILED and log.startswith("cannot set up"):
        raise SandboxError(f"{log.strip()}. Run `tmax-gym doctor` for the fix.")
    if code < 0 or code == 128 + signal.SIGKILL:  # buildah also hands on the code of a step.
        killed = "a process was killed, perhaps because the machine ran out of memory"
        raise BuildError(step, log.rstrip(), mishap=killed)
    if code:
        raise BuildError(step, log.rstrip())
    return log


def memory_limit() -> Check:
    most = named_size(MEMORY) or psutil.virtual_memory().total // 2

    def check(launcher: int) -> str:
        pages = sum(int(words[1]) - int(words[2]) for words in _of_each(launcher, "statm"))
        is_over = pages * os.sysconf("SC_PAGE_SIZE") > most
        return f"it took over {most >> 20:,} MB of memory ({MEMORY})" * is_over

    return check


def stall_limit(seconds: float) -> Check:
    """buildah waits for ever for a registry that has accepted its connection."""
    moved = idle_looks = 0  # Not the time: we may have been suspended too.

    def check(launcher: int) -> str:
        nonlocal moved, idle_looks
        now, idle_looks = sum(int(words[1]) for words in _of_each(launcher, "io")), idle_looks + 1
        if not now or abs(now - moved) > _PROGRESS_BYTES:
            moved, idle_looks = now, 0
        return STALLED * (idle_looks * _LOOK_SECONDS > seconds)

    return check


def _of_each(launcher: int, name: str) -> Iterator[list[bytes]]:
    """The words of that file, for each process of the launcher's pid namespace."""
    processes = Path(f"/proc/{launcher}/root/proc")
    with suppress(OSError):
        if not processes.samefile("/proc"):  # It is, until the launcher has mounted its own.
            for path in processes.glob(f"[0-9]*/{name}"):
                with suppress(OSError):
                    yield path.read_bytes().split()
