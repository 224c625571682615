"""A sandbox's files: an overlay on the image's layers, and safe ways in and out of it."""

import errno
import os
import posixpath
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tmax_gym.host import linux
from tmax_gym.host.ids import available_ids
from tmax_gym.sandbox.protocol import (
    MAX_COLLECTED_BYTES,
    SUPPORT_FOLDER,
    TESTS_FOLDER,
    VERIFIER_LOGS_FOLDER,
)
from tmax_gym.tasks.files import File

HOSTNAME = "sandbox"
PINNED_FOLDERS = (TESTS_FOLDER, "/logs", VERIFIER_LOGS_FOLDER)
_MOUNT_POINTS = ("/dev", "/proc", "/sys", SUPPORT_FOLDER)
_LOG_FOLDERS = (VERIFIER_LOGS_FOLDER, "/logs/agent", "/logs/artifacts")


@dataclass(frozen=True)
class Layers:
    """An image's layers, under one of ours."""

    top: Path
    store: Path
    of_image: Sequence[str]  # Topmost first, relative to `store`.

    def fill_top(self, files: dict[str, str]) -> None:
        """Make the mount points and `files` (by path) here, where no link can redirect them."""
        parents = {str(parent) for name in files for parent in Path(name).parents[:-1]}
        for name in sorted({*_MOUNT_POINTS, *PINNED_FOLDERS, *_LOG_FOLDERS, *parents}):
            in_image = [self.store / layer / name[1:] for layer in self.of_image]
            _make_like_image(self.top / name[1:], in_image)
        for name in _LOG_FOLDERS:
            (self.top / name[1:]).chmod(0o777)
        for name, text in files.items():
            (self.top / name[1:]).write_text(text)

    def mount(self, root: Path, changes: Path | None = None) -> None:
        """Writable if there is a folder for `changes`. Moves this thread to another folder."""
        # Short names, because the options must fit one page and cannot hold a comma.
        os.chdir(self.store)
        with ExitStack() as cleanup:
            top = f"/proc/self/fd/{cleanup.enter_context(opened(self.top))}"
            options = f"lowerdir={':'.join([top, *self.of_image])}"
            if changes:
                for name in ("upper", "work"):
                    (changes / name).mkdir()
                here = f"/proc/self/fd/{cleanup.enter_context(opened(changes))}"
                options += f",upperdir={here}/upper,workdir={here}/work,volatile"
            options += ",index=off,metacopy=off" if available_ids().mode == "root" else ",userxattr"
            linux.mount("overlay", root, "overlay", linux.MS_NODEV, options)


def _make_like_image(folder: Path, in_layers: list[Path]) -> None:
    """A folder in a higher layer hides the owner and mode of the image's, so copy those."""
    folder.mkdir()
    for path in in_layers:
        with suppress(OSError):
            status = path.lstat()
            if stat.S_ISDIR(status.st_mode):
                os.chown(folder, status.st_uid, status.st_gid)
                folder.chmod(stat.S_IMODE(status.st_mode))
            return


@contextmanager
def opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def write_files(root: Path, folder: str, files: Sequence[File]) -> None:
    """Write below `root`, which may be changing under a hostile hand, but holds no mounts."""
    parents = [File(str(path), None, 0o755) for path in [Path(folder), *Path(folder).parents][::-1]]
    with opened(root) as top:
        for file in (*parents[1:], *files):
            path = posixpath.join(folder, file.path)
            if file.data is None:
                parent = linux.open_inside(top, posixpath.dirname(path), os.O_PATH)
                try:
                    with suppress(FileExistsError):
                        os.mkdir(posixpath.basename(path), file.mode, dir_fd=parent)
                finally:
                    os.close(parent)
                continue
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK | os.O_NOCTTY
            with os.fdopen(linux.open_inside(top, path, flags, file.mode), "wb") as target:
                os.fchmod(target.fileno(), file.mode)
                target.write(file.data)


def read_plain_file(root: Path, path: str, flags: int = 0) -> bytes | None:
    """The start of a file below `root`. None for anything but a plain file."""
    try:
        with opened(root) as top:
            descriptor = linux.open_inside(top, path, os.O_NONBLOCK | flags)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ELOOP, errno.ENOTDIR, errno.ENXIO, errno.EACCES):
            return None
        raise
    try:
        is_plain = stat.S_ISREG(os.fstat(descriptor).st_mode)
        return os.read(descriptor, MAX_COLLECTED_BYTES) if is_plain else None
    finally:
        os.close(descriptor)
