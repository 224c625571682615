"""The options that make a judge, and those that say where it runs."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tmax_gym.cli.options import (
    Address,
    AnyOption,
    Backend,
    BackendOption,
    BaseUrl,
    Concurrency,
    given,
    pairs,
)

if TYPE_CHECKING:
    from tmax_gym.results.judges.agents import Judge


class Kind(StrEnum):
    agent = "agent"
    direct = "direct"


def _judge(
    model: Annotated[str, typer.Option(help="Its name on the server.")],
    base_url: BaseUrl = "",
    kind: Annotated[
        Kind, typer.Option(help="agent inspects in a sandbox. direct only reads the trajectory.")
    ] = Kind.agent,
    skill: Annotated[
        Path | None, typer.Option(help="A text that tells the judge how to work.")
    ] = None,
    style: Annotated[
        str | None, typer.Option(help="How the model gives commands: tool or fenced.")
    ] = None,
    sampling: Annotated[
        list[str] | None, typer.Option(help="As temperature=0. Repeatable.")
    ] = None,
    judge_arg: Annotated[
        list[str] | None, typer.Option(help="As max_steps=20 or max_chars=30000. Repeatable.")
    ] = None,
) -> "Judge":
    from tmax_gym.results.judges import AgentJudge, DirectJudge

    settings = given(sampling=pairs(sampling), skill=skill, style=style) | pairs(judge_arg)
    try:
        return (AgentJudge if kind == Kind.agent else DirectJudge)(model, base_url, **settings)
    except TypeError as error:
        raise ValueError(f"the {kind} judge cannot be made: {error}") from None


def _running(
    concurrency: Concurrency = None,
    address: Address = None,
    backend: BackendOption = Backend.auto,
    option: AnyOption = None,
) -> dict[str, Any]:
    from tmax_gym.envs.options import parse_options

    parse_options(options := given(backend=backend) | pairs(option))
    return options | {"concurrency": concurrency, "pool": {"address": address}}


JudgeOptions = Annotated["Judge", _judge]
RunningOptions = Annotated[dict[str, Any], _running]
