"""The store of verdicts. One belongs to a task's files: a copy has it, an edit ends it."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from tmax_gym.errors import SandboxError, TaskError
from tmax_gym.host import paths
from tmax_gym.tasks import database
from tmax_gym.tasks.digests import files_digest
from tmax_gym.tasks.entries import Entry
from tmax_gym.tasks.findings import FINDINGS, PROVED_LEAK, VERDICT_COLUMNS, Finding, Report
from tmax_gym.tasks.packs import members_of

# `names` tells which tasks are worth hashing, and `stamps` which need not be hashed again.
_SCHEMA = """
CREATE TABLE verdicts (digest TEXT PRIMARY KEY, columns TEXT) WITHOUT ROWID;
CREATE TABLE reports (digest TEXT PRIMARY KEY, report TEXT);
CREATE TABLE names (name BLOB PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE stamps (stamp TEXT PRIMARY KEY, digest TEXT) WITHOUT ROWID;"""
_IS_NAMED = "SELECT 1 FROM names WHERE name IN (?, ?)"
_WORTH_REMEMBERING = 100  # Tasks that had to be hashed.


def path() -> Path:
    return paths.home_path() / "verdicts.sqlite"


def proved_leaks(entry: Entry) -> list[Finding]:
    """From an audit on this machine, or else from the audited set that the task came in."""
    if report := reports([entry])[0]:
        findings = report.findings
    else:
        try:
            findings = [
                Finding(**each) for each in json.loads(entry.metadata.get(FINDINGS) or "[]")
            ]
        except (TypeError, ValueError, RecursionError):
            raise TaskError(f"the column {FINDINGS} of {entry.id} is not as we write it") from None
    return [finding for finding in findings if finding.is_proved_leak]


def has_proved_leak(entry: Entry) -> bool:
    """Going by its columns."""
    return entry.metadata.get(PROVED_LEAK) is True


def leaky_digests() -> set[str]:
    """Of every version of a task in which a leak has been proved."""
    if not (file := path()).exists():
        return set()
    with database.reading(file) as book:
        query = f"SELECT digest FROM verdicts WHERE json_extract(columns, '$.{PROVED_LEAK}')"
        return {digest for (digest,) in book.execute(query)}


def with_verdicts(entries: Sequence[Entry]) -> list[Entry]:
    """Those that were audited get the columns of their report."""
    found = _look_up(entries, "SELECT digest, columns FROM verdicts")
    return list(map(_annotated, entries, found))


def _annotated(entry: Entry, columns: str | None) -> Entry:
    """A folder's entry may have been given a verdict before, and the folder edited since."""
    metadata = entry.metadata
    if PROVED_LEAK in metadata and (columns or not entry.pack):
        is_ours = metadata.get("audit_verdict") == metadata.get("verdict")
        stale = VERDICT_COLUMNS if is_ours else VERDICT_COLUMNS - {"audit_verdict"}
        metadata = {k: v for k, v in metadata.items() if k not in stale}
    elif not columns:
        return entry
    if ours := json.loads(columns or "{}"):
        metadata = {"audit_verdict": ours["verdict"], **metadata, **ours}
    return replace(entry, metadata=metadata)


def reports(entries: Sequence[Entry]) -> list[Report | None]:
    """For each, under its id here."""

    def parsed(entry: Entry, text: str) -> Report:
        values = json.loads(text)
        findings = [Finding(**each) for each in values["findings"]]
        return Report(**values | {"task_id": entry.id, "findings": findings})

    found = _look_up(entries, "SELECT digest, report FROM reports")
    return [parsed(e, text) if text else None for e, text in zip(entries, found, strict=True)]


@dataclass(frozen=True)
class Version:
    """A task's files at one moment. Take it before the audit, which the task may not outlast."""

    names: Sequence[bytes]
    stamp: str
    digest: str

    @classmethod
    def of(cls, entry: Entry) -> "Version":
        """Raises TaskError if they cannot be read."""
        try:
            with members_of(entry) as members:
                return cls(_names(entry), _stamp(entry), files_digest(members))
        except OSError as error:
            raise TaskError(f"cannot read {error.filename}: {error.strerror}") from None


def save(audited: Iterable[tuple[Version, Report | None]]) -> None:
    """In place of earlier reports. Without one, only the version is remembered."""
    from filelock import FileLock

    with FileLock(paths.home() / "locks" / "verdicts"), database.writing(path(), _SCHEMA) as book:
        for version, report in audited:
            book.executemany("REPLACE INTO names VALUES (?)", zip(version.names))
            book.execute("REPLACE INTO stamps VALUES (?, ?)", [version.stamp, version.digest])
            if report:
                for table, value in (("verdicts", report.columns), ("reports", asdict(report))):
                    row = version.digest, json.dumps(value)
                    book.execute(f"REPLACE INTO {table} VALUES (?, ?)", row)


def _look_up(entries: Sequence[Entry], select: str) -> list[str | None]:
    if not (file := path()).exists():
        return [None] * len(entries)
    with database.reading(file) as book:

        def rows(select: str, key: str, wanted: Iterable[str | None]) -> dict[str | None, str]:
            query = f"{select} WHERE {key} IN (SELECT value FROM json_each(?))"
            return dict(book.execute(query, [json.dumps(list(wanted))]))

        def stamp_if_known(entry: Entry) -> str | None:
            if not entry.problem and book.execute(_IS_NAMED, _names(entry)).fetchone():
                with suppress(OSError):  # It will say so itself, when it is used.
                    return _stamp(entry)
            return None

        stamps = list(map(stamp_if_known, entries))
        digests, hashed = rows("SELECT * FROM stamps", "stamp", stamps), []
        for entry, stamp in zip(entries, stamps, strict=True):
            if stamp and stamp not in digests:
                with suppress(TaskError, SandboxError):
                    hashed.append(Version.of(entry))
                    digests[stamp] = hashed[-1].digest
        found = rows(select, "digest", digests.values())
    if len(hashed) >= _WORTH_REMEMBERING:
        with suppress(SandboxError, OSError):  # The home may be read-only.
            save((version, None) for version in hashed)
    return [found.get(digests.get(stamp)) for stamp in stamps]


def _names(entry: Entry) -> list[bytes]:
    """A prefix changes the one, and a move the other."""
    return [os.fsencode(entry.id), os.path.basename(os.fsencode(entry.folder))]  # noqa: PTH119


def _stamp(entry: Entry) -> str:
    """Changes whenever the files may have, and reads none. A pack never changes."""
    state = [entry.pack, entry.folder, *(() if entry.pack else _states(entry.folder))]
    return hashlib.sha256(ascii(state).encode()).hexdigest()[:32]


def _states(folder: str) -> Iterator[object]:
    with os.scandir(folder) as items:
        for item in items:
            if item.is_dir(follow_symlinks=False):
                yield item.name, list(_states(item.path))
            else:
                status = item.stat(follow_symlinks=False)
                yield item.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns
