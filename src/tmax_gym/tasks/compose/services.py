"""Lays a compose file over the main service that task.toml describes, as Harbor does."""

import graphlib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tmax_gym.errors import TaskError, UnsupportedTaskError
from tmax_gym.host.platforms import image_platform
from tmax_gym.tasks.compose.document import read_document, read_env_file
from tmax_gym.tasks.compose.interpolation import Interpolation
from tmax_gym.tasks.compose.schema import Attachment, ComposeFile, ServiceTable, Volume
from tmax_gym.tasks.config import faults_of
from tmax_gym.tasks.files import is_inside
from tmax_gym.tasks.model import (
    MAIN,
    HealthCheck,
    HostAccess,
    ImageRecipe,
    Limits,
    Mount,
    Restart,
    Service,
)

# Harbor mounts folders of the host at these places, and tells compose files where they are.
_LOGS = {"VERIFIER_LOGS": "/logs/verifier", "AGENT_LOGS": "/logs/agent"}
_LOGS["ARTIFACTS"] = "/logs/artifacts"
_LOGS_ON_HOST = "/.harbor"
_MAIN_IMAGE = "image-of-the-main-service"
_SHARED_NETWORK = f"service:{MAIN}"
_RESTARTS: dict[str, Restart] = {"no": "no", "on-failure": "on-failure"}
_RESTARTS |= {"always": "always", "unless-stopped": "always"}
_ADDRESS = re.compile(r"[\da-fA-F.:]+")


def read_services(
    path: Path, main: Service, env: Mapping[str, str], allowed: Collection[str], confined: bool
) -> tuple[dict[str, Service], frozenset[str]]:
    """The services in an order to start them, and the host variables that the file refers to.

    `env` is the task's own table. `confined` means that some phase has no network.
    """
    given = {**env, "CONTEXT_DIR": str(path.parent), "MAIN_IMAGE_NAME": _MAIN_IMAGE}
    given |= {"CPUS": f"{main.limits.cpus or 0:g}", "MEMORY": f"{main.limits.memory_mb}M"}
    given |= {"PREBUILT_IMAGE_NAME": main.image.name or ""}
    for name, place in _LOGS.items():
        given |= {f"ENV_{name}_PATH": place, f"HOST_{name}_PATH": _LOGS_ON_HOST + place}
    interpolation = Interpolation(given, allowed)
    document = read_document(path, interpolation)
    tables = {MAIN: ServiceTable()} | {n: t for n, t in document.services.items() if not t.profiles}
    document.services = tables
    for table in tables.values():
        wanted = table.depends_on.items()
        table.depends_on = {name: how for name, how in wanted if how.required or name in tables}
    if refused := [*document.unsupported(), *_unsupported_values(tables)]:
        raise UnsupportedTaskError(f"{path} needs what is not supported: {', '.join(refused)}")
    # Where a phase has no network, Harbor puts all that name no network on one loopback.
    pooled = confined and not (tables[MAIN].networks or tables[MAIN].network_mode)
    reader = _Reader(path.parent, document, interpolation, main, pooled)
    try:
        with faults_of(path):
            services = {name: reader.service(name, tables[name]) for name in _in_order(tables)}
    except (ValueError, OSError) as error:
        raise TaskError(f"{path}: {error}") from None
    _refuse_nested_copies(path, services.values())
    names = {mount.name for service in services.values() for mount in service.mounts}
    logs = [Mount(place, place) for place in _LOGS.values() if place in names]
    services[MAIN] = replace(services[MAIN], mounts=[*services[MAIN].mounts, *logs])
    return services, frozenset(interpolation.host_variables)


def _unsupported_values(tables: Mapping[str, ServiceTable]) -> Iterator[str]:
    for name, table in tables.items():
        modes = [None, "none", "host", "bridge", *[_SHARED_NETWORK] * (name != MAIN)]
        if table.network_mode not in modes:
            yield f"services.{name}.network_mode: {table.network_mode}"
        if not all(map(_ADDRESS.fullmatch, table.extra_hosts.values())):
            yield f"services.{name}.extra_hosts other than addresses"
        if any(option.startswith("no-new-priv") for option in table.security_opt):
            yield f"services.{name}.security_opt: no-new-privileges"
        sources = {volume.source for volume in table.volumes}
        if name != MAIN and _LOGS_ON_HOST + _LOGS["VERIFIER_LOGS"] in sources:
            yield f"the verifier's logs in a side service (services.{name}.volumes)"


