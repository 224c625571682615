"""Reads a task's tests or solution into memory, to be sent to a sandbox."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tmax_gym.errors import TaskError

MAX_BYTES = 2 << 30
MAX_FILES = 100_000


@dataclass(frozen=True)
class File:
    """A file, or a folder if `data` is None. `path` is relative, and parents come first."""

    path: str
    data: bytes | None
    mode: int = 0o644


def read_script_folder(script: Path) -> list[File]:
    """The folder around `script`, with that script made runnable however it was saved.

    Raises TaskError if it is missing, too large, or holds a link that leaves the task.
    """
    folder = script.parent
    if not script.is_file():
        raise TaskError(f"{script} is missing")
    files: list[File] = []
    total = 0
    try:
        for path in _walk(folder, folder.parent):
            name, status = path.relative_to(folder).as_posix(), path.stat()
            total += status.st_size
            if total > MAX_BYTES or len(files) >= MAX_FILES:
                raise TaskError(f"{folder} is over {MAX_BYTES:,} bytes or {MAX_FILES:,} files")
            if path == script:
                text = path.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
                files.append(File(name, text, 0o755))
            elif path.is_dir():
                files.append(File(name, None, 0o755))
            elif path.is_file():
                mode = 0o755 if status.st_mode & 0o100 else 0o644
                files.append(File(name, path.read_bytes(), mode))
    except OSError as error:
        raise TaskError(f"cannot read {error.filename}: {error.strerror}") from None
    return files


def is_inside(path: Path, folder: Path) -> bool:
    """With links followed. Unlike Path.resolve, realpath does not raise on a loop of them."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def _walk(folder: Path, task_folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if not is_inside(path, task_folder):
            raise TaskError(f"{path} is behind a link that leaves the task's folder")
        yield path
        if path.is_dir():
            yield from _walk(path, task_folder)
