"""The part of the Compose specification that we run. Any other key is refused by its name."""

import re
import shlex
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from tmax_gym.tasks.config import (
    AbsolutePath,
    Enough,
    ImageName,
    Line,
    Text,
    VariableName,
    megabytes,
)
from tmax_gym.tasks.model import Condition

MAX_BYTES = 1 << 18
MAX_SERVICES = MAX_NETWORKS = 64
_DURATION = re.compile(r"(\d+(?:\.\d+)?)\s*(us|ms|s|m|h)")
_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}


def _seconds(value: object) -> float:
    text = str(value).strip().lower()
    if len(text) > 64 or not text or _DURATION.sub("", text).strip() not in ("", "0"):
        raise ValueError(f'expected a time with its unit, such as "1m30s", not {value!r:.60}')
    return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION.findall(text))


def _size(value: object) -> int:
    count = str(value).strip().lower().removesuffix("b")
    return int(count) >> 20 if count.isdecimal() else megabytes(value)


def _table(separators: str) -> BeforeValidator:
    """Compose takes most tables as lists too."""

    def convert(value: object) -> object:
        if not isinstance(value, list):
            return value
        if odd := [row for row in value if isinstance(row, dict | list)]:  # Such as `- A: b`.
            raise ValueError(f"expected text in a list, or a table without dashes, not {odd[0]}")
        rows = (re.split(f"[{separators}]", str(row), maxsplit=1) for row in value if row)
        return {row[0]: row[1] if row[1:] else None for row in rows}

    return BeforeValidator(convert)


def _split_volume(text: str) -> dict[str, object]:
    *source, target = text.split(":")[:2]
    kind = "bind" if source and source[0].startswith((".", "/", "~")) else "volume"
    read_only = "ro" in "".join(text.split(":")[2:]).split(",")
    return {"type": kind, "source": "".join(source), "target": target, "read_only": read_only}


def _split_command(text: str) -> list[str]:
    if len(text) > MAX_BYTES:  # Variables can make it so, and shlex would take minutes.
        raise ValueError(f"it is longer than {MAX_BYTES:,} characters")
    return shlex.split(text)


def _health_test(test: list[str]) -> list[str]:
    if test and test[0].upper() not in ("CMD", "CMD-SHELL", "NONE"):
        raise ValueError(f"a list must start with CMD, CMD-SHELL or NONE, not {test[0]!r}")
    return test and [test[0].upper(), *test[1:]]


def _short(expand: Any) -> BeforeValidator:
    return BeforeValidator(lambda value: expand(value) if isinstance(value, str) else value)


Name = Annotated[str, Field(pattern=r"^[a-zA-Z0-9][\w.-]{0,62}$")]
_Seconds = Annotated[float, BeforeValidator(_seconds)]
_Size = Annotated[int, BeforeValidator(_size), Field(le=10**9)]
_Processes = Annotated[Enough, BeforeValidator(lambda n: 2**22 if n in ("-1", "0") else n)]
_Cpus = Annotated[float, Field(ge=0, le=1e9)]
_Command = Annotated[list[Text], _short(_split_command)]
_Listed = _short(lambda text: [text])
_Variables = Annotated[dict[VariableName, Text | None], _table("=")]
_Path = Annotated[Line, Field(max_length=4096)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="allow")
    harmless: ClassVar[str] = ""  # Keys that change nothing which a task can depend on.

    @model_validator(mode="before")
    @classmethod
    def _drop_empty(cls, table: Any) -> Any:
        if isinstance(table, dict):
            return {key: value for key, value in table.items() if value is not None}
        return {} if table is None else table

    def unsupported(self, path: str = "") -> Iterator[str]:
        for key, value in self:
            if key in (self.model_extra or {}):
                idle = value in ("false", [], {})
                if not (idle or key in self.harmless.split() or key.startswith("x-")):
                    yield path + key
                continue
            named = value.items() if isinstance(value, dict) else ()
            listed = value if isinstance(value, list) else [value]
            for name, part in (*((f"{n}.", part) for n, part in named), *(("", p) for p in listed)):
                if isinstance(part, _Table):
                    yield from part.unsupported(f"{path}{key}.{name}")


