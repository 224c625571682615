"""Where our state lives."""

import os
import stat
from pathlib import Path

import platformdirs
import psutil

from tmax_gym.errors import SandboxError

# File systems that can be the writable layer of an overlay. tmpfs can too, but there a
# sandbox's files would count against its memory limit, so it is used only when named.
_LOCAL_DISKS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs"}
_SHARED_FOLDERS = ("/var/tmp", "/tmp", "/scratch", "/local", "/mnt")


def home() -> Path:
    """The folder for our programs and the catalogue. Any file system will do."""
    return _made(home_path())


def home_path() -> Path:
    """For readers, which must not make it."""
    named = os.environ.get("TMAX_GYM_HOME")
    return Path(named or platformdirs.user_cache_path("tmax-gym")).expanduser().absolute()


def scratch() -> Path:
    """The folder for images and sandboxes: on a local disk, and closed to other users."""
    if named := os.environ.get("TMAX_GYM_SCRATCH"):
        folder = _made(Path(named))
        if (kind := file_system(folder)) not in {*_LOCAL_DISKS, "tmpfs"}:
            raise SandboxError(
                f"TMAX_GYM_SCRATCH={named} is on {kind}, which cannot hold an overlay. "
                "Name a folder on a local disk."
            )
        return _private(folder / f"tmax-gym-{os.geteuid()}")
    if file_system(home()) in _LOCAL_DISKS and _may_be_ours(home() / "scratch"):
        return _private(home() / "scratch")
    for name in filter(None, (*_SHARED_FOLDERS, os.environ.get("TMPDIR"))):
        if os.access(name, os.W_OK) and file_system(Path(name)) in _LOCAL_DISKS:
            return _private(Path(name).resolve() / f"tmax-gym-{os.geteuid()}")
    raise SandboxError(
        f"{home()} (on {file_system(home())}) cannot hold your images, and no local disk was "
        "found. Set TMAX_GYM_SCRATCH to a folder on one (in a container: on a volume)."
    )


def file_system(path: Path) -> str:
    kinds = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = path.resolve()
    return next((kinds[str(p)] for p in (path, *path.parents) if str(p) in kinds), "unknown")


def _may_be_ours(folder: Path) -> bool:
    """Several users may share a home."""
    try:
        return folder.lstat().st_uid == os.geteuid()
    except OSError:
        return os.access(folder.parent, os.W_OK)


def _made(folder: Path, mode: int = 0o777) -> Path:
    folder = folder.expanduser().absolute()
    try:
        folder.mkdir(mode, parents=True, exist_ok=True)
    except OSError as error:
        raise SandboxError(
            f"cannot create {folder}: {error.strerror}. "
            "TMAX_GYM_HOME and TMAX_GYM_SCRATCH say where tmax-gym keeps its files."
        ) from error
    return folder


def _private(folder: Path) -> Path:
    """Images hold set-uid programs, and the parent may be a folder that anyone can write to."""
    status = _made(folder, 0o700).lstat()
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
        raise SandboxError(f"{folder} is not a folder of yours. Set TMAX_GYM_SCRATCH to one.")
    if status.st_mode & 0o077:
        folder.chmod(0o700)
    return folder.resolve()
