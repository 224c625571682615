import itertools
import textwrap
from dataclasses import asdict

import typer

from tmax_gym.cli import common
from tmax_gym.cli.common import AllowEnv, AllowHost, Json, Network, NetworkOption, Source, say
from tmax_gym.envs.registration import NAMESPACE


def check(
    source: Source,
    network: NetworkOption = Network.task,
    allow_host: AllowHost = None,
    allow_env: AllowEnv = None,
    as_json: Json = False,
) -> None:
    """Check that each task scores 0 untouched and 1 with its solution. Exits with 0 only then."""
    from tmax_gym.curation.check import Check, check_task

    options = common.env_options(network, allow_host, allow_env)
    found = common.resolve_source(source)
    broken = (Check(path.name, problem=f"TaskError: {why}") for path, why in found.broken.items())
    run = (
        check_task(env_id.removeprefix(NAMESPACE), folder, **options)
        for env_id, folder in found.folders.items()
    )
    checks = []
    for result in itertools.chain(broken, run):
        checks.append(result)
        if not as_json:
            untouched, solved = (
                "-" if r is None else f"{r:g}" for r in (result.untouched, result.solved)
            )
            verdict = "ok" if result.passed else "FAILED"
            say(f"{verdict:7}{result.task_id}  untouched {untouched}  solved {solved}")
            if result.problem:
                say(textwrap.indent(result.problem.rstrip(), " " * 7))
    passed = sum(result.passed for result in checks)
    if as_json:
        common.print_json([asdict(result) for result in checks])
    else:
        say(f"{passed} of {len(checks)} tasks are sound")
    raise typer.Exit(passed < len(checks))
