"""Writes rows to a JSONL or parquet file as they come. The file appears only once it is whole."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson

from tmax_gym.errors import RunError
from tmax_gym.runs.drafts import draft_of

Row = dict[str, Any]
_ROW_GROUP_BYTES = 4 << 20


@contextmanager
def writing(path: Path, schema: Callable[[], Any]) -> Iterator[Callable[[Row], None]]:
    """`schema` gives parquet's. With no row, or after an error, an earlier file stays."""
    ending = path.suffix.lower()
    if ending not in (".jsonl", ".json", ".parquet"):
        raise ValueError(f"the name of the file must end in .jsonl or .parquet, not {path.name!r}")
    count = 0
    try:
        if path.is_dir():
            raise IsADirectoryError("it is a folder")
        with draft_of(path) as draft:
            with _parquet(draft, schema()) if ending == ".parquet" else _jsonl(draft) as write:

                def add(row: Row) -> None:
                    nonlocal count
                    write(row)
                    count += 1

                yield add
            if not count:
                draft.unlink()
    except OSError as error:
        raise RunError(f"cannot write {path}: {error}") from None


@contextmanager
def _jsonl(path: Path) -> Iterator[Callable[[Row], object]]:
    with path.open("wb") as file:
        yield lambda row: file.write(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE))


@contextmanager
def _parquet(path: Path, schema: Any) -> Iterator[Callable[[Row], object]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    # Messages differ in their keys. As structs, each would get the others' keys as nulls.
    of_json = [field.name for field in schema if field.type == pa.list_(pa.json_())]
    plain = pa.schema(
        f.with_type(pa.list_(pa.string())) if f.name in of_json else f for f in schema
    )
    rows: list[Mapping[str, Any]] = []
    size = 0

    def flush() -> None:
        nonlocal size
        if rows:
            try:
                table = pa.Table.from_pylist(rows, plain).cast(schema)
            except (ValueError, TypeError, OverflowError) as error:
                raise RunError(f"a record is not as tmax-gym writes them: {error}") from None
            writer.write_table(table)
        rows.clear()
        size = 0

    def add(row: Row) -> None:
        nonlocal size
        size += len(orjson.dumps(row))
        rows.append(row | {name: list(map(orjson.dumps, row[name])) for name in of_json})
        if size > _ROW_GROUP_BYTES:
            flush()

    # Dictionaries and statistics of ids and log-probs take long, and help nobody.
    with pq.ParquetWriter(path, schema, use_dictionary=False, write_statistics=False) as writer:
        yield add
        flush()
