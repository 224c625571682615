"""The arguments and options that several commands take."""

import json
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tmax_gym.cli.groups import with_groups
from tmax_gym.cli.printing import bad_parameters

if TYPE_CHECKING:
    from tmax_gym.tasks.entries import Entry


class Network(StrEnum):
    task = "task"
    none = "none"
    public = "public"


class Backend(StrEnum):
    auto = "auto"
    native = "native"
    docker = "docker"


BackendOption = Annotated[
    Backend, typer.Option(help="auto is native where that works, and else Docker.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
SOURCE_HELP = "A folder, archive, parquet file, git URL, hf://org/name, name@version or task id."
Source = Annotated[str, typer.Argument(help=SOURCE_HELP)]
Where = Annotated[
    list[str] | None,
    typer.Option("--where", "-w", help="Such as domain=security or 'passrate<0.5'. Repeatable."),
]
NetworkOption = Annotated[Network, typer.Option(help="Override the task's own network setting.")]
AllowEnv = Annotated[
    list[str] | None, typer.Option(help="A host variable that sandboxes may see. Repeatable.")
]
Style = Annotated[
    str | None, typer.Option(help="How a model gives commands: tool, fenced or terminus.")
]
Prompts = Annotated[Path | None, typer.Option(help="A file of prompts, in place of ours.")]
Address = Annotated[
    str | None,
    typer.Option(help="A Ray cluster to join, such as auto. Else a local one is started."),
]
Concurrency = Annotated[
    int | None, typer.Option("--concurrency", "-n", min=1, help="Default: 16 for each CPU.")
]
BaseUrl = Annotated[str, typer.Option(help="As http://host:8000/v1. The key: OPENAI_API_KEY.")]
RewardKey = Annotated[str | None, typer.Option(help="Which value of reward.json counts.")]
AnyOption = Annotated[
    list[str] | None, typer.Option(help="Any option of gym.make, as max_steps=32. Repeatable.")
]


def _permissions(
    allow_host: Annotated[
        list[str] | None,
        typer.Option(help="A private address that sandboxes may reach. Repeatable."),
    ] = None,
    allow_env: AllowEnv = None,
    allow_host_access: Annotated[
        list[str] | None,
        typer.Option(
            help="mounts, docker-socket, network or privileged, for a task that asks. Repeatable."
        ),
    ] = None,
) -> dict[str, Any]:
    from tmax_gym.envs.options import parse_options

    options = given(
        allow_hosts=allow_host, allow_env=allow_env, allow_host_access=allow_host_access
    )
    parse_options(options).allowed_networks()
    return options


Permissions = Annotated[dict[str, Any], _permissions]


@with_groups
def _env_options(
    *,
    backend: BackendOption = Backend.auto,
    network: NetworkOption = Network.task,
    permissions: Permissions,
) -> dict[str, Any]:
    return given(backend=backend, network=network) | permissions


EnvOptions = Annotated[dict[str, Any], _env_options]  # Of `gym.make`.


def given(**values: object) -> dict[str, Any]:
    return {
        name: each.value if isinstance(each, StrEnum) else each
        for name, each in values.items()
        if each is not None and each is not False
    }


def pairs(texts: list[str] | None) -> dict[str, Any]:
    """A value is JSON if it reads as that, and else text."""
    values = {}
    for name, sign, text in (each.partition("=") for each in texts or ()):
        if not sign:
            raise ValueError(f"expected NAME=VALUE, not {name!r}")
        try:
            value = json.loads({"None": "null", "True": "true", "False": "false"}.get(text, text))
        except (ValueError, RecursionError):
            value = text
        values[name.strip().replace("-", "_")] = value
    return values


def resolve_source(source: str, where: list[str] | None = None) -> list["Entry"]:
    """With the broken ones."""
    from tmax_gym.envs.registration import find_tasks

    with bad_parameters():
        return find_tasks(source, where)
