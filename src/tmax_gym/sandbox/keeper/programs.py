"""Finds programs in a sandbox's image, and what has become of them in the sandbox."""

import os
import posixpath
import struct
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from tmax_gym.sandbox.keeper import rootfs
from tmax_gym.sandbox.protocol import Program

_ELF = b"\x7fELF"
_HEAD_BYTES = 4096
_NAMES_A_LOADER = 3  # PT_INTERP


@dataclass(frozen=True)
class _Found:
    path: str
    file: str  # With every link followed.
    identity: tuple[int, int]  # No process can set a file's ctime.
    head: bytes


def find_programs(image: Path, live: Path, names: Sequence[str], path: str) -> list[Program]:
    """See `Sandbox.programs`."""
    with ExitStack() as cleanup:
        folders = [folder for folder in path.split(":") if folder.startswith("/")]
        before, now = (_Tree(root, folders, cleanup) for root in (image, live))
        return list(filter(None, (_describe(name, before, now) for name in names)))


def _describe(name: str, before: "_Tree", now: "_Tree", nested: bool = False) -> Program | None:
    if not (original := before.find(name)):
        return None
    loader = interpreter = None
    if original.head.startswith(_ELF):
        loader = before.find(_loader(original.head))
    elif not nested and (words := _interpreter(original.head)):
        interpreter = _describe(words[0], before, now, nested=True)
    if not (original.head.startswith(_ELF) or interpreter):
        return None
    current = now.find(name)
    changed = not current or (current.path, current.identity) != (original.path, original.identity)
    return Program(
        name=name,
        path=original.path,
        file=original.file,
        loader=loader.file if loader else "",
        interpreter=interpreter,
        changed_at=(current or original).path if changed else "",
        reinstalled=bool(current and _looks_installed(current, original)),
    )


def _looks_installed(current: _Found, original: _Found) -> bool:
    """As another release of the same program would look."""
    if not original.head.startswith(_ELF):
        return b"sys.exit(" in current.head and b" import " in current.head
    names = (posixpath.basename(found.file).rstrip("0123456789.") for found in (current, original))
    return current.head.startswith(_ELF) and len(set(names)) == 1


def _interpreter(head: bytes) -> list[str]:
    words = os.fsdecode(head.partition(b"\n")[0][2:]).split() if head.startswith(b"#!") else []
    return words[1:] if words and words[0].endswith("/env") else words


def _loader(head: bytes) -> str:
    """The dynamic loader that a 64-bit, little-endian program names, if it names one."""
    with suppress(struct.error):
        table, entry_size, count = struct.unpack_from("<Q14xHH", head, 0x20)
        for number in range(count if head[4:6] == b"\2\1" else 0):
            kind, start, size = struct.unpack_from("<I4xQ16xQ", head, table + number * entry_size)
            if kind == _NAMES_A_LOADER:
                return os.fsdecode(head[start : start + size].partition(b"\0")[0])
    return ""


class _Tree:
    def __init__(self, root: Path, folders: Sequence[str], cleanup: ExitStack) -> None:
        self._top = cleanup.enter_context(rootfs.opened(root))
        self._top_path = _path_of(self._top).rstrip("/")
        self._folders: dict[str, int] = {}
        for folder in folders:
            with suppress(OSError):
                if found := cleanup.enter_context(rootfs.opened_inside(self._top, folder, 0)):
                    self._folders[folder] = found

    def find(self, name: str) -> _Found | None:
        paths = [name] if "/" in name else self._candidates(name)
        for path in paths if name else ():
            # The sandbox can make this fail, with a very long path for one.
            with suppress(OSError), rootfs.opened_inside(self._top, path, 0) as found:
                if found and rootfs.is_plain(found) and (status := os.fstat(found)).st_mode & 0o111:
                    return _Found(
                        posixpath.normpath(path),
                        _path_of(found).removeprefix(self._top_path),
                        (status.st_ctime_ns, status.st_size),
                        rootfs.read_found(found, _HEAD_BYTES),
                    )
        return None

    def _candidates(self, name: str) -> list[str]:
        """Most words of a script are in no folder, and this is the quick way to tell."""
        paths = []
        for folder, held in self._folders.items():
            with suppress(OSError, ValueError):
                os.lstat(name, dir_fd=held)
                paths.append(f"{folder}/{name}")
        return paths


def _path_of(descriptor: int) -> str:
    return os.readlink(f"/proc/self/fd/{descriptor}")  # noqa: PTH115
