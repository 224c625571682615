"""A sandbox's files: an overlay on the image's layers, and safe ways in and out of it."""

import errno
import os
import posixpath
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from tmax_gym.host import linux
from tmax_gym.sandbox.protocol import MAX_COLLECTED_BYTES, TESTS_FOLDER, VERIFIER_LOGS_FOLDER
from tmax_gym.tasks.files import File

HOSTNAME = "sandbox"
PINNED_FOLDERS = (TESTS_FOLDER, "/logs", VERIFIER_LOGS_FOLDER)
_LOG_FOLDERS = (VERIFIER_LOGS_FOLDER, "/logs/agent", "/logs/artifacts")


def mount_overlay(
    folder: Path, store: Path, layers: Sequence[str], files: dict[str, str], rootless: bool
) -> Path:
    """Mount the image at `folder`/root, with `files` (by path) added. Changes this thread's cwd."""
    upper, work, root = folder / "upper", folder / "work", folder / "root"
    for path in (upper, work, root):
        path.mkdir(parents=True)
    # Made in the upper layer before mounting, where no link of the image's can redirect them.
    parents = {str(parent) for name in files for parent in Path(name).parents[:-1]}
    for name in sorted({*PINNED_FOLDERS, *_LOG_FOLDERS, *parents}):
        _make_like_image(upper / name[1:], [store / layer / name[1:] for layer in layers])
    for name in _LOG_FOLDERS:
        (upper / name[1:]).chmod(0o777)
    for name, text in files.items():
        (upper / name[1:]).write_text(text)
    # Short relative names, because the options must fit one page and cannot hold a comma.
    os.chdir(store)
    with opened(folder) as descriptor:
        here = f"/proc/self/fd/{descriptor}"
        options = f"lowerdir={':'.join(layers)},upperdir={here}/upper,workdir={here}/work,volatile"
        options += ",userxattr" if rootless else ",index=off,metacopy=off"
        linux.mount("overlay", root, "overlay", linux.MS_NODEV, options)
    return root


def _make_like_image(folder: Path, in_layers: list[Path]) -> None:
    """A folder in the upper layer hides the owner and mode of the image's, so copy those."""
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
