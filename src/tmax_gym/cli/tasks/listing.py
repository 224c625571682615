"""The commands that show tasks."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from tmax_gym.cli.options import SOURCE_HELP, Json, Where, resolve_source
from tmax_gym.cli.printing import bad_parameters, print_json, print_table, say
from tmax_gym.host.progress import report
from tmax_gym.tasks import catalogue, filters, verdicts
from tmax_gym.tasks.entries import Entry

SourceOrCatalogue = Annotated[
    str | None, typer.Argument(help=f"{SOURCE_HELP} Default: the catalogue.")
]
_USUAL_COLUMNS = "tb_domain", "domain", "category", "difficulty", "verdict"
_MOST_UNASKED_VERDICTS = 1000  # Each takes a look at all the files of its task.


def list_tasks(
    source: SourceOrCatalogue = None,
    where: Where = None,
    column: Annotated[
        list[str] | None, typer.Option("--column", "-c", help="A column to show. Repeatable.")
    ] = None,
    broken: Annotated[
        bool, typer.Option("--broken", help="List the broken ones, and why.")
    ] = False,
    as_json: Json = False,
) -> None:
    """List the catalogue's tasks, or a source's without adding them."""
    with bad_parameters():
        has_verdicts = (
            as_json or source is not None or filters.asks_for_verdicts(where, column or ())
        )
    found = _find(source, where, has_verdicts)
    listed = [entry for entry in found if bool(entry.problem) == broken]
    if not broken and len(found) > len(listed):
        report(f"{len(found) - len(listed):,} more are broken: --broken lists them")
    if as_json:
        return print_json([as_row(entry) for entry in listed])
    if not listed:
        return report("no task was found. `tmax-gym tasks add SOURCE` adds some")
    if broken:
        return print_table(("task_id", "problem"), ((entry.id, entry.problem) for entry in listed))
    unknown = set[str]()
    if not (has_verdicts or column):
        if len(listed) <= _MOST_UNASKED_VERDICTS:
            listed = verdicts.with_verdicts(listed)
        elif verdicts.path().exists():
            unknown.add("verdict")
            report("so long a list has verdicts only with `-c verdict`")
    with bad_parameters():
        named = [filters.find_column(listed, name) for name in column or ()]
    known = set[str]().union(*(entry.metadata for entry in listed)) - unknown
    usual = [*filter(known.__contains__, _USUAL_COLUMNS), "benchmark", "task_set"]
    header = list(dict.fromkeys(["task_id", *(named or usual)]))
    return print_table(header, (list(map(entry.columns.get, header)) for entry in listed))


def show(source: SourceOrCatalogue = None, where: Where = None, as_json: Json = False) -> None:
    """Show every column and the instruction of a task, or of each that matches."""
    from tmax_gym.envs.registration import sound_tasks
    from tmax_gym.tasks.harbor import read_instruction
    from tmax_gym.tasks.packs import unpacked

    if source in (None, "catalogue") and not where:
        raise typer.BadParameter("name a task, or pass --where")
    shown = []
    for entry in sound_tasks(_find(source, where)):
        columns = as_row(entry) | {"folder": str(folder := unpacked(entry))}
        instruction = read_instruction(folder)
        if as_json:
            shown.append(columns | {"instruction": instruction})
        else:
            print_table(("column", "value"), columns.items())
            say(f"\n{instruction.rstrip()}\n")
    if as_json:
        is_one = not where and len(shown) == 1
        print_json(shown[0] if is_one else shown)


def peaks(
    source: Annotated[str | None, typer.Argument(help="Only this source's tasks.")] = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="A parquet file to write.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the most memory and disk that each task has used on a pool that was started here."""
    from tmax_gym.rollout import peaks

    known = peaks.load(peaks.default_path())
    keys = [(e.task_set, e.id) for e in resolve_source(source)] if source else known
    rows = [{"task_id": key[1], **known[key], "task_set": key[0]} for key in keys if key in known]
    if out:
        peaks.export(rows, out)
    if as_json:
        print_json(rows)
    elif out or not rows:
        say(
            f"wrote the peaks of {len(rows):,} tasks to {out}"
            if out
            else "no task has been measured"
        )
    else:
        print_table(list(rows[0]), (list(row.values()) for row in rows))


def sources(as_json: Json = False) -> None:
    """List the catalogue's sources, and the data sets that have a short name."""
    from tmax_gym.tasks.sources.address import SHORT_NAMES, parse_address

    names = {str(parse_address(name)): name for name in SHORT_NAMES}
    counts = Counter((entry.task_set, entry.revision) for entry in catalogue.entries())
    absent = names.keys() - {task_set for task_set, _ in counts}
    counts.update({(task_set, ""): 0 for task_set in names if task_set in absent})
    header = "task_set", "short_name", "tasks", "revision"
    rows = [(each, names.get(each, ""), n, revision) for (each, revision), n in counts.items()]
    if as_json:
        print_json([dict(zip(header, row, strict=True)) for row in rows])
    else:
        print_table(header, rows)


def _find(source: str | None, where: list[str] | None, with_verdicts: bool = True) -> list[Entry]:
    """The catalogue is read without Gymnasium, which takes as long to import."""
    if source is not None:
        return resolve_source(source, where)
    entries = catalogue.entries()
    with bad_parameters():
        return filters.matching(
            verdicts.with_verdicts(entries) if with_verdicts else entries, where
        )


def as_row(entry: Entry) -> dict[str, object]:
    return entry.columns | ({"problem": entry.problem} if entry.problem else {})
