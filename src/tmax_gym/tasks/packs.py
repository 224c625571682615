"""Our copy of a source that is not a folder of tasks: one file, from which any task comes alone.

A tar.gz cannot give that, and the user may move it, or clear the cache that it was fetched to.
"""

import hashlib
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tmax_gym.errors import SandboxError, TaskError
from tmax_gym.host import paths
from tmax_gym.tasks import database
from tmax_gym.tasks.entries import Entry
from tmax_gym.tasks.members import Member, read_folder

if TYPE_CHECKING:
    from filelock import BaseFileLock

# Paths are bytes, since not every name is UTF-8. `content` is its chunks' digests, end to end.
_SCHEMA = """
CREATE TABLE files (path BLOB PRIMARY KEY, mode INT, size INT, content BLOB, link BLOB)
    WITHOUT ROWID;
CREATE TABLE chunks (digest BLOB PRIMARY KEY, data BLOB);
CREATE TABLE tasks (entry TEXT);
CREATE TABLE notes (note TEXT);"""
_DIGEST_BYTES = 16
_Row = tuple[bytes, int, int, bytes | None, bytes]


class Pack:
    """Files by path, equal ones stored once, and the tasks that they make up."""

    def __init__(self, connection: sqlite3.Connection, name: str) -> None:
        self._run, self.name = connection.execute, name

    @classmethod
    @contextmanager
    def open(cls, name: str) -> Iterator["Pack"]:
        if not (file := pack_file(name)).exists():
            raise SandboxError(f"{file} is gone: add or register its source again")
        with database.reading(file) as connection:
            yield cls(connection, name)

    @classmethod
    @contextmanager
    def create(cls, name: str) -> Iterator[tuple["Pack", Path]]:
        """With a folder to work in. The caller holds `pack_lock`."""
        folder = pack_file(name).parent
        shutil.rmtree(folder, ignore_errors=True)
        try:
            (work := folder / "work").mkdir(parents=True)
            with database.writing(pack_file(name), _SCHEMA) as connection:
                yield cls(connection, name), work
        finally:
            shutil.rmtree(work if pack_file(name).exists() else folder, ignore_errors=True)

    def add(self, members: Iterable[Member], folder: str) -> None:
        for member in members:
            size, content = member.size, None
            if member.twin:
                query = "SELECT size, content FROM files WHERE path = ? AND content NOT NULL"
                if not (twin := self._run(query, [_key(folder, member.twin)]).fetchone()):
                    raise TaskError(f"{member.path} is a hard link to no earlier file")
                size, content = twin
            elif member.content is not None:
                content = b"".join(map(self._store, member.content))
            row = _key(folder, member.path), member.mode, size, content, os.fsencode(member.link)
            self._run("REPLACE INTO files VALUES (?, ?, ?, ?, ?)", row)

    def members(self, folder: str) -> Iterator[Member]:
        """Sorted, and named from `folder` on."""
        bounds = _bounds(folder)
        for row in self._run("SELECT * FROM files WHERE path > ? AND path < ?", bounds):
            yield self._member(row, len(bounds[0]))

    def drop(self, folder: str) -> None:
        self._run("DELETE FROM files WHERE path > ? AND path < ?", _bounds(folder))

    def file(self, path: str) -> Member | None:
        query = "SELECT * FROM files WHERE path = ? AND content NOT NULL"
        row = self._run(query, [os.fsencode(path)]).fetchone()
        return self._member(row, 0) if row else None

    def paths_ending(self, end: str) -> list[str]:
        query = "SELECT path FROM files WHERE substr(path, ?) = ?"
        return [os.fsdecode(path) for (path,) in self._run(query, [-len(end), end.encode()])]

    def links(self) -> list[Member]:
        return [self._member(row, 0) for row in self._run("SELECT * FROM files WHERE link != x''")]

    def save_listing(self, entries: Iterable[Entry], notes: Iterable[str]) -> None:
        for entry in entries:
            self._run("INSERT INTO tasks VALUES (?)", [entry.to_json()])
        for note in notes:
            self._run("INSERT INTO notes VALUES (?)", [note])

    def listing(self) -> tuple[list[Entry], list[str]]:
        entries = Entry.all_from_json([text for (text,) in self._run("SELECT entry FROM tasks")])
        return entries, [note for (note,) in self._run("SELECT note FROM notes")]

    def _store(self, data: bytes) -> bytes:
        digest = hashlib.sha256(data).digest()[:_DIGEST_BYTES]
        self._run("INSERT OR IGNORE INTO chunks VALUES (?, ?)", [digest, data])
        return digest

    def _member(self, row: _Row, skip: int) -> Member:
        path, mode, size, digests, link = row
        content = None if digests is None else self._load(digests)
        return Member(os.fsdecode(path[skip:]), mode, size, content, os.fsdecode(link))

    def _load(self, digests: bytes) -> Iterator[bytes]:
        for start in range(0, len(digests), _DIGEST_BYTES):
            digest = digests[start : start + _DIGEST_BYTES]
            yield self._run("SELECT data FROM chunks WHERE digest = ?", [digest]).fetchone()[0]


