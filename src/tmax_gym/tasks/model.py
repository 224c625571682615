"""A task, whatever format it was read from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SUBMIT_MARKER = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
SUBMIT = f"echo {SUBMIT_MARKER}"
STARTER_IMAGE = "tmax-gym-starter"
STARTER_TASKS = Path(__file__).parent.parent / "starter"


@dataclass(frozen=True)
class Limits:
    """What one sandbox may use. The defaults serve tasks that state nothing."""

    cpus: float | None = None
    memory_mb: int = 4096
    disk_mb: int = 10240
    processes: int = 4096


@dataclass(frozen=True)
class ImageRecipe:
    """A prebuilt image (`name`), a Dockerfile (in `context`), or the image plus that folder."""

    name: str | None = None
    context: Path | None = None
    workdir: str | None = None  # Where `context` is copied to, if both are given.
    build_timeout: float = 3600.0


@dataclass(frozen=True)
class Phase:
    """How the agent's shell, the verifier or the solution runs."""

    user: str | None = None
    timeout: float | None = None
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Task:
    id: str
    folder: Path
    instruction: str
    image: ImageRecipe
    limits: Limits
    network: bool
    workdir: str | None
    env: Mapping[str, str]
    agent: Phase
    verifier: Phase
    solution: Phase
    metadata: Mapping[str, Any]

    @property
    def test_script(self) -> Path:
        return self.folder / "tests" / "test.sh"

    @property
    def solution_script(self) -> Path:
        return self.folder / "solution" / "solve.sh"
