"""Files with a JSON object on each line, whose writer may have been killed."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import UnionType
from typing import Any

import orjson

from tmax_gym.errors import RunError
from tmax_gym.runs.drafts import draft_of

BUFFER_BYTES = 1 << 20
_BAD_LINE = ValueError, LookupError, TypeError, RecursionError
_KINDS: dict[str, type | UnionType] = {"task_id": str, "sample": int, "reward": int | float | None}
_KINDS |= {"outcome": str, "error": str, "attempts": int | None}
_AS_WE_BEGIN = re.compile(rb'\{"task_id": "([\w.-]+)", "sample": \d+, ')


def parse(line: bytes) -> Any:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:  # An action may hold half a surrogate pair, which it refuses.
        return json.loads(line)


def as_line(row: Mapping[str, Any]) -> bytes:
    return json.dumps(row, default=str).encode() + b"\n"


def rows(path: Path, key: str) -> Iterator[tuple[dict[str, Any], int]]:
    """Each with the place at which it ends. A last line that was cut short is passed over."""
    for number, line, end, is_last in _lines(path, 0):
        if row := _row(line, key, is_last, f"line {number} of {path}"):
            yield row, end


def places(path: Path, start: int = 0) -> Iterator[tuple[str, int, int]]:
    """The task id of each record from there on, and where it starts and ends. It is far quicker
    than `rows`, and may overlook damage.
    """
    for _, line, end, is_last in _lines(path, start):
        if not is_last and (head := _AS_WE_BEGIN.match(line)):
            yield head[1].decode(), end - len(line), end
        elif row := _row(line, "sample", is_last, f"{path}, at byte {end - len(line):,},"):
            yield str(row["task_id"]), end - len(line), end


def row_of(line: bytes, place: str) -> dict[str, Any]:
    """Raises RunError unless it is a record."""
    return _row(line, "sample", False, place)


def replace(path: Path, pieces: Iterable[bytes]) -> None:
    with draft_of(path) as draft, draft.open("wb") as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())


def _lines(path: Path, start: int) -> Iterator[tuple[int, bytes, int, bool]]:
    if not path.exists():
        return
    try:
        file = path.open("rb", BUFFER_BYTES)
    except OSError as error:
        raise RunError(f"cannot read the run: {error}") from None
    with file:
        end, line, number = file.seek(start), file.readline(), 1
        while line:
            # What a live writer adds to half a line is not a line of its own.
            following = file.readline() if line.endswith(b"\n") else b""
            end += len(line)
            if not line.isspace():
                yield number, line, end, not following
            line, number = following, number + 1


def _row(line: bytes, key: str, is_last: bool, place: str) -> dict[str, Any]:
    try:
        row: dict[str, Any] = parse(line)
        hash((row["task_id"], row[key]))
    except _BAD_LINE as error:
        if is_last:
            return {}
        raise RunError(f"{place} is damaged: {error!r}") from None
    if key == "sample" and (name := _odd_key(row)):  # No writer that was killed leaves this.
        raise RunError(
            f"{place} is not as tmax-gym writes them: it has the {name} {row[name]!r:.40}"
        )
    return row


def _odd_key(record: dict[str, Any]) -> str | None:
    """Of those that every reader trusts. A reward of NaN would pass for a success."""
    for name, kinds in _KINDS.items():
        if name in record and not isinstance(record[name], kinds):
            return name
    return None if abs(record.get("reward") or 0) < math.inf else "reward"
