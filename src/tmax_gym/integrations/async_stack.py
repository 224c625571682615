"""A stack for callers on an event loop, who run several commands at once and may be cancelled."""

import asyncio
import math
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from tmax_gym.errors import SandboxError, TaskError
from tmax_gym.sandbox.protocol import Process, Result, Sandbox
from tmax_gym.stacks.blueprint import Blueprint
from tmax_gym.stacks.stack import Stack
from tmax_gym.tasks.model import MAIN

_T = TypeVar("_T")
Listener = Callable[[str, Literal["stdout"]], Awaitable[None]]

_TURN_SECONDS = 0.02  # How long one command may keep other calls waiting.
# A silent command is asked less often as it ages, so that hundreds of them cost little.
_PAUSE_SHARE, _LONGEST_PAUSE = 0.02, 0.25


class _Output:
    """Gathers a command's output. A listener gets it a line at a time."""

    def __init__(self, listener: Listener | None) -> None:
        self._listener, self._data, self._told = listener, bytearray(), 0

    async def add(self, data: bytes) -> None:
        self._data += data
        while self._listener and b"\n" in data and (end := self._data.find(b"\n", self._told) + 1):
            await self._tell(end)

    async def finish(self) -> str:
        await self._tell(len(self._data))
        return self._data.decode(errors="replace")

    async def _tell(self, end: int) -> None:
        if self._listener and end > self._told:
            line, self._told = self._data[self._told : end], end
            await self._listener(line.decode(errors="replace"), "stdout")


@dataclass
class _Command:
    service: str
    process: Process
    timeout: float
    output: _Output | None


class AsyncStack:
    """A sandbox takes one call at a time, so each stack has a thread that makes them in order.

    It is a daemon, unlike a pool's, so that Ctrl-C does not wait for an image to be built.
    """

    def __init__(self) -> None:
        self._stack: Stack | None = None
        self._closed = False
        self._calls = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()
        self._commands: set[asyncio.Task[Result]] = set()
        threading.Thread(target=self._serve, name="tmax-gym-stack", daemon=True).start()

    async def start(self, make: Callable[[], Stack]) -> None:
        def start() -> None:
            self._stack = make()

        await self._in_turn(start)

    @property
    def blueprint(self) -> Blueprint:
        return self._started().blueprint

    def known(self, service: str | None) -> str:
        """Its name. Raises TaskError if there is no such service."""
        if (name := service or MAIN) not in self.blueprint.parts:
            raise TaskError(f"{self.blueprint.label} has no service named {name}")
        return name

    async def call(self, action: Callable[[Stack], _T]) -> _T:
        """Once begun, an action runs to its end even if its caller is cancelled."""
        return await self._in_turn(lambda: action(self._started()))

    async def run(
        self, service: str, process: Process, timeout: float | None, listener: Listener | None
    ) -> tuple[Result, str]:
        """How it ended, and all that it printed. At the timeout it is killed.

        If the caller is cancelled it runs on, unheard and untimed, as after `docker exec`.
        """
        command = _Command(service, process, timeout or math.inf, output := _Output(listener))
        self._commands.add(task := asyncio.create_task(self._follow(command)))
        task.add_done_callback(self._forget)
        try:
            return await asyncio.shield(task), await output.finish()
        finally:
            command.timeout, command.output = math.inf, None

    def close(self) -> None:
        """Does not wait. A stack that is still starting is removed as soon as it is up."""
        self._closed = True
        self._calls.put(None)

    def _started(self) -> Stack:
        if not self._stack:
            raise SandboxError("the environment did not start")
        return self._stack

    async def _follow(self, command: _Command) -> Result:
        def spawn(stack: Stack) -> tuple[Sandbox, int]:
            sandbox = stack.sandbox(command.service)  # A service that restarts gets another.
            return sandbox, sandbox.spawn(command.process)

        try:
            sandbox, job = await self.call(spawn)
        except TaskError as error:  # There is no such user.
            if command.output:
                await command.output.add(f"{error}\n".encode())
            return Result(None, b"")
        started = time.monotonic()
        while True:
            age = time.monotonic() - started
            late = age >= command.timeout
            result = await self._in_turn(sandbox.follow, job, _TURN_SECONDS, late)
            if result.output and command.output:
                await command.output.add(result.output)
            if late or not result.timed_out:
                return result
            if not result.output:
                await asyncio.sleep(min(age * _PAUSE_SHARE, _LONGEST_PAUSE))

    def _forget(self, task: asyncio.Task[Result]) -> None:
        self._commands.discard(task)
        with suppress(asyncio.CancelledError):
            task.exception()  # Else asyncio reports how an abandoned command lost its sandbox.

    async def _in_turn(self, function: Callable[..., _T], *arguments: object) -> _T:
        if self._closed:
            raise SandboxError("the environment has been stopped")
        future = Future[_T]()
        self._calls.put((lambda: function(*arguments), future))
        return await asyncio.wrap_future(future)

    def _serve(self) -> None:
        for function, future in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)
        if self._stack:
            self._stack.close()
