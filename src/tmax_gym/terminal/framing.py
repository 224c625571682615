"""What travels over the terminal besides output. The other half is in scripts/."""

import os
import random
import re
from dataclasses import dataclass

IN_FILE = b"\\F"  # Stands for a command that is in a file. `escape` never gives it.
_START = b"\x1etmax;"
_MAX_REPORT_BYTES = 8192
_REPORT = re.compile(rb"\x1etmax;(\w{1,32});(\d{1,3});(\d{1,10});([^\x1e\x1f]{0,8000})\x1f")
_tags = random.SystemRandom()


@dataclass(frozen=True)
class Report:
    """From the shell, when it is ready for a command, or from its supervisor."""

    # The nonce of the command that ended, or: "new" from a new shell, "folder" from one that is
    # exiting, "exit" from the supervisor once it has, "begun" once an interactive command has,
    # "prompt" from the shell of keystroke mode.
    tag: str
    status: int
    pid: int
    folder: str


def escape(data: bytes) -> bytes:
    """In printable ASCII, which no terminal setting alters, for bash's `printf %b`."""
    return data.replace(b"\0", b"").decode("latin-1").encode("unicode_escape")


def frame(tag: str, escaped: bytes) -> bytes:
    return b"\x1e%b\x1e%b\x1f" % (tag.encode(), escaped)


def new_tag() -> str:
    return f"{_tags.getrandbits(48):X}"


def bare_report(tag: str) -> bytes:
    return b"%b%b;0;0;\x1f" % (_START, tag.encode())


class Splitter:
    """Separates reports from output, wherever the reads cut the stream."""

    def __init__(self) -> None:
        self._held = b""

    def feed(self, data: bytes) -> list[bytes | Report]:
        data, self._held = self._held + data, b""
        if b"\x1e" not in data:
            return [data]
        parts: list[bytes | Report] = []
        position = 0
        for found in _REPORT.finditer(data):
            tag, status, pid, folder = found.groups()
            parts.append(data[position : found.start()])
            parts.append(Report(tag.decode(), int(status), int(pid), os.fsdecode(folder)))
            position = found.end()
        last = data.rfind(b"\x1e", max(position, len(data) - _MAX_REPORT_BYTES))
        if last >= 0 and _START.startswith(data[last : last + len(_START)]):
            data, self._held = data[:last], data[last:]
        return [part for part in (*parts, data[position:]) if part]
