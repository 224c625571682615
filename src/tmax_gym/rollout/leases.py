"""An env whose sandbox is on the pool, for a trainer that owns the policy."""

import asyncio
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import gymnasium as gym
import ray
from gymnasium.error import ResetNeeded

from tmax_gym.envs.env import check_action
from tmax_gym.envs.options import MAX_TEXT_CHARS, parse_options
from tmax_gym.envs.registration import Source, find_task
from tmax_gym.envs.spaces import AnyText
from tmax_gym.errors import SandboxError
from tmax_gym.rollout.admission import Kind
from tmax_gym.rollout.client import (
    Client,
    Job,
    Ticket,
    in_background,
    pause_before,
    remote_faults,
    wait_for,
)
from tmax_gym.rollout.company import Company
from tmax_gym.rollout.coordinator import NoRoomError
from tmax_gym.rollout.peaks import Peaks
from tmax_gym.sandbox.protocol import Change
from tmax_gym.tasks.entries import Entry
from tmax_gym.tasks.files import File

Stepped = tuple[str, float, bool, bool, dict[str, Any]]


class Lease(gym.Env[str, str]):
    """As the local env, with asyncio twins of its methods. It has a seat only during an episode.

    `reset` waits for room, and is retried if the machine fails. A step cannot be, and raises.
    """

    def __init__(
        self,
        client: Client,
        task: Source | Entry,
        options: dict[str, Any],
        retries: int,
        company: Company | None = None,
    ) -> None:
        self.observation_space = AnyText(MAX_TEXT_CHARS)
        self.action_space = AnyText(MAX_TEXT_CHARS)
        self._client, self._options, self._retries = client, options, retries
        self._company = company
        self._kind: Kind = "vector" if company else "lease"
        self.options = parse_options(options)
        self._entry = task if isinstance(task, Entry) else find_task(task)
        self._job: tuple[Entry, Job] | None = None
        self._ticket: Ticket | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        """`options={"task_id": ...}` turns it to another task."""
        return wait_for(self._begin(seed, options or {}))

    async def areset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        return await asyncio.wrap_future(in_background(self._begin(seed, options or {})))

    def step(self, action: str) -> Stepped:
        check_action(action)
        with self._calling() as ticket:
            return self._after(*ray.get(ticket.host.step.remote(ticket.id, action)))

    async def astep(self, action: str) -> Stepped:
        check_action(action)
        with self._calling() as ticket:
            if self._company:
                return self._after(*await self._company.step(ticket, action))
            return self._after(*await ticket.host.step.remote(ticket.id, action))

    def upload_solution(self, files: Sequence[File] = ()) -> str:
        with self._calling() as ticket:
            return str(ray.get(ticket.host.upload_solution.remote(ticket.id, files)))

    def changes(self, max_bytes: int) -> Sequence[Change] | None:
        with self._calling() as ticket:
            changes: list[Change] | None = ray.get(ticket.host.changes.remote(ticket.id, max_bytes))
            return changes

    def close(self) -> None:
        self._give_back()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a lease belongs to its process. Send the pool, and lease from it there")

    async def _begin(self, seed: int | None, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        if unknown := options.keys() - {"task_id"}:
            raise ValueError(f"reset takes the option task_id, not {min(unknown)}")
        self.close()
        if task := options.get("task_id"):
            self._entry = (
                task if isinstance(task, Entry) else await asyncio.to_thread(find_task, task)
            )
        if not self._job or self._job[0] != self._entry:
            read = self._company.job_of if self._company else Job.read
            self._job = self._entry, await read(self._entry, self._options)
        failed = None
        for attempt in range(self._retries + 1):
            await pause_before(attempt)
            self._ticket = ticket = Ticket(self._client)
            self._if_dropped: weakref.finalize[..., Lease] = weakref.finalize(
                self, ticket.give_back
            )
            try:
                with self._calling():
                    order = await self._client.seat(ticket, self._job[1], self._kind, failed)
                    begun: tuple[str, dict[str, Any]] = await ticket.host.open.remote(order)
                    return begun
            except SandboxError as error:
                if attempt == self._retries or isinstance(error, NoRoomError) or not ticket.fault:
                    raise
                failed = ticket
        raise AssertionError

    @contextmanager
    def _calling(self) -> Iterator[Ticket]:
        """After any exception the episode is over, since its step may still be running."""
        if not (ticket := self._ticket):
            raise ResetNeeded("no episode is running: call reset() first")
        try:
            with remote_faults():
                yield ticket
        except BaseException as error:
            if self._ticket is ticket:
                self._give_back(fault=str(error) if isinstance(error, SandboxError) else None)
            raise

    def _after(self, stepped: Stepped, peaks: Peaks) -> Stepped:
        if peaks:
            self._give_back(peaks)
        return stepped

    def _give_back(self, peaks: Peaks | None = None, fault: str | None = None) -> None:
        if ticket := self._ticket:
            self._ticket = None
            self._if_dropped.detach()
            ticket.give_back(peaks, fault)
