"""Safe ways in and out of a sandbox's files, which may be changing under a hostile hand."""

import errno
import os
import posixpath
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from tmax_gym.host import linux, spawning
from tmax_gym.sandbox.keeper.firewall import NAME_SERVER
from tmax_gym.sandbox.protocol import (
    MAX_COLLECTED_BYTES,
    TESTS_FOLDER,
    VERIFIER_LOGS_FOLDER,
    SandboxSpec,
    TooLargeError,
)
from tmax_gym.tasks.files import MAX_BYTES, MAX_FILES, File, link_stays_inside
from tmax_gym.tasks.model import ARTIFACTS_FOLDER

# A mount point cannot be removed or renamed, which would detach the verifier's mounts on it.
PINNED_FOLDERS = (TESTS_FOLDER, "/logs", VERIFIER_LOGS_FOLDER)
LOG_FOLDERS = (VERIFIER_LOGS_FOLDER, "/logs/agent", ARTIFACTS_FOLDER)
# What can be brought about from inside. Any other error is the machine's.
_ABSENT = {errno.ENOENT, errno.ELOOP, errno.ENOTDIR, errno.ENXIO, errno.EACCES, errno.EXDEV}
_ABSENT |= {errno.EAGAIN, errno.ENAMETOOLONG}
_LONGEST_PATH = 2048


def name_files(spec: SandboxSpec) -> list[File]:
    hosts = spec.membership.hosts if spec.membership else {}
    rows = [("localhost", "127.0.0.1"), ("localhost", "::1")]
    rows += {spec.hostname: "127.0.1.1", **hosts}.items()
    texts = {
        "etc/hostname": f"{spec.hostname}\n",
        "etc/hosts": "".join(f"{address}\t{name}\n" for name, address in rows),
        "etc/resolv.conf": f"nameserver {NAME_SERVER}\n",
    }
    return [File(path, text.encode()) for path, text in texts.items()]


@contextmanager
def opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def is_storage(descriptor: int) -> bool:
    """False in /proc and its like, where the keeper's rights would open more than files."""
    return os.fstatvfs(descriptor).f_blocks > 0


def write_files(root: Path, folder: str, files: Sequence[File]) -> None:
    """A folder, or a link to one, is kept. Anything else in a file's place is replaced."""
    parents = [File(str(path), None, 0o755) for path in [Path(folder), *Path(folder).parents][::-1]]
    with opened(root) as top:
        for file in (*parents[1:], *files):
            path = Path(folder, file.path)
            parent = linux.open_inside(top, str(path.parent), os.O_PATH)
            try:
                _write(parent, path.name, file)
            finally:
                os.close(parent)
    spawning.await_those_under_way()


def read_plain_file(root: Path, path: str, flags: int = 0) -> bytes | None:
    """The start of a file below `root`. None for anything but a plain file."""
    with opened(root) as top, opened_inside(top, path, flags) as found:
        return read_found(found, MAX_COLLECTED_BYTES) if found and is_plain(found) else None


def read_tree(root: Path, path: str, exclude: Sequence[str]) -> list[File]:
    """See `Sandbox.get`."""
    files: list[File] = []
    with opened(root) as top, opened_inside(top, path, 0) as start:
        waiting, room = [""] * bool(start), MAX_BYTES
        for name in waiting:
            with ExitStack() as cleanup:
                found = (
                    cleanup.enter_context(opened_inside(start, name, os.O_NOFOLLOW))
                    if name
                    else start
                )
                if not found or not is_storage(found):
                    continue
                status = os.fstat(found)
                place = posixpath.normpath(f"{Path(path).name or '.'}/{name}")
                if stat.S_ISDIR(status.st_mode):
                    files.append(File(place, None, status.st_mode & 0o777))
                    waiting += _listing(found, name, exclude)
                elif stat.S_ISLNK(status.st_mode):
                    if link_stays_inside(name, link := os.readlink("", dir_fd=found)):
                        files.append(File(place, None, link=link))
                elif stat.S_ISREG(status.st_mode) and (room := room - status.st_size) >= 0:
                    files.append(
                        File(place, read_found(found, status.st_size), status.st_mode & 0o777)
                    )
            if room < 0 or len(waiting) > MAX_FILES:
                raise TooLargeError(f"{path} is over {MAX_BYTES:,} bytes or {MAX_FILES:,} files")
    return files


def _write(parent: int, name: str, file: File) -> None:
    if file.data is None and not file.link:
        with suppress(FileExistsError):
            os.mkdir(name, dir_fd=parent)
            made = os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            os.fchmod(made, file.mode)
            os.close(made)
        return
    with suppress(OSError):  # A file that is a mount point stays, and is written over.
        os.unlink(name, dir_fd=parent)
    if file.data is None:
        with suppress(FileExistsError):
            os.symlink(file.link, name, dir_fd=parent)
        return
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK | os.O_NOCTTY | os.O_NOFOLLOW
    with os.fdopen(os.open(name, flags, file.mode, dir_fd=parent), "wb") as target:
        if not is_plain(target.fileno()):
            raise OSError(f"{name} is not a plain file")
        os.fchmod(target.fileno(), file.mode)
        target.write(file.data)


@contextmanager
def opened_inside(top: int, path: str, flags: int) -> Iterator[int]:
    """A descriptor that opens nothing yet, or 0 if there is nothing at `path`."""
    with ExitStack() as cleanup:
        found = 0
        try:
            cleanup.callback(os.close, found := linux.open_inside(top, path, os.O_PATH | flags))
        except OSError as error:
            if error.errno not in _ABSENT:
                raise
        yield found


def is_plain(descriptor: int) -> bool:
    return stat.S_ISREG(os.fstat(descriptor).st_mode) and is_storage(descriptor)


def read_found(found: int, most: int) -> bytes:
    # Without waiting: the file's owner can take a lease on it, which would hold up an open.
    with suppress(BlockingIOError):
        descriptor = os.open(f"/proc/self/fd/{found}", os.O_RDONLY | os.O_NONBLOCK)
        with os.fdopen(descriptor, "rb") as file:
            return file.read(min(most, os.fstat(descriptor).st_size))
    return b""


def _listing(folder: int, name: str, exclude: Sequence[str]) -> list[str]:
    paths = []
    with suppress(FileNotFoundError), os.scandir(f"/proc/self/fd/{folder}") as entries:
        paths = [posixpath.join(name, entry.name) for entry in islice(entries, MAX_FILES + 1)]
    patterns = [start + pattern.rstrip("/") for pattern in exclude for start in ("", "*/")]
    return sorted(
        path
        for path in paths
        if len(os.fsencode(path)) < _LONGEST_PATH
        and not any(fnmatchcase(f"./{path}", pattern) for pattern in patterns)
    )
