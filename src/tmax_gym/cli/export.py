from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tmax_gym.cli.options import Json, Prompts, Style, given
from tmax_gym.cli.printing import bad_parameters, counted, print_json, say
from tmax_gym.cli.submission import Tasks, show_files, show_findings

if TYPE_CHECKING:
    from tmax_gym.results.leaderboard.writing import Written


def export(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...")],
    kind: Annotated[str, typer.Option("--format", "-f", help="sft, rl, harbor or leaderboard.")],
    out: Annotated[
        Path,
        typer.Option(
            "--out", "-o", help="A .jsonl or .parquet file, or for the last two a folder."
        ),
    ],
    benchmarks: Annotated[
        bool, typer.Option("--benchmarks", help="Keep the episodes of benchmark tasks.")
    ] = False,
    leaks: Annotated[
        bool, typer.Option("--leaks", help="Keep the episodes of tasks with a proved leak.")
    ] = False,
    min_reward: Annotated[
        float | None, typer.Option(help="sft: the least that counts as a pass. Default: 1.")
    ] = None,
    interference: Annotated[
        bool, typer.Option("--interference", help="sft: keep episodes that went for the grader.")
    ] = False,
    duplicates: Annotated[bool, typer.Option("--duplicates", help="sft: keep them.")] = False,
    max_per_task: Annotated[int | None, typer.Option(min=1, help="sft: a cap.")] = None,
    shortest: Annotated[
        bool, typer.Option("--shortest", help="sft: the shortest, one a task or up to the cap.")
    ] = False,
    style: Style = None,
    prompts: Prompts = None,
    metadata: Annotated[
        Path | None,
        typer.Option(help="leaderboard: a YAML file with the names of agent and model."),
    ] = None,
    blank_system_prompts: Annotated[
        bool, typer.Option("--blank-system-prompts", help="leaderboard: keep them private.")
    ] = False,
    to_atif: Annotated[
        bool, typer.Option("--to-atif", help="leaderboard: convert trajectories that are chats.")
    ] = False,
    tasks: Tasks = None,
    as_json: Json = False,
) -> None:
    """Make a training file, a Harbor job or a leaderboard submission of runs."""
    from tmax_gym.results import exporting

    options = given(
        min_reward=min_reward,
        interference=interference,
        duplicates=duplicates,
        max_per_task=max_per_task,
        shortest=shortest,
        style=style,
        prompts=prompts,
        metadata=metadata,
        blank_system_prompts=blank_system_prompts,
        to_atif=to_atif,
        tasks=tasks,
    )
    with bad_parameters():
        result = exporting.export(runs, kind, out, benchmarks=benchmarks, leaks=leaks, **options)
    if not isinstance(result, exporting.Exported):
        return print_json({"out": str(out), **asdict(result)}) if as_json else _show(result)
    if as_json:
        print_json({"out": str(out) if result.kept else None, **vars(result)})
    else:
        say(f"{out if result.kept else 'Nothing was written'}: {result}.")
    raise typer.Exit(not result.kept)


def _show(written: "Written") -> None:
    show_files("Left out", (f"{path}: {why}" for path, why in written.left_out.items()))
    show_files("Keys were hidden in", written.keys_hidden_in)
    if written.converted:
        say(f"{written.converted:,} trajectories were converted, and the originals kept.")
    if written.prompts_blanked is not None:
        say(f"{written.prompts_blanked:,} system prompts were blanked.")
    show_files(
        "Their text is still in these, as plain text or as evidence", written.prompts_left_in
    )
    say(f"{written.folder}: wrote {counted(written.trials, 'trial')} in {written.files:,} files.")
    if written.checked:
        show_findings(written.checked)
