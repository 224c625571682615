"""Makes the machine's own entries in a sandbox's /proc read-only.

The kernel keeps one mode and owner for each, whichever /proc shows it. So where root in the sandbox
is root on the host, `chmod -R 777 /` would reach the host and every later sandbox.
"""

import os
from contextlib import suppress
from pathlib import Path

from tmax_gym.host import linux

# Without nodev, because a masked entry is /dev/null.
_READ_ONLY = linux.MS_REMOUNT | linux.MS_BIND | linux.MS_RDONLY | linux.MS_NOSUID | linux.MS_NOEXEC
_ARE_OURS = Path("/proc/version").stat().st_uid == 0  # In a user namespace they are nobody's.


def seal(main: int) -> None:
    if _ARE_OURS:
        with suppress(FileNotFoundError, ProcessLookupError):  # It has ended already.
            linux.among_mounts_of(main, _seal_each)


def _seal_each() -> None:
    for entry in list(os.scandir("/proc")):
        if not (entry.name.isdecimal() or entry.is_symlink()):
            with suppress(FileNotFoundError):  # Its module has just been unloaded.
                linux.mount(entry.path, entry.path, flags=linux.MS_BIND | linux.MS_REC)
                linux.mount("", entry.path, flags=_READ_ONLY)
