"""Our sandboxes as an environment of Harbor's. docs/harbor.md says how to use it."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import psutil
from harbor.environments.base import (
    BaseEnvironment,
    ExecResult,
    ServiceOperationsUnsupportedError,
)
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.definition import (
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.models.trial.config import ResourceMode
from pydantic import BeforeValidator, Field, ValidationError

from tmax_gym.envs.options import Options
from tmax_gym.errors import SandboxError, TaskError, UnsupportedTaskError
from tmax_gym.integrations import copying
from tmax_gym.integrations.async_stack import AsyncStack
from tmax_gym.sandbox.backends import BackendName, choose_backend
from tmax_gym.sandbox.protocol import Enforcement, LimitName
from tmax_gym.stacks.blueprint import Blueprint
from tmax_gym.stacks.stack import ShellSettings, Stack
from tmax_gym.tasks.config import EnvironmentTable, describe
from tmax_gym.tasks.environments import read_environment
from tmax_gym.tasks.model import MAIN, Environment, Phase, Task

_COULD_NOT_START = 126
_UNLIMITED = 10**6  # In seconds of building, and in megabytes of disk.
_RESOURCES: dict[LimitName, Literal["cpu", "memory"]] = {"cpus": "cpu", "memory": "memory"}


def _split(names: object) -> object:
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else names


_Names = Annotated[list[str], BeforeValidator(_split)]


class TmaxOptions(EnvironmentOptions):
    """What `--ek` may set."""

    backend: BackendName = Field(default="native", description="What runs the sandboxes.")
    allow_hosts: _Names = Field(default=[], description="Private hosts that a sandbox may reach.")
    allow_env: _Names = Field(default=[], description="Host variables that compose files may read.")

    def allowed_networks(self) -> list[str]:
        try:
            return Options(allow_hosts=self.allow_hosts).allowed_networks()
        except ValidationError as error:
            raise ValueError(f"bad option {describe(error)}") from None


class TmaxEnvironment(BaseEnvironment):
    """Harbor itself refuses what `capabilities` leaves out."""

    options_model = TmaxOptions
    options: TmaxOptions
    _running: AsyncStack | None = None

    @staticmethod
    def type() -> str:
        return "tmax-gym"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True, dynamic_network_policy=True, docker_compose=True
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True, memory_limit=True, fractional_cpus=True
        )

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        options = cls._parse_options_model(TmaxOptions, kwargs)
        try:
            options.allowed_networks()
            choose_backend(options.backend)
        except SandboxError as error:
            raise SystemExit(str(error)) from None

    async def start(self, force_build: bool) -> None:
        await self.stop(delete=True)
        self._running = AsyncStack()
        try:
            await self._stack.start(partial(self._make_stack, force_build))
            self._check_limits(await self._stack.call(lambda stack: stack.main.enforced))
            await self._upload_environment_dir_after_start()
            await self.ensure_dirs(self._mount_targets(writable_only=True))
        except BaseException:
            await self.stop(delete=True)
            raise

    async def stop(self, delete: bool) -> None:
        """Whatever `delete` says, the sandboxes go and their images stay."""
        if running := self._running:
            self._running = None
            running.close()

    async def stop_service(self, service: str) -> None:
        if service != MAIN:  # Harbor's trials stop no other.
            raise ServiceOperationsUnsupportedError(f"tmax-gym cannot stop {service} by itself")
        await self._stack.call(Stack.stop_main)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        return await self.service_exec(
            command, cwd=cwd, env=env, timeout_sec=timeout_sec, user=user
        )

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """As on Docker, standard error is part of `stdout`, and a timeout is a RuntimeError."""
        service, blueprint = self._stack.known(service), self._stack.blueprint
        if service == MAIN:
            env, user = self._merge_env(env), self._resolve_user(user)
        process = blueprint.command(
            command, service, None if user is None else str(user), env or {}
        )
        process = replace(process, cwd=cwd or process.cwd)
        result, text = await self._stack.run(service, process, timeout_sec, self._output_callback())
        if result.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        if result.exit_code is None:
            # If this account cannot be that user, the trial must fail rather than score 0.
            task = self._as_task(blueprint.environment, Phase(process.user))
            await self._stack.call(lambda _: blueprint.backend.check(task))
            return ExecResult(stdout=text, return_code=_COULD_NOT_START)
        return ExecResult(stdout=text or None, return_code=result.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        if target_path.endswith("/") or await self.is_dir(target_path, user="root"):
            target_path = posixpath.join(target_path, Path(source_path).name)
        await self.upload_dir(source_path, target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._stack.call(lambda s: copying.upload(s.main, Path(source_dir), target_dir))

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self._download(MAIN, source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self._download(MAIN, source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        await self._download(service, source_path, target_path)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self._download(service, source_dir, target_dir)

    async def _download_dir_with_exclusions_impl(
        self, *, source_dir: str, target_dir: Path | str, exclude: list[str], service: str | None
    ) -> None:
        await self._download(service, source_dir, target_dir, exclude)

    async def _download(
        self, service: str | None, source: str, target: Path | str, exclude: Sequence[str] = ()
    ) -> None:
        name = self._stack.known(service)
        await self._stack.call(
            lambda stack: copying.download(stack.sandbox(name), source, Path(target), exclude)
        )

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await self._stack.call(lambda stack: stack.set_network(_is_public(network_policy)))

    def _validate_definition(self) -> None:
        if targets := ", ".join(mount["target"] for mount in self._host_mounts):
            raise ValueError(f"tmax-gym does not support host mounts (--mounts): {targets}")
        if self.extra_docker_compose_paths:
            raise ValueError("tmax-gym does not support --extra-docker-compose")
        require_agent_environment_definition(
            self.environment_dir, docker_image=self.task_env_config.docker_image
        )

    @property
    def _stack(self) -> AsyncStack:
        if not self._running:
            raise SandboxError("the environment is not running")
        return self._running

    def _make_stack(self, force_build: bool) -> Stack:
        task = self._read_task(force_build)
        backend = choose_backend(self.options.backend, task)
        networks = self.options.allowed_networks() if task.uses_network else ()
        blueprint = Blueprint(backend, task.environment, task.id, self._startup_env(), networks)
        return Stack(blueprint, ShellSettings(blueprint.settings()))

    def _read_task(self, force_build: bool) -> Task:
        phases = [_is_public(policy) for policy in self._phase_network_policies]
        environment = read_environment(
            self.environment_dir.resolve(),
            self._table(force_build),
            self.options.allow_env,
            confined=not all(phases),
            copies_folder=False,  # Harbor uploads it, which needs no build.
        )
        services = environment.services.values()
        if asked := [by for service in services for by in service.host_access.kinds().values()]:
            raise UnsupportedTaskError(
                f"{self.environment_name} asks for access to the host ({'; '.join(asked)}), "
                "which tmax-gym does not give under Harbor"
            )
        return self._as_task(environment, Phase(network=any(phases)))

    def _as_task(self, environment: Environment, agent: Phase) -> Task:
        """As much of one as a backend checks. The rest is Harbor's business."""
        folder = self.environment_dir.resolve().parent
        return Task(self.environment_name, folder, "", environment, agent, Phase(), Phase(), {})

    def _table(self, force_build: bool) -> EnvironmentTable:
        """Harbor times the build and runs task.toml's health check itself."""
        config = self.task_env_config
        prebuilt = should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=config.docker_image, force_build=force_build
        )
        try:
            return EnvironmentTable(
                docker_image=config.docker_image if prebuilt else None,
                build_timeout_sec=_UNLIMITED,
                cpus=self._effective_cpus or None,
                # As on Docker, what a task does not limit has no limit.
                memory_mb=self._effective_memory_mb or psutil.virtual_memory().total >> 20,
                storage_mb=self._effective_storage_mb or _UNLIMITED,
                workdir=config.workdir,
                env=self._startup_env(),
                network_mode="public" if self._network_is_public else "no-network",
            )
        except ValidationError as error:
            raise TaskError(f"{self.environment_name}: {describe(error)}") from None

    def _check_limits(self, enforced: Mapping[LimitName, Enforcement]) -> None:
        for limit, resource in _RESOURCES.items():
            if self._resource_value(resource) and enforced[limit] != "kernel":
                problem = f"there is no hard {resource} limit here. `tmax-gym doctor` has the fix."
                if self._resource_mode(resource) == ResourceMode.LIMIT:
                    raise SandboxError(problem)
                self.logger.warning(problem)


def _is_public(policy: NetworkPolicy) -> bool:
    return policy.network_mode == NetworkMode.PUBLIC
