"""A running environment: the main sandbox with its terminal, and the services beside it."""

import secrets
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tmax_gym.errors import TaskError
from tmax_gym.sandbox.patience import Patience
from tmax_gym.sandbox.protocol import LimitName, Process, Sandbox, Usage
from tmax_gym.stacks.blueprint import Blueprint
from tmax_gym.stacks.side import SideService
from tmax_gym.stacks.startup import await_health, start_entrypoint
from tmax_gym.tasks.model import MAIN
from tmax_gym.terminal import modes
from tmax_gym.terminal.shell import support_files


@dataclass(frozen=True)
class ShellSettings:
    process: Process  # Its folder, variables and user.
    mode: modes.Mode = "commands"
    max_output_chars: int = 10_000


@dataclass
class _Starter:
    """Apart from the stack, so that a service which restarts itself does not keep that alive."""

    blueprint: Blueprint
    way_out: bool
    group: str = field(default_factory=lambda: secrets.token_hex(8))

    def start(self, service: str, **changes: Any) -> Sandbox:
        spec = self.blueprint.parts[service].spec_in(self.group, self.way_out)
        return self.blueprint.backend.start(replace(spec, **changes))


class Stack:
    """Making one returns once every service is up and healthy. Else it raises, and leaves none."""

    def __init__(self, blueprint: Blueprint, shell: ShellSettings) -> None:
        self.blueprint = blueprint
        self._starter = _Starter(blueprint, blueprint.environment.network)
        self._sides: dict[str, SideService] = {}
        self._final_usage: Usage | None = None
        self.terminal = self._start_main(shell)
        self.main = self.terminal.sandbox
        try:
            self._start_services()
        except BaseException:
            self.close()
            raise

    @property
    def has_network(self) -> bool:
        return self.blueprint.parts[MAIN].has_way_out(self._starter.way_out)

    def sandbox(self, service: str) -> Sandbox:
        return self.main if service == MAIN else self._sides[service].sandbox

    def set_network(self, way_out: bool | None) -> None:
        """For a phase of the episode. None means the environment's own mode."""
        way_out = self.blueprint.environment.network if way_out is None else way_out
        if way_out != self._starter.way_out:
            self._starter.way_out = way_out
            for name, part in self.blueprint.parts.items():
                self.sandbox(name).set_network(part.has_way_out(way_out))

    def usage(self, exact: bool = False) -> Usage:
        """Of all services together. Raises SandboxError if one was lost to something outside."""
        main = self._final_usage or self.main.usage(exact)
        if not self._sides:
            return main
        parts = [main, *(side.sandbox.usage(exact) for side in self._sides.values())]
        hits: Counter[LimitName] = Counter()
        for part in parts:
            hits.update(part.limits_hit)
        ram, disk = sum(p.peak_ram_mb for p in parts), sum(p.peak_disk_mb for p in parts)
        return Usage(
            round(ram, 1),
            round(disk, 1),
            hits,
            starved_seconds=max(p.starved_seconds for p in parts),
        )

    def seconds_to_casualty(self) -> float | None:
        """How long the side services lasted that have crashed or met our default limit, if any."""
        return max((side.lasted for side in self._sides.values() if side.casualty()), default=None)

    def require_steady(self, seconds: float) -> None:
        """Raises TaskError if that befalls one in this time, with nobody's help."""
        patience = Patience(seconds, lambda: self.usage().starved_seconds)
        while not patience.is_over():
            time.sleep(0.05)
            for side in self._sides.values():
                side.require_unharmed()

    def stop_main(self) -> None:
        """So that nothing the agent left running acts on the other services any more."""
        self._final_usage = self.main.usage(exact=True)
        self.terminal.close()

    def close(self) -> None:
        self.terminal.close()
        for side in self._sides.values():
            side.close()

    def _start_main(self, shell: ShellSettings) -> modes.Terminal:
        main = modes.main_process(shell.mode, shell.process)
        try:
            sandbox = self._starter.start(MAIN, main=main, support_files=support_files())
        except TaskError as error:
            if "executable file" in str(error):
                raise TaskError(
                    f"the image of {self.blueprint.label} has no bash on its PATH. The agent's "
                    "shell and the verifier need it, as they do in Harbor"
                ) from None
            raise
        try:
            return modes.open_terminal(shell.mode, sandbox, main, shell.max_output_chars)
        except BaseException:
            sandbox.close()
            raise

    def _start_services(self) -> None:
        blueprint, healthy = self.blueprint, set[str]()
        for name, part in blueprint.parts.items():
            for other, condition in part.service.depends_on.items():
                if condition == "service_healthy":
                    if not blueprint.parts[other].health_check:
                        raise TaskError(f"{name} waits for {other}, which has no health check")
                    self._await_health(other, healthy)
                elif condition == "service_completed_successfully" and other != MAIN:
                    self._sides[other].await_completion(part.service.image.build_timeout)
            if name == MAIN:
                start_entrypoint(self.main, part.spec.main)
            else:
                self._sides[name] = SideService(part.service, partial(self._starter.start, name))
        for name in blueprint.parts:
            self._await_health(name, healthy)
        if check := blueprint.environment.health_check:
            await_health(lambda: self.main, blueprint.settings(), check, blueprint.label)
        for side in self._sides.values():
            side.await_settled()

    def _await_health(self, name: str, healthy: set[str]) -> None:
        part = self.blueprint.parts[name]
        if part.health_check and name not in healthy:
            side = self._sides.get(name)
            sandbox = side.require_not_failed if side else lambda: self.main
            await_health(sandbox, part.spec.main, part.health_check, f"the service {name}")
            healthy.add(name)
