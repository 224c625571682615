import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

from tmax_gym.cli.groups import with_groups
from tmax_gym.cli.options import (
    SOURCE_HELP,
    Address,
    AnyOption,
    Concurrency,
    EnvOptions,
    Json,
    Prompts,
    Style,
    Where,
    given,
    pairs,
)
from tmax_gym.cli.printing import bad_parameters, print_json, ray_on_stderr, say

_MOST_CAUSES = 10


def _agent_args(
    agent_arg: Annotated[
        list[str] | None, typer.Option(help="NAME=VALUE for your agent. Repeatable.")
    ] = None,
    commands: Annotated[
        Path | None, typer.Option(help="For replay: a command on each line, or a .json file.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="For llm: its name on the server.")] = None,
    base_url: Annotated[
        str | None, typer.Option(help="For llm, as http://host:8000/v1. The key: OPENAI_API_KEY.")
    ] = None,
    style: Style = None,
    prompts: Prompts = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="For llm.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="For llm: in one reply.")] = None,
    sampling: Annotated[
        list[str] | None, typer.Option(help="For llm: any more, as top_p=0.95. Repeatable.")
    ] = None,
) -> dict[str, Any]:
    from tmax_gym.rollout.agents import read_commands

    settings = given(temperature=temperature, max_tokens=max_tokens) | pairs(sampling)
    return pairs(agent_arg) | given(
        commands=commands and read_commands(commands),
        model=model,
        base_url=base_url,
        style=style,
        prompts=prompts,
        sampling=settings or None,
    )


@with_groups
def rollout(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help=SOURCE_HELP)],
    out: Annotated[Path, typer.Option("--out", "-o", help="The run folder, new or to resume.")],
    agent: Annotated[
        str, typer.Option(help="llm, oracle, nop, replay, module:name or file.py:name.")
    ],
    samples: Annotated[int, typer.Option("--samples", "-k", min=1, help="For each task.")] = 1,
    *,
    agent_args: Annotated[dict[str, Any], _agent_args],
    benchmark: Annotated[
        bool | None,
        typer.Option(help="The task's own limits, wall time, no packing. Default: for benchmarks."),
    ] = None,
    where: Where = None,
    skip_settled: Annotated[
        list[Path] | None,
        typer.Option(metavar="RUN", help="Leave out tasks that always or never passed there."),
    ] = None,
    concurrency: Concurrency = None,
    retries: Annotated[int, typer.Option(min=0, help="For an episode that is lost.")] = 5,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Play those again that have no reward.")
    ] = False,
    address: Address = None,
    gpu_nodes: Annotated[bool, typer.Option(help="Also use nodes that have a GPU.")] = True,
    resource: Annotated[str | None, typer.Option(help="Only nodes with this Ray resource.")] = None,
    memory_mb: Annotated[
        int | None, typer.Option(min=1, help="Memory for sandboxes, on each node.")
    ] = None,
    options: EnvOptions,
    option: AnyOption = None,
    as_json: Json = False,
) -> None:
    """Play tasks on a Ray pool, into a run folder. The same command resumes it."""
    from tmax_gym.envs.options import parse_options
    from tmax_gym.envs.overrides import describe_overrides
    from tmax_gym.results.rates import unsettled
    from tmax_gym.rollout.collecting import collect

    if benchmark is not None:
        options["benchmark_mode"] = benchmark
    pool = {"address": address, "gpu_nodes": gpu_nodes, "resource": resource}
    with bad_parameters(), ray_on_stderr():
        parse_options(options := options | pairs(option))
        summary = collect(
            sources[0] if len(sources) == 1 else sources,
            agent,
            samples,
            out=out,
            pool=pool | {"memory_mb": memory_mb, "retries": retries},
            where=[*(where or ()), *unsettled(skip_settled or ())],
            agent_args=agent_args,
            concurrency=concurrency,
            retry_failed=retry_failed,
            **options,
        )
    if as_json:
        print_json({"out": str(out), **vars(summary)})
    else:
        for task_id, cause in list(summary.failed_tasks.items())[:_MOST_CAUSES]:
            how = "was set aside" if task_id in summary.set_aside else "has failed"
            say(f"{task_id} {how}:\n{textwrap.indent(cause.rstrip(), '  ')}")
        if (more := len(summary.failed_tasks) - _MOST_CAUSES) > 0:
            say(f"{more:,} more tasks have failed: --json lists them")
        say(f"Outcomes: {', '.join(f'{n:,} {how}' for how, n in summary.outcomes.most_common())}")
        if summary.mode != "training":
            say(f"Mode: {summary.mode}. Overrides: {describe_overrides(summary.overrides)}")
        say(f"{out}: {summary}")
    raise typer.Exit(not summary.scored)
