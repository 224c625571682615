"""What the commands print: text, tables, JSON and complaints."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout

import typer

from tmax_gym.host.progress import printable


def say(text: str) -> None:
    print(printable(text), flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """One line a row, with nothing cut, so that it can be piped."""
    columns = list(map(_padded, zip(header, *rows, strict=True)))
    print("\n".join(map(str.rstrip, map("  ".join, zip(*columns, strict=True)))), flush=True)


def _padded(column: Iterable[object]) -> Iterator[str]:
    """Most columns have few values, so each is cleaned only once."""
    cells = ["" if value is None else str(value) for value in column]
    clean = {cell: printable(" ".join(cell.split())) for cell in set(cells)}
    width = max(map(len, clean.values()))
    return map({cell: text.ljust(width) for cell, text in clean.items()}.__getitem__, cells)


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def ray_on_stderr() -> AbstractContextManager[object]:
    """Ray prints its own news, and the agents', to standard output, which is for the result."""
    return redirect_stdout(sys.stderr)


@contextmanager
def bad_parameters() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise typer.BadParameter(printable(str(error))) from None
