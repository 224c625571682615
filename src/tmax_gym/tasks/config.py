"""Harbor's task.toml: the keys that we read, and those that we refuse."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli  # The compiled twin of tomllib, and three times as fast.
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from tmax_gym.errors import TaskError
from tmax_gym.tasks.files import is_inside
from tmax_gym.tasks.model import MAIN

MAX_CONFIG_BYTES = 1 << 20
HIDDEN_LABEL = "trajectory_label"  # SkillTV-Bench's answer, which only its verifier may know.
IMAGE_NAME = r"\w[\w.:/@-]*"
_ALLOW_LISTS = "network allow-lists (network_mode, allowed_hosts)"
_MOST_PROBLEMS = 10
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(?:i?b?))", re.IGNORECASE)
_MEGABYTES = {"k": 1 / 1024, "m": 1, "g": 1024, "t": 1024**2}


def megabytes(size: object) -> int:
    found = _SIZE.fullmatch(str(size).strip())
    if not found:
        raise ValueError(f'expected a size with its unit, such as "2G" or "512M", not {size!r:.60}')
    return int(float(found[1]) * _MEGABYTES[found[2].lower()])


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def _keyword(value: object) -> object:
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


def _source_table(artifact: object) -> object:
    return {"source": artifact} if isinstance(artifact, str) else artifact


def _absolute(path: str) -> str:
    if not (path.startswith("/") or path[1:2] == ":"):  # A Windows task is refused by name later.
        raise ValueError(f"expected an absolute path, not {path!r}")
    return path


def _not_climbing(path: str) -> str:
    if ".." in path.replace("\\", "/").split("/"):
        raise ValueError(f"a path may not hold `..`, as {path!r} does")
    return path


Amount = Annotated[float, Field(gt=0, le=1e9, allow_inf_nan=False), BeforeValidator(_not_a_flag)]
Count = Annotated[int, Field(gt=0, le=10**9), BeforeValidator(_not_a_flag)]
# No sandbox starts with less than this many megabytes of memory, or processes.
Enough = Annotated[Count, Field(ge=16)]
_Size = Annotated[Enough, BeforeValidator(megabytes)]
_NetworkMode = Annotated[Literal["public", "no-network", "allowlist"], BeforeValidator(_keyword)]
Line = Annotated[str, Field(pattern=r"^[^\x00-\x1f]*$")]
Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
AbsolutePath = Annotated[Line, AfterValidator(_absolute)]
ImageName = Annotated[str, Field(pattern=f"^({IMAGE_NAME})?$")]
_Seconds = Annotated[float, Field(ge=0, le=1e9, allow_inf_nan=False), BeforeValidator(_not_a_flag)]
InnerPath = Annotated[Line, AfterValidator(_not_climbing)]
VariableName = Annotated[str, Field(pattern=r"^[^=\x00]+$")]
_Variables = dict[VariableName, Text]


class _Table(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _ignore_case(cls, table: Any) -> Any:
        """Unknown keys are ignored, as in Harbor, so `Memory_MB` must not pass for one."""
        if not isinstance(table, dict):
            return table
        tidy = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
        if len(tidy) < len(table):
            raise ValueError(f"a key is given twice, in different spellings: {', '.join(table)}")
        return tidy


class _Package(_Table):
    name: str | None = None


class _Solution(_Table):
    env: _Variables = {}


class _Agent(_Table):
    timeout_sec: Amount | None = None
    user: Line | None = None
    network_mode: _NetworkMode | None = None


class _HealthCheck(_Table):
    command: Text
    interval_sec: _Seconds = 5.0
    timeout_sec: Amount = 30.0
    start_period_sec: _Seconds = 0.0
    start_interval_sec: _Seconds = 5.0
    retries: Annotated[int, Field(ge=0, le=10**6)] = 3


class _Artifact(_Table):
    source: Annotated[InnerPath, Field(pattern="[^/.]")]
    destination: InnerPath | None = None
    exclude: list[Line] = []
    service: Line | None = None


class _Hook(_Table):
    command: Text
    service: Line = MAIN
    timeout_sec: Amount = 60.0
    user: Line | None = None


class EnvironmentTable(_Table):
    docker_image: ImageName | None = None
    build_timeout_sec: Amount | None = None
    cpus: Amount | None = None
    memory_mb: Enough | None = None
    storage_mb: Count | None = None
    workdir: AbsolutePath | None = None
    env: _Variables = {}
    network_mode: _NetworkMode | None = None
    os: Annotated[Literal["linux", "windows"], BeforeValidator(_keyword)] = "linux"
    gpus: int | None = None
    tpu: Any = None
    allowed_hosts: Any = None
    mcp_servers: Any = None
    healthcheck: _HealthCheck | None = None
    skills_dir: Line | None = None
    # Older spellings.
    memory: _Size | None = Field(default=None, exclude=True)
    storage: _Size | None = Field(default=None, exclude=True)
    allow_internet: bool = True

    @model_validator(mode="after")
    def _adopt_older_spellings(self) -> "EnvironmentTable":
        for key, old, new in (
            ("memory", self.memory, self.memory_mb),
            ("storage", self.storage, self.storage_mb),
        ):
            if old and new and old != new:
                raise ValueError(f"{key} ({old} MB) and {key}_mb ({new}) disagree")
        self.memory_mb = self.memory_mb or self.memory
        self.storage_mb = self.storage_mb or self.storage
        self.network_mode = self.network_mode or ("public" if self.allow_internet else "no-network")
        return self

    def unsupported_features(self) -> Iterator[str]:
        features = {
            "Windows containers (environment.os)": self.os == "windows",
            "GPUs (environment.gpus)": self.gpus,
            "TPUs (environment.tpu)": self.tpu,
            "MCP servers (environment.mcp_servers)": self.mcp_servers,
            _ALLOW_LISTS: self.allowed_hosts or self.network_mode == "allowlist",
        }
        return (name for name, used in features.items() if used)


class _Verifier(_Agent):
    timeout_sec: Amount = 600.0
    env: _Variables = {}
    environment_mode: Annotated[Literal["shared", "separate"], BeforeValidator(_keyword)] | None = (
        None
    )
    environment: EnvironmentTable | None = None
    collect: list[_Hook] = []

    @model_validator(mode="after")
    def _settle_mode(self) -> "_Verifier":
        if self.environment and self.environment_mode == "shared":
            raise ValueError('it has an environment of its own, but environment_mode is "shared"')
        self.environment_mode = self.environment_mode or ("separate" if self.environment else None)
        return self


class TaskConfig(_Table):
    task: _Package = _Package()
    metadata: dict[str, Any] = {}
    environment: EnvironmentTable = EnvironmentTable()
    agent: _Agent = _Agent()
    verifier: _Verifier = _Verifier()
    solution: _Solution = _Solution()
    steps: Any = None
    artifacts: list[Annotated[_Artifact, BeforeValidator(_source_table)]] = []

    @field_validator("metadata")
    @classmethod
    def _hide_label(cls, table: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in table.items() if key != HIDDEN_LABEL}

    @property
    def name(self) -> str:
        """With its organisation. Empty if the folder is to give it."""
        return name if (name := self.task.name or "").rpartition("/")[2] else ""

    def unsupported_features(self) -> list[str]:
        names = ["multi-step tasks (steps)"] * bool(self.steps)
        for environment in filter(None, (self.environment, self.verifier.environment)):
            names += environment.unsupported_features()
        if "allowlist" in (self.agent.network_mode, self.verifier.network_mode):
            names.append(_ALLOW_LISTS)
        return list(dict.fromkeys(names))


def read_config(path: Path) -> TaskConfig:
    return parse_config(read_text(path, MAX_CONFIG_BYTES).encode(), path)


def parse_config(data: bytes, path: Path | str) -> TaskConfig:
    """Raises TaskError, which names the file and the key."""
    try:
        with faults_of(path):
            table = tomli.loads(data.decode("utf-8-sig"))
            repr(table)  # It raises for a number that is too long to be shown or stored.
            return TaskConfig.model_validate(table)
    except UnicodeDecodeError as error:
        raise TaskError(f"{path} is not UTF-8 text: {error}") from None
    except ValueError as error:
        raise TaskError(f"{path} is not valid TOML: {error}") from None


@contextmanager
def faults_of(path: Path | str) -> Iterator[None]:
    """Around the parsing and checking of a task's file, whatever its syntax."""
    try:
        yield
    except RecursionError:
        raise TaskError(f"{path} is nested too deeply") from None
    except ValidationError as error:
        raise TaskError(f"{path}: {describe(error)}") from None


def read_text(path: Path, max_bytes: int) -> str:
    try:
        if not is_inside(path, path.parent):
            raise TaskError(f"{path} is a link that leaves the task's folder")
        if path.stat().st_size > max_bytes:
            raise TaskError(f"{path} is larger than the limit of {max_bytes:,} bytes")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TaskError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise TaskError(f"{path} is not UTF-8 text: {error}") from None


def describe(error: ValidationError) -> str:
    """The first rejected keys with their reasons, on one line."""
    more = error.error_count() - _MOST_PROBLEMS
    return "; ".join(
        f"{'.'.join(map(str, problem['loc']))[:200] or 'top level'}: "
        + problem["msg"].removeprefix("Value error, ")[:500]
        + ("" if problem["type"] == "value_error" else f" (got {problem['input']!r:.60})")
        for problem in error.errors()[:_MOST_PROBLEMS]
    ) + f"; and {more:,} more" * (more > 0)
