"""Writes gold out as a task's ordinary `solution/` folder."""

from itertools import chain
from pathlib import Path

from tmax_gym.errors import SandboxError, TaskError
from tmax_gym.tasks.digests import files_digest
from tmax_gym.tasks.entries import Entry
from tmax_gym.tasks.members import Member, read_folder
from tmax_gym.tasks.packs import unpacked, write_once


def write_copy(entry: Entry, gold: Path, target: Path) -> None:
    """The whole task, with `gold` for its solution. What is at `target` is never replaced."""

    def members() -> list[Member]:
        own = (m for m in read_folder(str(unpacked(entry))) if m.path.split("/")[0] != "solution")
        return list(chain(own, read_folder(str(gold), below="solution/")))

    try:
        if not target.exists():
            write_once(members(), target)
        elif files_digest(read_folder(str(target))) != files_digest(members()):
            raise TaskError(f"{target} is there already, with other files")
    except OSError as error:
        raise SandboxError(f"cannot write {target}: {error}") from None


def write_in_place(entry: Entry, gold: Path) -> None:
    if entry.pack:
        raise TaskError(f"{entry.task_set} is no folder of tasks: write copies with --out")
    target = Path(entry.folder, "solution")
    try:
        if target.is_symlink() or target.is_file() or (target.exists() and any(target.iterdir())):
            raise TaskError(f"{target} is there already, and was left as it is")
        write_once(read_folder(str(gold)), target)
    except OSError as error:
        raise SandboxError(f"cannot write {target}: {error}") from None
