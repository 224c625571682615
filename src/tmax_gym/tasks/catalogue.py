"""The tasks that every process on this machine knows without being told."""

import json
import sqlite3
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tmax_gym.errors import SandboxError, TaskError
from tmax_gym.host import paths
from tmax_gym.tasks import database
from tmax_gym.tasks.entries import Entry
from tmax_gym.tasks.verdicts import with_verdicts

_SCHEMA = """
CREATE TABLE tasks (id TEXT PRIMARY KEY, task_set TEXT, pack TEXT, entry TEXT);
CREATE INDEX by_task_set ON tasks (task_set, pack);"""


def path() -> Path:
    return paths.home_path() / "catalogue.sqlite"


def ids() -> list[str]:
    """Asked at every import, and one row is much quicker to fetch than many."""
    joined = _select("SELECT group_concat(id, ' ') FROM tasks")
    return joined[0].split() if joined and joined[0] else []


def entries() -> list[Entry]:
    return Entry.all_from_json(_select("SELECT entry FROM tasks ORDER BY id"))


def get(task_id: str) -> Entry | None:
    found = _select("SELECT entry FROM tasks WHERE id = ?", task_id)
    return with_verdicts([Entry.from_json(found[0])])[0] if found else None


def pack_of(task_set: str) -> str:
    """Empty unless tasks of that source are here, and came packed."""
    return "".join(_select("SELECT pack FROM tasks WHERE task_set = ? LIMIT 1", task_set))


def add(tasks: Sequence[Entry]) -> None:
    """The tasks of one source, in place of what was added from it before. All of them, or none."""
    from tmax_gym.tasks.packs import pack_file

    task_set, pack = tasks[0].task_set, tasks[0].pack
    with _changing() as catalogue:
        if pack and not pack_file(pack).exists():
            raise SandboxError(f"the files of {task_set} were pruned just now: add it again")
        catalogue.execute("DELETE FROM tasks WHERE task_set = ?", [task_set])
        taken = catalogue.execute(
            "SELECT id, task_set FROM tasks WHERE id IN (SELECT value FROM json_each(?))",
            [json.dumps([task.id for task in tasks])],
        ).fetchall()
        if taken:
            raise TaskError(
                f"nothing was added: the catalogue has {len(taken):,} of the ids in {task_set} "
                f"already, such as {taken[0][0]} from {taken[0][1]}. Remove those, or give the "
                "new ones other ids with --prefix"
            )
        rows = ((task.id, task_set, pack, task.to_json()) for task in tasks)
        catalogue.executemany("INSERT INTO tasks VALUES (?, ?, ?, ?)", rows)


def remove(task_ids: Collection[str]) -> None:
    with _changing() as catalogue:
        catalogue.executemany("DELETE FROM tasks WHERE id = ?", ([each] for each in task_ids))
        catalogue.commit()
        catalogue.execute("VACUUM")


def prune() -> int:
    """Delete the packs that no task here needs. Returns the bytes that this has freed."""
    from tmax_gym.tasks.packs import discard_packs

    with _locked():
        return discard_packs(keep=_select("SELECT DISTINCT pack FROM tasks"))


def _select(query: str, *values: str) -> list[str]:
    if not (file := path()).exists():
        return []
    with database.reading(file) as catalogue:
        return [row[0] for row in catalogue.execute(query, values)]


@contextmanager
def _locked() -> Iterator[None]:
    from filelock import FileLock  # It loads asyncio, which is slow.

    with FileLock(paths.home() / "locks" / "catalogue"):
        yield


@contextmanager
def _changing() -> Iterator[sqlite3.Connection]:
    with _locked(), database.writing(path(), _SCHEMA) as catalogue:
        yield catalogue
