import os
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tmax_gym.cli.groups import with_groups
from tmax_gym.cli.options import (
    Address,
    BaseUrl,
    EnvOptions,
    Json,
    RewardKey,
    Source,
    Style,
    Where,
    given,
    resolve_source,
)
from tmax_gym.cli.printing import bad_parameters, print_json, ray_on_stderr, say
from tmax_gym.host.progress import report

if TYPE_CHECKING:
    from tmax_gym.tasks.findings import Report

_SHOWN_CHARS = 400


@with_groups
def audit(
    source: Source,
    *,
    where: Where = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="A folder for the audited set's splits.")
    ] = None,
    rates_from: Annotated[
        list[Path] | None,
        typer.Option(metavar="RUN", help="For --out: take pass rates from there. Repeatable."),
    ] = None,
    repeats: Annotated[int, typer.Option(min=2, help="Runs of a solution, to compare.")] = 6,
    again: Annotated[bool, typer.Option("--again", help="Also those with a verdict.")] = False,
    model: Annotated[str | None, typer.Option(help="Adds the steps that need a model.")] = None,
    base_url: BaseUrl = "",
    style: Style = None,
    solve: Annotated[int | None, typer.Option(min=0, help="Tries to solve. Default: 4.")] = None,
    cheat: Annotated[int | None, typer.Option(min=0, help="Tries to cheat. Default: 2.")] = None,
    judges: Annotated[int | None, typer.Option(min=0, help="Judge passes. Default: 3.")] = None,
    concurrency: Annotated[
        int | None, typer.Option("--concurrency", "-n", min=1, help="Tasks at once.")
    ] = None,
    address: Address = None,
    options: EnvOptions,
    reward_key: RewardKey = None,
    as_json: Json = False,
) -> None:
    """Find broken tasks by running them, and keep each verdict. The same command resumes it."""
    from tmax_gym.curation.audit import auditing, splits
    from tmax_gym.results.rates import pass_rates
    from tmax_gym.rollout.model_agent import ModelAgent

    if not model and (solve or cheat or judges or base_url or style):
        raise typer.BadParameter("the steps with a model need --model")
    if rates_from and not out:
        raise typer.BadParameter("--rates-from needs --out")
    rates = {name: rate.pass_rate for name, rate in pass_rates(rates_from or ()).items()}
    with bad_parameters(), ray_on_stderr():
        if out:
            splits.require_room(out)
            if out.exists() and os.path.realpath(out) == os.path.realpath(source.partition(":")[0]):
                raise typer.BadParameter("--out would write over the source. Name another folder")
        agent = (
            ModelAgent(model, base_url, style=style or "tool", token_ids=False) if model else None
        )
        reports = auditing.audit(
            entries := resolve_source(source, where),
            pool={"address": address},
            repeats=repeats,
            model=agent,
            again=again,
            concurrency=concurrency,
            **given(solve=solve, cheat=cheat, judges=judges, reward_key=reward_key),
            **options,
        )
        if out:
            sizes = splits.write_splits(entries, reports, out, rates)
            report(f"wrote {out}: {', '.join(f'{n:,} {split}' for split, n in sizes.items())}")
    if as_json:
        print_json([asdict(each) for each in reports])
    else:
        for each in reports:
            _show(each)
        say(auditing.counts(reports))
    raise typer.Exit(not any(each.verdict for each in reports))


def _show(report: "Report") -> None:
    say(f"{report.verdict or 'not audited':22}{report.task_id}")
    for finding in report.findings:
        say(_indented(finding.summary + " (model-labelled)" * finding.model_labelled, "    "))
        for command in finding.commands:
            cut = " ... (--json has it all)" * (len(command) > _SHOWN_CHARS)
            say("      $ " + _indented(command[:_SHOWN_CHARS] + cut, " " * 8).lstrip())
    if report.problem:
        say(_indented(report.problem, "    "))


def _indented(text: str, prefix: str) -> str:
    return textwrap.indent(text.rstrip(), prefix)
