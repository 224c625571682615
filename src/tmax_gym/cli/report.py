from pathlib import Path
from typing import Annotated, Any

import typer

from tmax_gym.cli.options import Json
from tmax_gym.cli.printing import bad_parameters, counted, print_json, print_table, say

Row = dict[str, Any]
_MOST_ROWS = 100


def report(
    runs: Annotated[
        list[Path],
        typer.Argument(
            metavar="RUN...", help="Runs or Harbor jobs. Each is compared with the first."
        ),
    ],
    html: Annotated[Path | None, typer.Option(help="Write a page, with the transcripts.")] = None,
    csv: Annotated[Path | None, typer.Option(help="Write a row for each task.")] = None,
    tasks: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="For a Harbor job: its tasks, for their domains."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the score of a run or a Harbor job, and why its episodes failed."""
    from tmax_gym.results import report as reporting
    from tmax_gym.results.report.page import transcripts_folder

    with bad_parameters():
        result = reporting.report(runs, tasks=tasks, html=html, csv=csv)
    if as_json:
        return print_json(result)
    if "reports" in result:
        _print_comparison(result["reports"], result["comparisons"])
    else:
        _print_score(result)
        _print_details(result)
    paths = filter(None, (html, html and transcripts_folder(html), csv))
    if written := [str(path) for path in paths if path.expanduser().exists()]:
        say(f"\nWrote {', '.join(written)}")


def _print_score(found: Row) -> None:
    from tmax_gym.envs.overrides import describe_overrides

    whose = ", ".join(filter(None, (found[name] for name in ("agent", "model", "dataset"))))
    counts = f"{found['passed']:,} of {counted(found['episodes'], 'episode')}"
    counts += f", {counted(found['tasks'], 'task')}"
    chances = ", ".join(f"pass@{k} {value:.1%}" for k, value in found["pass_at_k"].items())
    lines = [
        f"{found['name']}: {whose}",
        f"Accuracy{' so far' * (found['finished'] is False)}: {_score(found)} ({counts})",
        chances,
        f"Mode: {found['mode']}. Overrides: {describe_overrides(found['overrides'])}",
        *(f"- {note}" for note in found["notes"]),
    ]
    say("\n".join(" ".join(line.split()) for line in lines if line))


def _print_comparison(reports: list[Row], comparisons: list[Row]) -> None:
    for each in reports:
        _print_score(each)
        say("")
    by_name = {each["name"]: each for each in comparisons}
    rows = [
        (name, f"{100 * c['difference']:+.1f}{_spread(c)}", c["tasks"], c["better"], c["worse"])
        if (c := by_name.get(name))
        else (name, "-", 0, 0, 0)
        for name in (each["name"] for each in reports[1:])
    ]
    header = f"against {reports[0]['name']}", "points", "shared tasks", "better", "worse"
    print_table(header, rows)


def _print_details(found: Row) -> None:
    counts = {"episodes": "episodes", "passed": "passed", "no reward": "without_reward"}
    for name in ("mode", "domain", "difficulty"):
        rows = [row | {"score": _score(row)} for row in found[f"by_{name}"]]
        _print_rows(rows, {name: "name", "accuracy": "score", "tasks": "tasks", **counts})
    rows = [row | {"error": _last_line(row["first_error"])} for row in found["outcomes"]]
    _print_rows(rows, {"outcome": "outcome", **counts, "first error": "error"})
    commands = found["commands"]
    blind = commands["without_exit_code"]
    say(
        f"\n{commands['failed']:,} of {commands['total']:,} commands failed."
        + f" {blind:,} have no exit code, and go by their output." * bool(blind)
    )
    kinds = {"kind": "kind", "commands": "commands", "in episodes": "episodes"}
    _print_rows(commands["by_kind"], kinds | {"that failed": "failed_episodes"})
    rows = [
        row | {"name": name, "total": None if name.startswith("peak") else row["total"]}
        for name, row in found["usage"].items()
    ]
    _print_rows(rows, {"usage": "name", **{n: n for n in ("median", "mean", "max", "total")}})
    used = {"RAM MB": "peak_ram_mb", "disk MB": "peak_disk_mb", "seconds": "mean_seconds"}
    used |= {"tokens in": "mean_input_tokens", "tokens out": "mean_output_tokens"}
    _print_rows(found["by_task"], {"task": "task_id", **counts, **used})


def _print_rows(rows: list[Row], keys: dict[str, str]) -> None:
    """Without the columns that are empty."""
    keys = {title: key for title, key in keys.items() if {r[key] for r in rows} - {None, ""}}
    if keys:
        say("")
        cells = ([_cell(row[key]) for key in keys.values()] for row in rows[:_MOST_ROWS])
        print_table(list(keys), cells)
    if (more := len(rows) - _MOST_ROWS) > 0:
        say(f"and {more:,} more: --json has them all")


def _cell(value: object) -> object:
    if isinstance(value, int | float):
        return f"{value:,.{0 if isinstance(value, int) or value >= 100 else 1}f}"
    return "-" if value is None else value


def _score(row: Row) -> str:
    return "-" if row["accuracy"] is None else f"{row['accuracy']:.1%}{_spread(row)}"


def _spread(row: Row) -> str:
    return "" if row["ci95"] is None else f" ± {100 * row['ci95']:.1f}"


def _last_line(error: str) -> str:
    return error.strip().rpartition("\n")[2][:100]
