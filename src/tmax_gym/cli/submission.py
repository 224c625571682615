from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tmax_gym.cli.options import Json, given
from tmax_gym.cli.printing import counted, print_json, say

if TYPE_CHECKING:
    from tmax_gym.results.leaderboard.checking import Checked

app = typer.Typer(
    help="Check a leaderboard submission, and upload it.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
Folder = Annotated[
    Path, typer.Argument(help="A submission, or the folder that export wrote it to.")
]
Tasks = Annotated[
    int | None,
    typer.Option(min=1, help="How many tasks the leaderboard's benchmark has. Default: 89."),
]
_MOST_FILES = 5


@app.command()
def check(folder: Folder, tasks: Tasks = None, as_json: Json = False) -> None:
    """List every rule that it breaks, with the file and the fix."""
    from tmax_gym.results.leaderboard.checking import check_submission

    checked = check_submission(folder, **given(tasks=tasks))
    if as_json:
        print_json({"ok": checked.ok, **asdict(checked)})
    else:
        show_findings(checked)
    raise typer.Exit(not checked.ok)


@app.command()
def upload(
    folder: Folder,
    repo: Annotated[
        str | None, typer.Option(help="A data set on the hub. Default: the leaderboard's.")
    ] = None,
    pull_request: Annotated[
        int | None, typer.Option(min=1, help="Go on with this one, and open no other.")
    ] = None,
    tasks: Tasks = None,
    force: Annotated[
        bool, typer.Option("--force", help="Although rules are broken. It never sends a key.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Publish it as a pull request on the Hugging Face Hub, and compare what has arrived."""
    from tmax_gym.results.leaderboard.upload import upload_submission

    options = given(repo=repo, pull_request=pull_request, tasks=tasks)
    result = upload_submission(folder, force=force, **options)
    if as_json:
        print_json({"ok": result.ok, **asdict(result)})
    elif not result.url:
        show_findings(result.checked)
        say("Nothing was uploaded.")
    elif result.ok:
        say(f"{result.url} is open. All {result.files:,} files have arrived.")
    else:
        show_files("Missing there, as when the repository's .gitignore names them", result.missing)
        show_files("Different there", result.different)
        show_files("There, and not here", result.extra)
        say(f"{result.url} does not match the folder, so it was not marked as ready.")
        say(f"Mend that, and repeat this with --pull-request {result.number}.")
    raise typer.Exit(not result.ok)


def show_findings(checked: "Checked") -> None:
    rules: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for each in checked.findings:
        rules[each.rule, each.fix][each.problem].append(each.file)
    for (rule, fix), problems in rules.items():
        for problem, paths in problems.items():
            show_files(f"{rule}: {problem}", paths)
        say(f"  Fix: {fix}\n")
    size = f"{counted(checked.trials, 'trial')} of {counted(checked.tasks, 'task')}"
    broken = f"It breaks these rules: {', '.join(rule for rule, _ in rules)}"
    say(f"{checked.folder} has {size}. {broken if rules else 'It breaks no rule'}.")


def show_files(title: str, paths: Iterable[str]) -> None:
    """A name from a job cannot begin a line of its own."""
    if names := [" ".join(path.splitlines()) for path in paths]:
        rest = len(names) - _MOST_FILES
        more = [f"and {rest:,} more, which --json lists"] * (rest > 0)
        say("\n    ".join([" ".join(title.splitlines()), *names[:_MOST_FILES], *more]))
