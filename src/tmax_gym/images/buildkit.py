"""Builds an image on an engine.

The SDK's own `build` uses Docker's old builder, which refuses `COPY --chmod`, `RUN --mount` and
heredocs. So this asks the same endpoint for BuildKit. Podman builds with buildah either way.
"""

import base64
import io
import json
import re
import sys
import tarfile
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import IO, Any

from docker.utils.build import exclude_paths

from tmax_gym.host.engine import Engine
from tmax_gym.images.batches import report_step
from tmax_gym.images.contexts import Entry
from tmax_gym.images.mishaps import Mishaps
from tmax_gym.images.recipes import LOG_LINES, BuildError, dockerfile
from tmax_gym.tasks.model import ImageRecipe

_DOCKERFILE = ".tmax-gym.Dockerfile"
# Field numbers in BuildKit's StatusResponse, and in its Vertex and VertexLog.
_VERTEX, _LOG, _VERTEX_NAME, _VERTEX_STARTED, _LOG_TEXT = 1, 3, 3, 5, 4


def build(
    engine: Engine,
    recipe: ImageRecipe,
    entries: Sequence[Entry],
    tag: str,
    labels: dict[str, str],
    network: bool,
    mishaps: Mishaps,
) -> None:
    """The images that it starts from must be on the engine. Raises BuildError."""
    settings = {"t": tag, "forcerm": "1"}
    settings |= {"buildargs": json.dumps(dict(recipe.arguments)), "labels": json.dumps(labels)}
    settings |= {"target": recipe.target or "", "platform": recipe.platform or ""}
    settings["networkmode"] = "" if network else "none"
    deadline, progress = time.monotonic() + recipe.build_timeout, _Progress(mishaps)
    with tempfile.TemporaryFile() as archive, mishaps.looking():
        settings |= _pack(recipe, entries, archive)
        messages = engine.messages(
            "/build",
            params={name: value for name, value in settings.items() if value},
            data=archive,
            headers={"Content-Type": "application/x-tar"},
            timeout=recipe.build_timeout,
        )
        try:
            with closing(messages):  # That makes the engine stop.
                for message in messages:
                    progress.take(message)
                    if time.monotonic() > deadline:
                        raise TimeoutError
        except TimeoutError:
            raise progress.failure("", timed_out=True) from None


def _pack(recipe: ImageRecipe, entries: Sequence[Entry], archive: IO[bytes]) -> dict[str, str]:
    """Returns the settings that go with the archive."""
    assert recipe.context
    ignore, patterns = recipe.context / ".dockerignore", []
    if ignore.is_file() and not ignore.is_symlink():
        lines = map(str.strip, ignore.read_text("utf-8-sig", "replace").splitlines())
        patterns = [line for line in lines if line and not line.startswith("#")]
    names = {Path(name) for name in exclude_paths(str(recipe.context), patterns, _DOCKERFILE)}
    settings, extras = {"version": "2", "dockerfile": recipe.dockerfile}, {}
    if recipe.name or Path(recipe.dockerfile) not in names:
        # Only the old builder can keep an uploaded Dockerfile out of what `COPY .` takes.
        settings = {"version": "1", "dockerfile": _DOCKERFILE}
        extras = {_DOCKERFILE: dockerfile(recipe), ".dockerignore": f"{_DOCKERFILE}\n.dockerignore"}
    # BuildKit takes an archive that starts with a PAX header for a bare Dockerfile.
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for entry in entries:
            if Path(entry.name) in names:
                _add(tar, entry)
        for name, text in extras.items():
            _add_text(tar, tarfile.TarInfo(name), text.encode(errors="surrogateescape"))
    archive.seek(0)
    return settings


def _add(tar: tarfile.TarFile, entry: Entry) -> None:
    def as_roots(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        # Windows has no run bit. Docker's own client does the same.
        member.mode = 0o755 if sys.platform == "win32" else entry.mode & 0o7777
        return member

    if entry.text is None:
        tar.add(entry.path, entry.name, recursive=False, filter=as_roots)
    else:
        member = tarfile.TarInfo(entry.name)
        member.mtime = int(entry.path.stat().st_mtime)
        _add_text(tar, as_roots(member), entry.text)


def _add_text(tar: tarfile.TarFile, member: tarfile.TarInfo, text: bytes) -> None:
    member.size = len(text)
    tar.addfile(member, io.BytesIO(text))


class _Progress:
    """Shows each step, and keeps the end of the log."""

    def __init__(self, mishaps: Mishaps) -> None:
        self._step, self._seen, self._mishaps, self._half_line = "", set[str](), mishaps, ""
        self._lines: deque[str] = deque(maxlen=LOG_LINES)

    def take(self, message: dict[str, Any]) -> None:
        if message["error"]:
            raise self.failure(message["error"])
        if (text := message.get("stream", "")).startswith(("STEP ", "Step ")):
            self._begin(text.partition("\n")[0])
        else:
            self._log(text)
        if message.get("id") == "moby.buildkit.trace":
            for number, part in _fields(base64.b64decode(message["aux"])):
                fields = dict(_fields(part))
                if number == _LOG:
                    self._log(fields.get(_LOG_TEXT, b"").decode(errors="replace"))
                elif number == _VERTEX and _VERTEX_STARTED in fields:
                    self._begin(fields.get(_VERTEX_NAME, b"").decode(errors="replace"))
        if self._mishaps.found:
            raise self.failure("")

    def failure(self, error: str, timed_out: bool = False) -> BuildError:
        log = "\n".join(filter(None, [*self._lines, self._half_line, error]))
        return self._mishaps.explain(BuildError(self._step, log, timed_out))

    def _begin(self, step: str) -> None:
        if step not in self._seen and re.match(r"(?i)(step |\[(\S+ +)? *)\d+/\d", step):
            self._step = step
            self._seen.add(step)
            report_step(step)

    def _log(self, text: str) -> None:
        *lines, self._half_line = (x[-2000:] for x in re.split("[\r\n]", self._half_line + text))
        for line in filter(None, lines):
            self._lines.append(line)
            self._mishaps.read(line)


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """The texts and inner messages of a protocol buffer, by field number."""
    stream = io.BytesIO(message)

    def number() -> int:
        value = shift = 0
        while byte := stream.read(1):
            value, shift = value | (byte[0] & 0x7F) << shift, shift + 7
            if byte[0] < 0x80:
                break
        return value

    while tag := number():
        size_or_value = number()
        if tag & 7 == 2:
            yield tag >> 3, stream.read(size_or_value)
