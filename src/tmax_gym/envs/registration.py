"""Makes tasks known to `gym.make`."""

import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path

from gymnasium.envs.registration import EnvSpec, registry

from tmax_gym.errors import TaskError
from tmax_gym.tasks.model import STARTER_TASKS

NAMESPACE = "tmax/"


@dataclass
class Found:
    """Task folders by env id, and why each broken one is left out."""

    folders: dict[str, Path] = field(default_factory=dict)
    broken: dict[Path, TaskError] = field(default_factory=dict)


def register_tasks(source: str | os.PathLike[str]) -> list[str]:
    """Register a Harbor task folder, or every one below `source`, and return the env ids.

    A task with a broken task.toml, or whose id another folder has, is left out with a warning.
    Raises TaskError if no task remains.
    """
    found = find_tasks(source)
    for env_id, folder in list(found.folders.items()):
        if (taken := task_folder(env_id)) and taken != folder:
            if taken.parent == STARTER_TASKS:
                warnings.warn(f"{folder} replaces the starter task {env_id}", stacklevel=2)
            else:
                found.broken[found.folders.pop(env_id)] = _clash(env_id, folder, taken)
    if not found.folders:
        raise next(iter(found.broken.values()))
    for error in found.broken.values():
        warnings.warn(f"a task was left out: {error}", stacklevel=2)
    for env_id, folder in found.folders.items():
        _register(env_id, folder)
    return list(found.folders)


def find_tasks(source: str | os.PathLike[str]) -> Found:
    from tmax_gym.tasks.config import read_config  # pydantic is slow to import.
    from tmax_gym.tasks.harbor import find_task_folders, task_id

    found = Found()
    for folder in find_task_folders(Path(source).expanduser()):
        try:
            env_id = NAMESPACE + task_id(folder, read_config(folder / "task.toml"))
            if found.folders.setdefault(env_id, folder) != folder:
                raise _clash(env_id, folder, found.folders[env_id])
        except TaskError as error:
            found.broken[folder] = error
    return found


def task_folder(env_id: str) -> Path | None:
    spec = registry.get(env_id)
    return Path(spec.kwargs["task"]) if spec and "task" in spec.kwargs else None


def register_starter_tasks() -> None:
    for config in sorted(STARTER_TASKS.glob("*/task.toml")):
        _register(NAMESPACE + config.parent.name, config.parent)


def _clash(env_id: str, folder: Path, other: Path) -> TaskError:
    return TaskError(f"{folder} has the id {env_id}, which {other} has already")


def _register(env_id: str, folder: Path) -> None:
    # Not gym.register, which reads the whole registry for each id. The env checks the order of
    # calls itself, and Gymnasium's checking wrappers would only slow each step.
    registry[env_id] = EnvSpec(
        env_id,
        entry_point="tmax_gym.envs.env:TerminalEnv",
        nondeterministic=True,
        order_enforce=False,
        disable_env_checker=True,
        kwargs={"task": str(folder)},
    )