def _refuse_nested_copies(path: Path, services: Collection[Service]) -> None:
    """Each source is copied by itself, so a write to one would not show in the other."""
    copies = {(s.name, m.source, m.read_only) for s in services for m in s.mounts if m.source}
    users: dict[Path, set[tuple[str, bool]]] = {}
    for name, source, read_only in copies:
        users.setdefault(source, set()).add((name, read_only))
    for name, source, read_only in copies:
        for outer in source.parents:
            if any(
                name != other and not (read_only and fixed) for other, fixed in users.get(outer, ())
            ):
                raise UnsupportedTaskError(
                    f"{path} needs what is not supported: a writable mount of {outer} or of "
                    f"{source} inside it, where two services have one each"
                )


def _in_order(tables: Mapping[str, ServiceTable]) -> list[str]:
    for name, table in tables.items():
        if missing := table.depends_on.keys() - tables.keys():
            raise ValueError(f"{name} depends on {min(missing)}, which is not a service")
    graph = {name: table.depends_on for name, table in tables.items()}
    try:
        return list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        raise ValueError(f"services depend on each other: {', '.join(error.args[1])}") from None


@dataclass(frozen=True)
class _Reader:
    """Its methods raise ValueError or OSError."""

    folder: Path
    document: ComposeFile
    interpolation: Interpolation
    main: Service
    pooled: bool

    def service(self, name: str, table: ServiceTable) -> Service:
        outside = list(filter(self._is_on_host, table.volumes))
        mounts = [self._mount(name, v) for v in table.volumes if not self._is_on_host(v)]
        mounts = [mount for mount in mounts if name != MAIN or mount.name != mount.target]
        service = Service(
            name=name,
            image=self._image(name, table),
            limits=self._limits(name, table),
            env=self._env(table),
            workdir=table.working_dir,
            user=table.user,
            entrypoint=table.entrypoint,
            command=table.command,
            health_check=_health_check(table),
            depends_on={other: how.condition for other, how in table.depends_on.items()},
            restart=_RESTARTS[table.restart.partition(":")[0]],
            mounts=[*mounts, *(Mount(entry.partition(":")[0]) for entry in table.tmpfs)],
            shared_memory_mb=max(table.shm_size, 1),
            hostname=table.hostname,
            extra_hosts=table.extra_hosts,
            host_access=HostAccess(
                mounts=[self._bind(volume) for volume in outside],
                network=table.network_mode == "host",
                privileged=table.privileged,
                capabilities=[right.upper().removeprefix("CAP_") for right in table.cap_add],
                devices=table.devices,
                security_options=table.security_opt,
            ),
        )
        return self._with_networks(service, table)

    def _image(self, name: str, table: ServiceTable) -> ImageRecipe:
        base = self.main.image
        if table.build:
            context = self._inside(table.build.context)
            dockerfile = self._inside(context / table.build.dockerfile)
            if not dockerfile.is_file():
                raise ValueError(f"{name} is built from {dockerfile}, which is missing")
        named = table.image not in (None, _MAIN_IMAGE)
        if name == MAIN and base.name and (table.build or not named):  # It beats a build.
            recipe = base
        elif table.build:
            recipe = ImageRecipe(
                context=context,
                dockerfile=Path(os.path.relpath(dockerfile, context)).as_posix(),
                arguments=self._values(table.build.args),
                target=table.build.target,
            )
        elif name == MAIN and base.context:
            recipe = base
        elif table.image == _MAIN_IMAGE and name != MAIN:
            recipe = self._image(MAIN, self.document.services[MAIN])
        elif named:
            twins = [
                t for t in self.document.services.values() if t.build and t.image == table.image
            ]
            recipe = self._image(name, twins[0]) if twins else ImageRecipe(table.image)
        else:
            raise ValueError(f"the service {name} has neither an image nor a Dockerfile")
        platform = image_platform(table.platform) if table.platform else None
        return replace(recipe, build_timeout=base.build_timeout, platform=platform)

    def _limits(self, name: str, table: ServiceTable) -> Limits:
        base, asked = self.main.limits if name == MAIN else Limits(), table.deploy.resources.limits
        return Limits(
            cpus=asked.cpus or table.cpus or base.cpus,
            memory_mb=max(asked.memory or table.mem_limit or base.memory_mb, 16),
            disk_mb=base.disk_mb,
            processes=asked.pids or table.pids_limit or base.processes,
        )

    def _env(self, table: ServiceTable) -> dict[str, str]:
        env: dict[str, str] = {}
        for file in table.env_file:
            if (path := self._inside(file.path)).exists() or file.required:
                env |= read_env_file(path, self.interpolation)
        return env | self._values(table.environment)

    def _values(self, table: Mapping[str, str | None]) -> dict[str, str]:
        """A name without a value takes the variable of that name, if there is one."""
        look_up = self.interpolation.look_up
        values = {name: look_up(name) if value is None else value for name, value in table.items()}
        return {name: value for name, value in values.items() if value is not None}

    def _is_on_host(self, volume: Volume) -> bool:
        source = volume.source
        if volume.type != "bind" or source in (_LOGS_ON_HOST + place for place in _LOGS.values()):
            return False
        return source.startswith("~") or not is_inside(self.folder / source, self.folder)

    def _bind(self, volume: Volume) -> str:
        source = os.path.expanduser(volume.source)  # noqa: PTH111 (It may be the engine's path.)
        source = source if source.startswith("/") else os.path.normpath(self.folder / source)
        return f"{source}:{volume.target}{':ro' * volume.read_only}"

    def _mount(self, service: str, volume: Volume) -> Mount:
        mount = Mount(volume.target, volume.source, volume.read_only)
        if volume.type == "tmpfs":
            return replace(mount, name="")
        if volume.type == "volume":
            if volume.source and volume.source not in self.document.volumes:
                raise ValueError(
                    f"{service} uses the volume {volume.source}, which is not declared"
                )
            return replace(mount, name=volume.source or f"{service}:{volume.target}")
        if volume.source.startswith(_LOGS_ON_HOST):
            return replace(mount, name=volume.source.removeprefix(_LOGS_ON_HOST))
        # A copy, so that no episode changes the task, or sees what another did.
        source = self._inside(volume.source)
        return replace(mount, name=str(source), source=source)

    def _with_networks(self, service: Service, table: ServiceTable) -> Service:
        if table.network_mode in ("none", "host", "bridge"):
            closed = table.network_mode == "none"
            return replace(service, way_out=False if closed else None)
        networks, inner = {}, []
        for network, attachment in (table.networks or {"default": Attachment()}).items():
            if network != "default" and network not in self.document.networks:
                raise ValueError(
                    f"{service.name} uses the network {network}, which is not declared"
                )
            names = [*attachment.aliases, table.container_name, table.hostname or ""]
            networks[network] = [name for name in names if re.fullmatch(r"[\w.-]+", name)]
            inner.append(
                network in self.document.networks and self.document.networks[network].internal
            )
        service = replace(service, networks=networks, way_out=False if all(inner) else None)
        if service.name == MAIN:
            return service
        if table.networks:  # Harbor's network modes leave such a service alone.
            return replace(service, way_out=not all(inner))
        return replace(service, shares_network=self.pooled or bool(table.network_mode))

    def _inside(self, path: str | Path) -> Path:
        if "://" in str(path) or not is_inside(self.folder / path, self.folder.parent):
            raise ValueError(f"{path} is outside the task's folder")
        return Path(os.path.realpath(self.folder / path))


def _health_check(table: ServiceTable) -> dict[str, Any]:
    if not (health := table.healthcheck):
        return {}
    given = health.model_dump(include={"interval", "timeout", "retries", "start_period"})
    changes = {name: value for name, value in given.items() if value}
    if health.test or health.disable:
        changes["argv"] = HealthCheck.command_of([] if health.disable else health.test)
    return changes
