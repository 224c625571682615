"""How much more a disk can take."""

import os
from pathlib import Path

NEARLY_FULL = 16 << 20
_FEW_FILES = 64


def free_bytes(folder: Path) -> int:
    """None are of use on a disk that has run out of inodes. Btrfs states no number of those."""
    disk = os.statvfs(folder)
    return 0 if disk.f_files and disk.f_favail < _FEW_FILES else disk.f_bavail * disk.f_frsize
