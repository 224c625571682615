"""Notices what the machine does to a build.

Many set-up scripts go on after an error and exit with 0. Their image would lack something, and
every episode on it would score 0. So a build is stopped at a mishap, however its step would end.
"""

import os
import re
import socket
import stat
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from tmax_gym.host.room import NEARLY_FULL
from tmax_gym.images.contexts import Entry
from tmax_gym.images.recipes import BuildError

OVERLOOK = "TMAX_GYM_KEEP_SUSPECT_BUILDS"
_LARGEST_SCRIPT = 1 << 20
_NEARBY_LINES, _LOOK_SECONDS = 12, 0.05
# A download is lost where a downloader gives up near a line with a cause that may pass. Either
# alone is common in sound builds: a try that is repeated, or a package that does not exist.
_GIVING_UP = re.compile(
    r"^[WE]: Failed to fetch |^(WARNING|ERROR): .*temporary error|^CondaHTTPError"  # apt and apk
    r"|^ERROR: (No matching distribution|Could not install|HTTP error)"  # pip
    r"|^(pip\._vendor\.\S+Error|urllib\.error\.\w+|requests\.exceptions\.\w+):"
    r"|curl: \(\d+\) |^wget: unable to resolve|^Giving up\.|^[\d: -]+ERROR \d+: "
    # wget, but for IPv6, from which it falls back.
    r"|^Connecting to (?!.*\|\w*:\w*:).* failed: (Network is unr|Connection refused|No route)"
    r"|^fatal: (unable to access|early EOF)|^npm (ERR!|error) |^go: .*https?://"
    r"|^error: ([Ff]ailed to|could not) (download|fetch|get)\b"  # cargo, rustup and uv
)
_PASSING_CAUSE = re.compile(
    r"temporary (failure|error)|could ?n.t resolve|name or service not known|no such host"
    r"|dns error|network is unreachable|no route to host|(unable|failed|not) (to )?connect"
    r"|connection (failed|refused|reset|broken)|timed out|i/o timeout|ProxyError|IncompleteRead"
    r"|hash sum mismatch|transfer closed|unexpected disconnect"
    r"|too many (requests|(429|50[234]) error)|bad gateway|service unavailable|gateway time"
    r"|(error|status|code):? E?(429|50[234])\b|EAI_AGAIN|ENOTFOUND|ETIMEDOUT|ECONNRE(SET|FUSED)",
    re.IGNORECASE,
)
# Scripts poll the servers that they start. urllib does not say which host has refused it.
_OWN_SERVER = re.compile(r"localhost|\b127\.0\.0\.1|\b0\.0\.0\.0|urlopen error \[Errno 111")
_UNRESOLVED = re.compile(r"resolve host(?: address)?:? \W?([\w.-]+)")  # curl, git and wget
_NAME_THAT_EXISTS = "a.root-servers.net"
_NO_SPACE = re.compile(r"no space left on device|disk quota exceeded", re.IGNORECASE)
_KILLED = re.compile(r"\bKilled\b|SIGKILL|signal: killed")


class Mishaps:
    """Of one build. `free` gives the room on its disk, or None if that is another machine's."""

    def __init__(self, context: Sequence[Entry], free: Callable[[], int | None]) -> None:
        self._context, self._free = context, free
        self._recent: deque[str] = deque(maxlen=_NEARBY_LINES)
        self._is_here, self._kills = free() is not None, _memory_kills()
        self._reads_log = os.environ.get(OVERLOOK) != "1"
        self.found = ""

    def read(self, line: str) -> None:
        """A line that a step has printed."""
        if self.found or not self._reads_log or line.startswith("+"):  # Of `set -x`.
            return
        self._recent.append(line := line.strip())
        if _NO_SPACE.search(line):
            self._suspect("the disk is full", line)
        elif _KILLED.search(line) and self._memory_ran_out():  # Scripts kill servers too.
            self._suspect("the machine ran out of memory", line)
        elif _GIVING_UP.search(line) or _PASSING_CAUSE.search(line):
            ends = [*filter(_GIVING_UP.search, self._recent)]
            causes = [*filter(_PASSING_CAUSE.search, self._recent)]
            if not (ends and causes) or _OWN_SERVER.search(ends[-1] + causes[-1]):
                return
            if (host := _UNRESOLVED.search(ends[-1])) and _exists_nowhere(host[1]):
                self._recent.clear()  # Every build of the task goes like this.
            else:
                self._suspect("a download failed", causes[-1])

    @contextmanager
    def looking(self) -> Iterator[None]:
        """At the disk: a step that fails for want of room may say nothing, and tidy up."""

        def look() -> None:
            while not ended.wait(_LOOK_SECONDS):
                self._look()

        ended = threading.Event()
        threading.Thread(target=look, daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def explain(self, error: BuildError) -> BuildError:
        self._look()
        return replace(error, mishap=error.mishap or self.found)

    def _look(self) -> None:
        if not self.found and (free := self._free()) is not None and free < NEARLY_FULL:
            self.found = "the disk that holds the images is full"

    def _memory_ran_out(self) -> bool:
        """Somewhere on the machine, which need not have been in this build."""
        return self._is_here and _memory_kills() > self._kills

    def _suspect(self, what: str, line: str) -> None:
        if not self._is_the_tasks_own_text(line.encode()):
            self.found = f"{what} ({line[:300]}). If that does no harm, set {OVERLOOK}=1"

    def _is_the_tasks_own_text(self, line: bytes) -> bool:
        """Such as a made-up log, which it writes with `tee`."""
        files = (entry.path for entry in self._context if stat.S_ISREG(entry.mode))
        return any(f.stat().st_size < _LARGEST_SCRIPT and line in f.read_bytes() for f in files)


def _exists_nowhere(host: str) -> bool:
    """A name server that is cut off from the internet would say so of any name."""
    return _lookup_error(host) == socket.EAI_NONAME and not _lookup_error(_NAME_THAT_EXISTS)


def _lookup_error(host: str) -> int | None:
    try:
        socket.getaddrinfo(host.encode(), None)
    except socket.gaierror as error:
        return error.errno
    return None


def _memory_kills() -> int:
    with suppress(OSError, IndexError):
        return int(Path("/proc/vmstat").read_text().partition("oom_kill ")[2].split()[0])
    return 0
