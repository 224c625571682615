"""The commands. Each imports what it needs when it runs, so that --help is quick."""

import gc
import io
import sys
import warnings

import typer

from tmax_gym.cli import (
    audit,
    bench,
    check,
    demo,
    doctor,
    export,
    gold,
    images,
    judge,
    play,
    report,
    rollout,
    submission,
    tasks,
)
from tmax_gym.errors import TmaxGymError
from tmax_gym.host import progress

app = typer.Typer(
    help="Gymnasium environments for training terminal agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    doctor.doctor,
    play.play,
    check.check,
    audit.audit,
    gold.gold,
    rollout.rollout,
    export.export,
    report.report,
    bench.bench,
):
    app.command()(command)
app.add_typer(tasks.app, name="tasks")
app.add_typer(images.app, name="images")
app.add_typer(judge.app, name="judge")
app.add_typer(submission.app, name="submission")


def main() -> None:
    gc.set_threshold(100_000)  # By default it takes a fifth of the time of a long listing.
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a ±, or a task's letters.
        sys.stdout.reconfigure(errors="replace")
    warnings.showwarning = lambda message, *_, **__: progress.report(f"warning: {message}")
    try:
        app()
    except (TmaxGymError, OSError) as error:  # Such as a full disk, or another user's home.
        progress.report(f"error: {error}")
        sys.exit(1)
