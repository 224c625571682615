"""Reads task folders in Harbor's format."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tmax_gym.errors import TaskError, UnsupportedTaskError
from tmax_gym.tasks.config import TaskConfig, read_config, read_text
from tmax_gym.tasks.files import is_inside
from tmax_gym.tasks.model import ImageRecipe, Limits, Phase, Task

MAX_INSTRUCTION_BYTES = 1 << 20
_CANARY_LINES = re.compile(
    r"\A(?:[ \t]*(?:<!--.*canary.*-->[ \t]*|#.*canary.*)(?:\n|\Z))*(?:[ \t]*\n)*", re.IGNORECASE
)
_COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml")


def find_task_folders(source: Path) -> list[Path]:
    """`source` itself if it is a task, else every task at any depth below it."""
    try:
        if not source.is_dir():
            raise TaskError(f"{source} is not a folder")
        if folders := list(_walk(source.resolve(), set())):
            return folders
    except OSError as error:
        raise TaskError(f"cannot read {error.filename}: {error.strerror}") from None
    found = ", ".join(sorted(path.name for path in source.iterdir())[:8]) or "nothing"
    raise TaskError(f"no folder at or below {source} has a task.toml. It holds: {found}")


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder in seen:
        return
    seen.add(folder)
    if os.path.lexists(folder / "task.toml"):
        yield folder
        return
    for child in sorted(folder.iterdir()):
        if child.is_dir() and not child.name.startswith((".", "__MACOSX")):
            yield from _walk(child.resolve() if child.is_symlink() else child, seen)


def task_id(folder: Path, config: TaskConfig | None = None) -> str:
    """The task's name without its organisation, in a form that Gymnasium takes as it is."""
    name = (config and config.task.name and config.task.name.rpartition("/")[2]) or folder.name
    return re.sub(r"-(v\d+)$", r"_\1", re.sub(r"[^\w.-]", "_", name))


def load_task(folder: Path) -> Task:
    """Raises TaskError for a broken task, and UnsupportedTaskError for one we cannot run yet."""
    config = read_config(folder / "task.toml")
    name, environment = task_id(folder, config), config.environment
    unsupported = list(config.unsupported_features())
    unsupported += (
        f"Docker Compose (environment/{file})"
        for file in _COMPOSE_FILES
        if (folder / "environment" / file).exists()
    )
    if unsupported:
        raise UnsupportedTaskError(f"{name} needs what is not supported: {'; '.join(unsupported)}")
    instruction_file = folder / "instruction.md"
    instruction = _CANARY_LINES.sub("", read_text(instruction_file, MAX_INSTRUCTION_BYTES))
    if not instruction.strip():
        raise TaskError(f"{instruction_file} is empty")
    task = Task(
        id=name,
        folder=folder,
        instruction=instruction,
        image=_image_recipe(folder, config),
        limits=Limits(
            **_given(
                cpus=environment.cpus,
                memory_mb=environment.memory_mb,
                disk_mb=environment.storage_mb,
            )
        ),
        network=environment.network_mode == "public",
        workdir=environment.workdir,
        env=environment.env,
        agent=Phase(config.agent.user, config.agent.timeout_sec),
        verifier=Phase(config.verifier.user, config.verifier.timeout_sec, config.verifier.env),
        solution=Phase(env=config.solution.env),
        metadata=config.metadata,
    )
    if not task.test_script.is_file():
        raise TaskError(f"{task.test_script} is missing, so {name} cannot be graded")
    return task


def _image_recipe(folder: Path, config: TaskConfig) -> ImageRecipe:
    context, name = folder / "environment", config.environment.docker_image
    timeout = _given(build_timeout=config.environment.build_timeout_sec)
    if not is_inside(context / "Dockerfile", folder):
        raise TaskError(f"{context} or its Dockerfile is a link that leaves the task's folder")
    if (context / "Dockerfile").is_file():
        # Tmax's "tmax/..." images are in a private registry. On a public one, that name is
        # anybody's to take.
        if name and not name.startswith("tmax/"):
            return ImageRecipe(name, **timeout)
        return ImageRecipe(context=context, **timeout)
    if not name:
        raise TaskError(f"{folder} has neither environment/Dockerfile nor environment.docker_image")
    if context.is_dir() and any(context.iterdir()):
        return ImageRecipe(name, context, config.environment.workdir, **timeout)
    return ImageRecipe(name, **timeout)


def _given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
