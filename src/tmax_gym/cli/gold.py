import sys
import textwrap
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tmax_gym.cli.groups import with_groups
from tmax_gym.cli.options import Backend, Json, Network, Permissions, given
from tmax_gym.cli.printing import bad_parameters, counted, print_json, ray_on_stderr, say
from tmax_gym.host.progress import printable

if TYPE_CHECKING:
    from tmax_gym.curation.gold import Gold


class Kind(StrEnum):
    static = "static"
    procedural = "procedural"


@with_groups
def gold(
    run: Annotated[Path, typer.Argument(help="A run with passing episodes.")],
    source: Annotated[
        list[str] | None, typer.Option(help="Where its tasks are, if they have moved. Repeatable.")
    ] = None,
    kind: Annotated[
        Kind | None, typer.Option(help="Default: static where that passes, else procedural.")
    ] = None,
    again: Annotated[bool, typer.Option("--again", help="Also for tasks that have gold.")] = False,
    override: Annotated[
        bool, typer.Option("--override", help="Use it even where a task has its own solution.")
    ] = False,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="Copy the tasks here, each with solution/.")
    ] = None,
    in_place: Annotated[
        bool, typer.Option("--in-place", help="Write solution/ into each task that has none.")
    ] = False,
    max_trials: Annotated[
        int, typer.Option(min=0, help="Sandboxes to spend on dropping an episode's commands.")
    ] = 64,
    pause: Annotated[
        float, typer.Option(help="Seconds after each step, if an episode fails at full speed.")
    ] = 3,
    concurrency: Annotated[
        int | None, typer.Option("--concurrency", "-n", min=1, help="Default: 2 for each CPU.")
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(help="A Ray cluster to work on, such as auto. Else no Ray is used."),
    ] = None,
    backend: Annotated[Backend | None, typer.Option(help="Default: as in the run.")] = None,
    network: Annotated[Network | None, typer.Option(help="Default: as in the run.")] = None,
    *,
    permissions: Permissions,
    as_json: Json = False,
) -> None:
    """Turn a run's passing episodes into proved solutions, for the oracle agent and `check`."""
    from tmax_gym.curation.gold import make_gold

    progress = sys.stderr if as_json else sys.stdout

    def show(result: "Gold") -> None:
        if result.passing:
            print(printable(_describe(result)), file=progress, flush=True)

    with bad_parameters(), ray_on_stderr():
        results = make_gold(
            run,
            source=source or None,
            kind=kind.value if kind else None,
            again=again,
            override=override,
            out=out,
            in_place=in_place,
            max_trials=max_trials,
            pause=pause,
            concurrency=concurrency,
            pool={"address": address} if address else None,
            on_result=show,
            **given(backend=backend, network=network),
            **permissions,
        )
    made = [result for result in results if result.gold_type != "none"]
    failed = sum(result.machine_failed for result in results)
    if as_json:
        print_json(list(map(asdict, results)))
    else:
        passing = sum(result.passing > 0 for result in results)
        say(f"{len(made):,} of the {passing:,} tasks with a passing episode have gold")
        if own := sum(not result.in_use for result in made):
            say(f"{own:,} of them keep to their own solution. --override changes that")
        if failed:
            say(f"the machine failed at {failed:,}. The same command tries those again")
    raise typer.Exit(failed > 0 or not made or any(result.problem for result in made))


def _describe(result: "Gold") -> str:
    line = f"{result.gold_type:12}{result.task_id}"
    if result.gold_type != "none":
        unit = "path" if result.gold_type == "static" else "command"
        line += f"  {counted(result.size, unit)} of sample {result.sample}"
        line += ", made earlier" * (not result.is_new)
    return "\n".join(filter(None, [line, textwrap.indent(result.problem.rstrip(), " " * 12)]))
