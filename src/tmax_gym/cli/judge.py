from dataclasses import asdict, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tmax_gym.cli.groups import with_groups
from tmax_gym.cli.judge_options import JudgeOptions, RunningOptions
from tmax_gym.cli.options import Json, Where, given
from tmax_gym.cli.printing import bad_parameters, print_json, print_table, ray_on_stderr, say

if TYPE_CHECKING:
    from tmax_gym.results.judges.metrics import Scores

app = typer.Typer(help="Judges, which say whether an episode has passed.", no_args_is_help=True)


class Split(StrEnum):
    evaluation = "evaluation"
    evolution = "evolution"
    all = "all"


Cases = Annotated[str, typer.Argument(help="A folder of cases, skilltv-bench, or any source.")]
JudgedRun = Annotated[Path, typer.Argument(metavar="RUN", help="A run on cases.")]
MovedCases = Annotated[str | None, typer.Option(help="Where its cases are, if they have moved.")]
Out = Annotated[Path, typer.Option("--out", "-o", help="A folder, new or to resume.")]
_FIGURES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "fail_recall": "recall of fails",
    "pass_precision": "precision of passes",
    "gate": "gate score",
}


@app.command("cases")
@with_groups
def make(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...")],
    out: Annotated[Path, typer.Option("--out", "-o", help="A new folder.")],
    *,
    evaluation_share: Annotated[
        float, typer.Option(min=0, max=1, help="Of the source tasks. The rest is for evolution.")
    ] = 0.3,
    seed: Annotated[int, typer.Option(help="Of the split.")] = 0,
    image: Annotated[
        str | None, typer.Option(help="For a judge to work in. Default: the starter image.")
    ] = None,
    replay: Annotated[bool, typer.Option(help="Play each episode again, for its files.")] = True,
    tasks: Annotated[str | None, typer.Option(help="The runs' tasks, if they have moved.")] = None,
    running: RunningOptions,
    as_json: Json = False,
) -> None:
    """Make a case of each episode, with its verifier's result as the hidden label."""
    from tmax_gym.results.judges import make_cases

    with bad_parameters(), ray_on_stderr():
        made = make_cases(
            runs,
            out,
            evaluation_share=evaluation_share,
            seed=seed,
            replay=replay,
            tasks=tasks,
            **given(image=image),
            **running,
        )
    if as_json:
        print_json({"out": str(out), **vars(made)})
    else:
        say(f"{out}: {made}.")


@app.command()
@with_groups
def run(
    cases: Cases,
    out: Out,
    *,
    judge: JudgeOptions,
    split: Annotated[Split, typer.Option(help="Which cases to judge.")] = Split.evaluation,
    where: Where = None,
    samples: Annotated[int, typer.Option("--samples", "-k", min=1, help="For each case.")] = 1,
    running: RunningOptions,
    as_json: Json = False,
) -> None:
    """Let a model judge cases, and score it. The same command resumes, and retries faults."""
    from tmax_gym.results import judges

    with bad_parameters(), ray_on_stderr():
        judgments = judges.judge_cases(
            cases, judge, out=out, split=split, where=where, samples=samples, **running
        )
    _show(judges.score(judgments), as_json)


@app.command()
def score(folder: JudgedRun, cases: MovedCases = None, as_json: Json = False) -> None:
    """Accuracy, balanced accuracy and the confusion matrix of any agent's run on cases."""
    from tmax_gym.results import judges

    with bad_parameters():
        _show(judges.score(judges.read_judgments(folder, cases)), as_json)


@app.command("best-of-n")
def best_of_n(
    folder: JudgedRun,
    plot: Annotated[Path | None, typer.Option(help="A .png, .svg or .pdf file to write.")] = None,
    max_n: Annotated[
        int | None, typer.Option(min=1, help="Default: as many as half of the tasks have.")
    ] = None,
    cases: MovedCases = None,
    as_json: Json = False,
) -> None:
    """How often the judge's pick of n rollouts passes, beside a random and a perfect pick."""
    from tmax_gym.results import judges

    with bad_parameters():
        selection = judges.best_of_n(judges.read_judgments(folder, cases), max_n)
        if plot:
            selection.plot(plot)
    if as_json:
        return print_json(vars(selection))
    names = "judge", "random", "perfect"
    rows = ([row["n"], *(_percent(row[name]) for name in names)] for row in selection.curve)
    print_table(["n", *names], rows)
    say(
        f"\nTasks: {selection.tasks:,}. Left out, with too few rollouts: "
        f"{selection.tasks_with_too_few:,}. Without a verdict: {selection.without_verdict:,}. "
        f"Left out for a fault: {selection.faults:,}."
    )


@app.command()
@with_groups
def evolve(
    cases: Cases,
    out: Out,
    *,
    judge: JudgeOptions,
    rounds: Annotated[int, typer.Option(min=1, help="Each tries one revision.")] = 3,
    batch_size: Annotated[int, typer.Option(min=1, help="Cases to find errors in.")] = 48,
    gate_size: Annotated[int, typer.Option(min=1, help="Cases to test a revision on.")] = 100,
    reviser: Annotated[
        str | None, typer.Option(help="Another model on that server, to revise the skill.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the gate and the batches.")] = 0,
    where: Where = None,
    running: RunningOptions,
    as_json: Json = False,
) -> None:
    """Revise a skill from the judge's errors on the evolution split, behind a gate."""
    from tmax_gym.results.judges.evolution import SKILL_FILE, evolve_skill

    with bad_parameters(), ray_on_stderr():
        history = evolve_skill(
            cases,
            judge,
            out=out,
            rounds=rounds,
            batch_size=batch_size,
            gate_size=gate_size,
            reviser=replace(judge.endpoint, model=reviser, sampling={}) if reviser else None,
            seed=seed,
            where=where,
            **running,
        )
    if as_json:
        return print_json({"skill": out / SKILL_FILE, "rounds": list(map(asdict, history))})
    names = "gate", "balanced_accuracy"
    rows = (
        [
            r.number,
            r.errors,
            *(_percent(getattr(r.scores, name, None)) for name in names),
            r.kept,
            r.reason,
        ]
        for r in history
    )
    print_table(["round", "errors", *map(_FIGURES.__getitem__, names), "kept", "why"], rows)
    say(f"\nThe best skill is {out / SKILL_FILE}.")


def _show(scores: "Scores", as_json: bool) -> None:
    if as_json:
        print_json(asdict(scores))
    else:
        both = scores, scores.always_fail
        rows = (
            [text, *(_percent(getattr(f, name)) for f in both)] for name, text in _FIGURES.items()
        )
        print_table([f"{scores.judged:,} judged", "judge", "always fail"], rows)
        say("")
        counts = ([label, *row.values()] for label, row in scores.confusion.items())
        print_table(["label", "said pass", "said fail", "no verdict"], counts)
        if scores.faults:
            say(f"\nLeft out for a fault: {scores.faults:,}. The first is {scores.first_fault}")
    raise typer.Exit(not scores.judged)


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
