"""The commands for those who write tasks."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from tmax_gym.cli.options import Json, Source, Where, resolve_source
from tmax_gym.cli.printing import print_json, say


def new(
    folder: Annotated[Path, typer.Argument(help="A new folder, whose name is the task's id.")],
    as_json: Json = False,
) -> None:
    """Write a small task that passes `check`, to be edited into yours."""
    from tmax_gym.tasks.authoring import new_task

    new_task(folder)
    if as_json:
        print_json({"folder": str(folder.absolute())})
    else:
        say(f"wrote {folder}. Edit it, then run: tmax-gym check {shlex.quote(str(folder))}")


def pack(
    source: Source,
    out: Annotated[Path, typer.Option("--out", "-o", help="The parquet file to write.")],
    where: Where = None,
    as_json: Json = False,
) -> None:
    """Write tasks as a parquet file with the columns `path` and `task_binary`."""
    from tmax_gym.envs.registration import sound_tasks
    from tmax_gym.tasks.authoring import pack_tasks

    pack_tasks(packed := sound_tasks(resolve_source(source, where)), out)
    if as_json:
        print_json({"out": str(out), "packed": [entry.id for entry in packed]})
    else:
        say(f"packed {len(packed):,} tasks into {out}")
