"""Finds the tasks that a run has played."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from tmax_gym.envs import specs
from tmax_gym.envs.registration import Sources, find_tasks
from tmax_gym.errors import TaskError
from tmax_gym.runs.records import Record
from tmax_gym.tasks import catalogue, gold
from tmax_gym.tasks.entries import Entry, as_id
from tmax_gym.tasks.verdicts import Version


class UnreadableSourceError(TaskError):
    """The task may be as it was, but its source is gone or out of reach."""


class Finder:
    def __init__(self, source: Sources) -> None:
        """In `source`, or else where each record says. Raises TaskError if that is unreadable."""
        self._given = None if source is None else _by_id(source)
        self._read = cache(_by_id_or_reason)

    def find(self, record: Record) -> Entry:
        """With the files that it had then, and perhaps its gold since. Raises TaskError."""
        task_id, digest = record["task_id"], record.get("task_digest")
        error = TaskError("it was not found")
        for entry in self._candidates(record):
            if isinstance(entry, str):
                error = UnreadableSourceError(entry)
            elif digest and not entry.problem and digest in _digests(entry):
                return replace(entry, id=as_id(task_id))
            elif entry.id == task_id:
                if not (digest or entry.problem):  # RecordEpisodes knows none.
                    return entry
                then = f" (revision {record['revision']})" if record.get("revision") else ""
                error = TaskError(entry.problem or f"its files have changed since the run{then}")
        raise error

    def _candidates(self, record: Record) -> Iterator[Entry | str]:
        """Or why a source cannot be read."""
        task_id, task_set = record["task_id"], record.get("task_set")
        if self._given is None:  # In the catalogue, it has kept its revision.
            known = specs.own_entry(task_id), catalogue.get(task_id), specs.STARTERS.get(task_id)
            yield from filter(None, known)
        listed = self._read(task_set) if self._given is None and task_set else self._given or {}
        if isinstance(listed, str):
            yield listed
        else:  # The run may know it with a prefix.
            yield from (listed[end] for n in range(len(task_id)) if (end := task_id[n:]) in listed)


def written_gold(entry: Entry) -> Path | None:
    """Its solution's folder, if that is gold which was written there."""
    folder = Path(entry.folder, "solution")
    with suppress(TaskError):  # A solution may have a gold.json of its own.
        if not entry.pack and gold.read_about(folder):
            return folder
    return None


def _digests(entry: Entry) -> Iterator[str]:
    yield Version.of(entry).digest
    if (folder := written_gold(entry)) and (about := gold.read_about(folder)):
        yield about.task_digest


def _by_id(source: Sources) -> dict[str, Entry]:
    return {entry.id: entry for entry in sorted(find_tasks(source), key=lambda e: not e.problem)}


def _by_id_or_reason(source: str) -> dict[str, Entry] | str:
    try:
        return _by_id(source)
    except TaskError as error:
        return str(error)
