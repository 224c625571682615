"""Which user and group ids this user can give to a sandbox."""

import os
import pwd
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

_CAP_SYS_ADMIN = 21
_ALL_IDS = 2**32 - 1

# (first id inside, first id outside, count), as in /proc/<pid>/uid_map.
IdRange = tuple[int, int, int]


@dataclass(frozen=True)
class Ids:
    """How we get the rights that mounting needs."""

    mode: Literal["root", "subordinate", "single"]
    # The maps of the user namespace to create. Empty where we have those rights already.
    uids: tuple[IdRange, ...] = ()
    gids: tuple[IdRange, ...] = ()


@cache
def available_ids() -> Ids:
    if os.geteuid() == 0 and _may_mount():
        if not in_user_namespace():
            return Ids("root")
        return Ids("subordinate" if _count(current_map("uid")) > 1 else "single")
    uids, gids = _id_map("/etc/subuid", os.geteuid()), _id_map("/etc/subgid", os.getegid())
    if len(uids) > 1 and len(gids) > 1 and shutil.which("newuidmap") and shutil.which("newgidmap"):
        return Ids("subordinate", uids, gids)
    return Ids("single", uids[:1], gids[:1])


def in_user_namespace() -> bool:
    return _count(current_map("uid")) != _ALL_IDS


def current_map(kind: Literal["uid", "gid"]) -> list[IdRange]:
    rows = (line.split() for line in Path(f"/proc/self/{kind}_map").read_text().splitlines())
    return [(int(inside), int(outside), int(count)) for inside, outside, count in rows]


def _count(ranges: list[IdRange]) -> int:
    return sum(count for _, _, count in ranges)


def _may_mount() -> bool:
    effective = Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0]
    return bool(int(effective, 16) >> _CAP_SYS_ADMIN & 1)


def _id_map(grants: str, own_id: int) -> tuple[IdRange, ...]:
    """Our own id as 0, followed by each range that `grants` lends to this user."""
    ranges = [(0, own_id, 1)]
    try:
        names = {str(os.geteuid()), pwd.getpwuid(os.geteuid()).pw_name}
        lines = Path(grants).read_text().splitlines()
    except (KeyError, OSError):
        return tuple(ranges)
    for line in dict.fromkeys(lines):
        match line.strip().split(":"):
            case [name, start, count] if name in names and start.isdigit() and count.isdigit():
                ranges.append((_count(ranges), int(start), int(count)))
    return tuple(ranges)
