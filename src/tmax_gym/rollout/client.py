"""A process's side of the pool: it asks for a seat, brings the task there, and gives it back."""

import asyncio
import concurrent.futures
import os
import secrets
import threading
import warnings
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError

from tmax_gym.envs.options import parse_options
from tmax_gym.envs.stage import load
from tmax_gym.errors import SandboxError
from tmax_gym.images.recipes import recipe_key
from tmax_gym.rollout.admission import Kind, Needs, Request, Size, is_memory_kill
from tmax_gym.rollout.coordinator import Ending, NoRoomError
from tmax_gym.rollout.host import Order
from tmax_gym.rollout.parcels import Parcel
from tmax_gym.rollout.peaks import Peaks
from tmax_gym.tasks.entries import Entry

T = TypeVar("T")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 30
_LOOP_NAME = "tmax-gym pool"
_NO_TIME_LIMIT = (
    "a task has no agent timeout, so in benchmark mode its episodes may never end. "
    'The option limits={"agent_timeout": SECONDS} gives one'
)


class PoolClosedError(NoRoomError):
    """No retry can help."""


@dataclass
class Job:
    """A task with its options, read once for all of its episodes."""

    parcel: Parcel
    options: dict[str, Any]
    declared: Size
    image: str
    needs: Needs
    deliveries: dict[str, "asyncio.Future[Entry]"] = field(default_factory=dict)  # By host.

    @classmethod
    def of(cls, entry: Entry, options: dict[str, Any]) -> "Job":
        """Raises TaskError for a task that no node could run."""
        task = load(entry, checked := parse_options(options))
        if checked.benchmark_mode and not task.agent.timeout:
            warnings.warn(_NO_TIME_LIMIT, stacklevel=1)
        limits = [service.limits for service in task.services]
        declared = Size(
            sum(each.memory_mb for each in limits), sum(each.disk_mb for each in limits)
        )
        main = task.environment.main
        beside = (s.limits.cpus or 0 for s in task.environment.services.values() if s is not main)
        needs = Needs((main.limits.cpus or 1) + sum(beside), main.limits.memory_mb)
        return cls(Parcel.of(entry), options, declared, recipe_key(main.image), needs)

    @classmethod
    async def read(cls, entry: Entry, options: dict[str, Any]) -> "Job":
        return await asyncio.to_thread(cls.of, entry, options)

    @property
    def published(self) -> Size | None:
        metadata = self.parcel.entry.metadata
        if "peak_ram_mb_at_least" in metadata:
            return self.declared
        ram, disk = map(metadata.get, ("peak_ram_mb", "peak_disk_mb"))
        if not isinstance(ram, int | float):
            return None
        return Size(ram, disk if isinstance(disk, int | float) else self.declared.disk_mb)


class Ticket:
    """The right to one episode. Whoever has made it gives it back, whatever happens."""

    def __init__(self, client: "Client") -> None:
        self.id, self._client, self._is_out = secrets.token_hex(8), client, True
        self.node, self.fault, self.shortfall = "", "", ""
        self.given_host: Any = None

    @property
    def host(self) -> Any:
        self._client.require_open()
        return self.given_host

    def give_back(self, peaks: Peaks | None = None, fault: str | None = None) -> None:
        was_out, self._is_out = self._is_out, False
        self.fault = self.fault or fault or ""
        if was_out:
            self._client.release((self.id, peaks, fault))


class Client:
    def __init__(self, coordinator: Any) -> None:
        self._coordinator, self.is_closed = coordinator, False
        # Ray tells those who hold an object when the process that made it has died.
        self._name, self._token = secrets.token_hex(8), ray.put(None)
        self._node = ray.get_runtime_context().get_node_id()
        self._hosts: dict[str, Any] = {}
        self._endings: list[Ending] = []  # Only our loop's thread touches them.

    @property
    def coordinator(self) -> Any:
        self.require_open()
        return self._coordinator

    def require_open(self) -> None:
        """With Ray shut down, a call to an actor would start a new one."""
        if self.is_closed or not ray.is_initialized():
            raise PoolClosedError("the pool is closed")

    def release(self, ending: Ending) -> None:
        """On our loop it saves a call, by going with a request for a seat that follows at once."""
        if threading.current_thread().name == _LOOP_NAME:
            self._endings.append(ending)
            asyncio.get_running_loop().call_soon(lambda: self._send(self._take_endings()))
        else:
            self._send([ending])

    async def seat(self, ticket: Ticket, job: Job, kind: Kind, failed: Ticket | None) -> Order:
        """Waits for room on a host, and has the task's files there. `failed` is the last try."""
        entry = job.parcel.entry
        in_full = bool(failed and is_memory_kill(failed.fault))
        task, avoid = (entry.task_set, entry.id), failed.node if failed else ""
        request = Request(
            *(ticket.id, kind, task, job.declared, job.published, job.image, avoid, in_full),
            needs=job.needs,
            unpacked=job.options.get("benchmark_mode", False),
        )
        with remote_faults():
            placed = await self.coordinator.admit.remote(
                request, self._name, [], self._take_endings()
            )
            placed = placed or await self.coordinator.admit.remote(
                request, self._name, [self._token]
            )
            host_id, ticket.node, ticket.shortfall = placed
            if host_id not in self._hosts:
                self._hosts[host_id] = await self.coordinator.host_of.remote(ticket.id)
            ticket.given_host = self._hosts[host_id]
            if host_id not in job.deliveries:
                job.deliveries[host_id] = asyncio.ensure_future(self._deliver(job.parcel, ticket))
            try:
                there = await asyncio.shield(job.deliveries[host_id])
            except Exception:
                job.deliveries.pop(host_id, None)
                raise
        allowed = job.options.get("allow_env", ())
        variables = {name: os.environ.get(name) for name in allowed}
        return Order(ticket.id, there, job.parcel.digest, job.image, job.options, variables)

    def _take_endings(self) -> list[Ending]:
        endings, self._endings = self._endings, []
        return endings

    def _send(self, endings: list[Ending]) -> None:
        if endings:
            with suppress(PoolClosedError):
                self.coordinator.release.remote(endings)

    async def _deliver(self, parcel: Parcel, ticket: Ticket) -> Entry:
        entry: Entry | None = await ticket.host.find.remote(parcel, ticket.node == self._node)
        if not entry:
            contents = await asyncio.to_thread(parcel.contents)
            entry = await ticket.host.receive.remote(parcel, contents)
        assert entry
        return entry


@contextmanager
def remote_faults() -> Iterator[None]:
    """Raises what an actor has raised as itself, and the loss of an actor as SandboxError."""
    try:
        yield
    except RayTaskError as error:
        raise error.cause from None
    except RayError as error:
        raise SandboxError(f"an actor of the pool was lost: {error}") from None


async def pause_before(attempt: int) -> None:
    """The first attempt is 0."""
    if attempt:
        await asyncio.sleep(min(_FIRST_PAUSE * 3 ** min(attempt - 1, 9), _LONGEST_PAUSE))


def in_background(work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    """On a loop of our own, so that it goes on while the caller does something else."""
    return asyncio.run_coroutine_threadsafe(work, _loop(os.getpid()))


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    future = in_background(work)
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C.


@cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=_LOOP_NAME, daemon=True).start()
    return loop