def pack_file(name: str) -> Path:
    return paths.home_path() / "packs" / name / "pack.sqlite"


def pack_lock(name: str) -> "BaseFileLock":
    from filelock import FileLock

    return FileLock(paths.home() / "locks" / f"pack-{name}")


def unpacked(entry: Entry) -> Path:
    """The task's folder. One in a pack is written out the first time that it is asked for."""
    if not entry.pack:
        return Path(entry.folder)
    digest = hashlib.sha256(os.fsencode(entry.folder)).hexdigest()[:16]
    folder = pack_file(entry.pack).with_name("tasks") / f"{entry.id[:80]}-{digest}"
    if not folder.exists():
        with Pack.open(entry.pack) as pack:
            write_once(pack.members(entry.folder), folder)
    return folder


@contextmanager
def members_of(entry: Entry) -> Iterator[Iterator[Member]]:
    """Its files, without unpacking them."""
    if not entry.pack:
        yield read_folder(entry.folder)
        return
    with Pack.open(entry.pack) as pack:
        yield pack.members(entry.folder)


def write_once(members: Iterable[Member], folder: Path) -> None:
    """The folder appears whole, or not at all."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as work:
        _write(members, draft := Path(work, "task"))
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():  # Else another process was quicker.
                raise


def discard_packs(keep: Collection[str]) -> int:
    """Returns the bytes freed. A pack that is being made stays."""
    from filelock import Timeout

    freed = 0
    for folder in paths.home_path().glob("packs/*"):
        if folder.name not in keep:
            with suppress(Timeout), pack_lock(folder.name).acquire(blocking=False):
                freed += sum(path.lstat().st_size for path in folder.rglob("*"))
                pack_file(folder.name).unlink(missing_ok=True)
                shutil.rmtree(folder)
    return freed


def _key(folder: str, path: str) -> bytes:
    return os.fsencode(f"{folder}/{path}")


def _bounds(folder: str) -> tuple[bytes, bytes]:
    return _key(folder, ""), os.fsencode(f"{folder}0")  # "0" follows "/".


def _write(members: Iterable[Member], folder: Path) -> None:
    """The user's umask must not shape an image. Links come last, so nothing goes through one."""
    links = []
    for member in members:
        path = folder / member.path
        for parent in reversed(path.parents[: member.path.count("/") + 1]):
            if not parent.exists():
                parent.mkdir()
                parent.chmod(0o755)
        if member.link:
            links.append((path, member.link))
        elif member.content is None:
            path.mkdir(exist_ok=True)
            path.chmod(member.mode | 0o700)
        else:
            with path.open("wb") as file:
                file.writelines(member.content)
            path.chmod(member.mode | 0o600)
    for path, target in links:
        path.symlink_to(target)