class Build(_Table):
    harmless = "cache_from cache_to labels network no_cache pull shm_size tags"
    context: _Path = "."
    dockerfile: _Path = "Dockerfile"
    args: _Variables = {}
    target: Name | None = None


class Health(_Table):
    """What is 0 or empty comes from the image."""

    harmless = "start_interval"
    test: Annotated[
        list[Text], _short(lambda text: ["CMD-SHELL", text]), AfterValidator(_health_test)
    ] = []
    interval: _Seconds = 0
    timeout: _Seconds = 0
    start_period: _Seconds = 0
    retries: Annotated[int, Field(ge=0, le=10**6)] = 0
    disable: bool = False


class Dependency(_Table):
    harmless = "restart"
    required: bool = True
    condition: Condition = "service_started"


class Volume(_Table):
    harmless = "bind consistency tmpfs"
    type: Literal["bind", "volume", "tmpfs"] = "volume"
    source: _Path = ""
    target: AbsolutePath
    read_only: bool = False


class EnvFile(_Table):
    path: _Path
    required: bool = True


class Attachment(_Table):
    harmless = "priority"
    aliases: list[Name] = []


class ResourceLimits(_Table):
    cpus: _Cpus | None = None
    memory: _Size | None = None
    pids: _Processes | None = None


class Reservations(_Table):
    harmless = "cpus memory"


class Resources(_Table):
    limits: ResourceLimits = ResourceLimits()
    reservations: Reservations = Reservations()


class Deploy(_Table):
    harmless = "labels"
    resources: Resources = Resources()


class ServiceTable(_Table):
    harmless = """annotations attach cpu_shares develop expose init labels logging mem_reservation
        memswap_limit ports pull_policy stdin_open stop_grace_period stop_signal tty"""
    image: ImageName | None = None
    build: Annotated[Build, _short(lambda text: {"context": text})] | None = None
    platform: Line | None = None
    entrypoint: _Command | None = None
    command: _Command | None = None
    environment: _Variables = {}
    env_file: Annotated[list[Annotated[EnvFile, _short(lambda text: {"path": text})]], _Listed] = []
    working_dir: AbsolutePath | None = None
    user: Line | None = None
    healthcheck: Health | None = None
    depends_on: Annotated[dict[Name, Dependency], _table(" ")] = {}
    restart: Annotated[str, Field(pattern=r"^(no|always|unless-stopped|on-failure(:\d+)?)$")] = "no"
    profiles: list[str] = []
    volumes: list[Annotated[Volume, _short(_split_volume)]] = []
    tmpfs: Annotated[list[AbsolutePath], _Listed] = []
    shm_size: _Size = 64
    cpus: _Cpus | None = None
    mem_limit: _Size | None = None
    pids_limit: _Processes | None = None
    deploy: Deploy = Deploy()
    hostname: Name | None = None
    container_name: str = ""
    network_mode: str | None = None
    networks: Annotated[dict[Name, Attachment], _table(" ")] = {}
    extra_hosts: Annotated[dict[Name, Line], _table(":=")] = {}
    privileged: bool = False
    cap_add: list[Name] = []
    devices: list[Line] = []
    security_opt: list[Line] = []


class NetworkTable(_Table):
    harmless = "attachable labels name"
    internal: bool = False
    driver: Literal["bridge"] = "bridge"


class VolumeTable(_Table):
    harmless = "labels name"
    driver: Literal["local"] = "local"


class ComposeFile(_Table):
    harmless = "name version"
    services: Annotated[dict[Name, ServiceTable], Field(max_length=MAX_SERVICES)] = {}
    networks: Annotated[dict[Name, NetworkTable], Field(max_length=MAX_NETWORKS)] = {}
    volumes: dict[Name, VolumeTable] = {}
