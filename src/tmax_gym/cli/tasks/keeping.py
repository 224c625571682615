"""The commands that change the catalogue."""

import os
from contextlib import suppress
from typing import Annotated

import typer

from tmax_gym.cli.options import Json, Source, Where
from tmax_gym.cli.printing import bad_parameters, print_json, say
from tmax_gym.cli.tasks.listing import as_row
from tmax_gym.errors import TaskError
from tmax_gym.tasks import catalogue, filters
from tmax_gym.tasks.entries import NAMESPACE, Entry
from tmax_gym.tasks.verdicts import with_verdicts


def add(
    source: Source,
    where: Where = None,
    prefix: Annotated[str, typer.Option(help="Put this before each id.")] = "",
    benchmark: Annotated[
        bool | None,
        typer.Option(help="Mark them as a benchmark's tasks or not, whatever they hold."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Make a source's tasks known to gym.make in every process. Run it again to update them."""
    from tmax_gym.envs.registration import add_tasks

    with bad_parameters():
        found = add_tasks(source, where, prefix, benchmark)
    added = [entry for entry in found if not entry.problem]
    if as_json:
        print_json(
            {
                "task_set": added[0].task_set,
                "revision": added[0].revision,
                "added": [entry.id for entry in added],
                "broken": [as_row(entry) for entry in found if entry.problem],
            }
        )
        return
    revision = f" at {added[0].revision}" * bool(added[0].revision)
    say(f"added {len(added):,} tasks from {added[0].task_set}{revision}")
    counts = {
        "broken, and left out": len(found) - len(added),
        "marked as a benchmark's": sum(entry.benchmark for entry in added),
        "not supported": sum(bool(entry.unsupported) for entry in added),
    }
    for what, count in counts.items():
        if count:
            say(f"  {count:,} {what}")
    say(f'  try: gym.make("{NAMESPACE}{added[0].id}")')


def remove(
    names: Annotated[list[str] | None, typer.Argument(help="Task ids, or sources.")] = None,
    where: Where = None,
    everything: Annotated[bool, typer.Option("--all", help="Every task.")] = False,
    as_json: Json = False,
) -> None:
    """Take tasks out of the catalogue. `prune` then frees the disk."""
    if bool(names or where) == everything:
        raise typer.BadParameter("name tasks or sources, or pass --where, or else pass --all")
    entries = with_verdicts(catalogue.entries())
    named = {entry.id for name in names or () for entry in _called(name, entries)}
    with bad_parameters():
        chosen = [e.id for e in filters.matching(entries, where) if not names or e.id in named]
    catalogue.remove(chosen)
    if as_json:
        print_json(chosen)
    else:
        say(f"removed {len(chosen):,} of {len(entries):,} tasks")


def prune(as_json: Json = False) -> None:
    """Delete our copies of sources that are not in the catalogue. Stop runs that use them first."""
    freed = round(catalogue.prune() / 2**20, 1)
    if as_json:
        print_json({"freed_mb": freed})
    else:
        say(f"freed {freed:,} MB")


def _called(name: str, entries: list[Entry]) -> list[Entry]:
    """A folder that was added may be gone by now."""
    from tmax_gym.tasks.sources.address import parse_address

    if by_id := [entry for entry in entries if entry.id == name.removeprefix(NAMESPACE)]:
        return by_id
    spellings = {name, os.path.realpath(name)}
    with suppress(TaskError):
        spellings.add(str(parse_address(name)))
    if not (found := [entry for entry in entries if entry.task_set in spellings]):
        raise TaskError(f"nothing was removed: the catalogue has no task or source {name}")
    return found
