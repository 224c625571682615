"""Makes the machine's own entries in a sandbox's /proc read-only.

The kernel keeps one mode and owner for each, whichever /proc shows it. So where root in the sandbox
is root on the host, `chmod -R 777 /` would reach the host and every later sandbox.
"""

import os
from contextlib import suppress
from pathlib import Path

from tmax_gym.host import linux

_READ_ONLY = linux.MS_RDONLY | linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC


def _entries_of_ours() -> list[str]:
    """None in a user namespace, where they belong to nobody."""
    with os.scandir("/proc") as entries:
        shared = [entry for entry in entries if not (entry.name.isdecimal() or entry.is_symlink())]
    return [entry.path for entry in shared] * (Path("/proc/version").stat().st_uid == 0)


_ENTRIES = _entries_of_ours()


def seal(main: int) -> None:
    def seal_each() -> None:
        for path in _ENTRIES:
            linux.mount(path, path, flags=linux.MS_BIND | linux.MS_REC)
            linux.mount("", path, flags=linux.MS_REMOUNT | linux.MS_BIND | _READ_ONLY)

    if _ENTRIES:
        with suppress(FileNotFoundError, ProcessLookupError):  # It has ended already.
            linux.among_mounts_of(main, seal_each)
