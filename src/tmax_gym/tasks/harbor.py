"""Reads task folders in Harbor's format."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from tmax_gym.errors import TaskError, UnsupportedTaskError
from tmax_gym.tasks.config import TaskConfig, read_config, read_text
from tmax_gym.tasks.entries import Entry, as_id
from tmax_gym.tasks.environments import COMPOSE_FILE, read_environment
from tmax_gym.tasks.gold import EntryWithGold
from tmax_gym.tasks.model import MAIN, Artifact, Environment, Hook, Phase, Task
from tmax_gym.tasks.packs import unpacked

MAX_INSTRUCTION_BYTES = 1 << 20
_CANARY_LINES = re.compile(
    r"(?i)\A(?:(?=.*canary)[ \t]*+(?:<!--.*-->[ \t]*+|#.*)(?:\n|\Z))*+(?:[ \t]*+\n)*+"
)


def load_entry(entry: Entry, allow_env: Collection[str] = ()) -> Task:
    """As `load_task`, which it is unpacked for if need be."""
    if entry.problem:
        raise TaskError(entry.problem)
    if entry.unsupported and entry.pack:  # A folder may have changed since it was listed.
        raise _unsupported(entry.id, entry.unsupported)
    task = load_task(unpacked(entry), allow_env, entry.id)
    return replace(
        task,
        metadata={**entry.metadata, **task.metadata},
        task_set=entry.task_set,
        revision=entry.revision,
        benchmark=entry.benchmark,
        gold=Path(entry.gold) if isinstance(entry, EntryWithGold) else None,
    )


def load_task(folder: Path, allow_env: Collection[str] = (), task_id: str = "") -> Task:
    """Raises TaskError for a broken task, and UnsupportedTaskError for one that we cannot run.

    `allow_env` names the host variables that its compose files may read.
    """
    config = read_config(folder / "task.toml")
    name, verifier = task_id or as_id(config.name or folder.name), config.verifier
    if unsupported := config.unsupported_features():
        raise _unsupported(name, "; ".join(unsupported))
    instruction = read_instruction(folder)
    agent_network, verifier_network = (
        None if phase.network_mode is None else phase.network_mode == "public"
        for phase in (config.agent, verifier)
    )
    separate, tests_in_image = _verifier_environment(folder, config, allow_env)
    confined = agent_network is False or (verifier_network is False and not separate)
    task = Task(
        id=name,
        folder=folder,
        instruction=instruction,
        environment=read_environment(
            folder / "environment", config.environment, allow_env, confined
        ),
        agent=Phase(config.agent.user, config.agent.timeout_sec, network=agent_network),
        verifier=Phase(verifier.user, verifier.timeout_sec, verifier.env, verifier_network),
        solution=Phase(env=config.solution.env),
        metadata=config.metadata,
        artifacts=[
            Artifact(entry.source, entry.service or MAIN, entry.destination, entry.exclude)
            for entry in config.artifacts
        ],
        hooks=[Hook(h.command, h.service, h.timeout_sec, h.user) for h in verifier.collect],
        verifier_environment=separate,
        tests_in_image=tests_in_image,
    )
    if not (tests_in_image or task.test_script.is_file()):
        raise TaskError(f"{task.test_script} is missing, so {name} cannot be graded")
    named = {artifact.service for artifact in task.artifacts} | {h.service for h in task.hooks}
    if missing := named - task.environment.services.keys():
        raise TaskError(f"{name} collects from {min(missing)}, which is not one of its services")
    return task


def read_instruction(folder: Path) -> str:
    path = folder / "instruction.md"
    if not (text := _CANARY_LINES.sub("", read_text(path, MAX_INSTRUCTION_BYTES))).strip():
        raise TaskError(f"{path} is empty")
    return text


def _unsupported(name: str, features: str) -> UnsupportedTaskError:
    return UnsupportedTaskError(f"{name} needs what is not supported: {features}")


def _verifier_environment(
    folder: Path, config: TaskConfig, allow_env: Collection[str]
) -> tuple[Environment | None, bool]:
    """The verifier's own environment if it has one, and whether its image holds the tests."""
    verifier, tests = config.verifier, folder / "tests"
    if verifier.environment_mode != "separate":
        return None, False
    image = verifier.environment and verifier.environment.docker_image
    bundled = bool(image) or any((tests / name).is_file() for name in ("Dockerfile", COMPOSE_FILE))
    # Harbor runs no health check of the task's there.
    changes = {"docker_image": image if bundled else config.environment.docker_image}
    table = (verifier.environment or config.environment).model_copy(
        update=changes | {"healthcheck": None}
    )
    source, confined = tests if bundled else folder / "environment", verifier.network_mode
    return read_environment(
        source, table, allow_env, confined == "no-network", not bundled
    ), bundled
