"""Tells one version of a task's files from another."""

import hashlib
import os
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from tmax_gym.errors import TaskError
from tmax_gym.tasks.members import Member, is_by_product, read_folder


class Digests(NamedTuple):
    plain: str  # Of the files alone, whatever source or machine they came from.
    exact: str  # With folders and every bit of the modes, which the umask has shaped.


def digests_of(folder: Path) -> Digests:
    """The files are read again only if they may have changed. Raises TaskError."""
    try:
        paths = (Path(top, name) for top, a, b in os.walk(folder) for name in a + b)
        version = hash(tuple((p, s.st_size, s.st_ctime_ns) for p in paths for s in [p.lstat()]))
        return _digests(str(folder), version)
    except OSError as error:
        raise TaskError(f"cannot read {error.filename}: {error.strerror}") from None


def files_digest(members: Iterable[Member]) -> str:
    """The `task_digest` of a run's records: the same from any source, on any machine."""
    digest = hashlib.sha256()
    for member in sorted(members, key=lambda member: member.path.split("/")):
        if (member.link or member.content) and not is_by_product(member.path):
            about = [member.path, member.mode & 0o100, member.size, member.link]
            digest.update(ascii(about).encode())
            for chunk in member.content or ():
                digest.update(chunk)
    return digest.hexdigest()[:32]


@lru_cache(4096)
def _digests(folder: str, version: int) -> Digests:
    members = list(read_folder(folder))
    plain = files_digest(members)
    everything = ascii([plain, [(member.path, member.mode) for member in members]])
    return Digests(plain, hashlib.sha256(everything.encode()).hexdigest()[:32])
