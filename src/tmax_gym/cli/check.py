import textwrap
from dataclasses import asdict
from typing import Annotated

import typer

from tmax_gym.cli.groups import with_groups
from tmax_gym.cli.options import EnvOptions, Json, RewardKey, Source, Where, given, resolve_source
from tmax_gym.cli.printing import print_json, say
from tmax_gym.errors import TaskError


@with_groups
def check(
    source: Source,
    *,
    where: Where = None,
    concurrency: Annotated[
        int | None, typer.Option("--concurrency", "-n", min=1, help="Default: 1 for each CPU.")
    ] = None,
    options: EnvOptions,
    reward_key: RewardKey = None,
    as_json: Json = False,
) -> None:
    """Check that each task scores 0 untouched and 1 with its solution. Exits with 0 only then."""
    from tmax_gym.curation.check import check_tasks

    options |= given(reward_key=reward_key)
    if not (found := resolve_source(source, where)):
        raise TaskError(f"no task was found in {source}")
    checks = []
    for result in check_tasks(found, concurrency, **options):
        checks.append(result)
        if not as_json:
            untouched, solved = (
                "-" if r is None else f"{r:g}" for r in (result.untouched, result.solved)
            )
            verdict = "ok" if result.passed else "FAILED"
            solved += " by gold" * result.gold
            say(f"{verdict:7}{result.task_id}  untouched {untouched}  solved {solved}")
            if result.problem:
                say(textwrap.indent(result.problem.rstrip(), " " * 7))
    passed = sum(result.passed for result in checks)
    if as_json:
        print_json([asdict(result) for result in checks])
    else:
        say(f"{passed} of {len(checks)} tasks are sound")
    raise typer.Exit(passed < len(checks))
