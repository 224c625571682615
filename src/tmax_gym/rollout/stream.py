"""Plays samples of tasks on the pool, and gives each one's record as it finishes."""

import asyncio
import pickle
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ray import cloudpickle

from tmax_gym.errors import SandboxError, TmaxGymError
from tmax_gym.rollout.agents import SHIPPED, AgentSpec
from tmax_gym.rollout.client import (
    Client,
    Job,
    Ticket,
    in_background,
    pause_before,
    remote_faults,
    wait_for,
)
from tmax_gym.rollout.coordinator import NoRoomError
from tmax_gym.rollout.deadline import OnTheClock
from tmax_gym.rollout.modes import options_for
from tmax_gym.runs.records import PEAK_COLUMNS, Record, failure, new_record
from tmax_gym.tasks.entries import Entry

_MOST_REPEATS_FOR_CPU = 2
_MOST_FAILURES_OF_A_TASK = 3  # In a row, each after all its retries.
_MOST_FAILURES = 50  # In a row, and none of them a task's: then the fault is not in the tasks.


@dataclass
class _Group:
    entry: Entry
    job: "asyncio.Future[Job]"
    agent: bytes
    failures: int = 0
    has_scored: bool = False


class Stream:
    """Iterate over it once. Leaving the loop early ends the episodes that are running."""

    def __init__(
        self,
        client: Client,
        entries: Sequence[Entry],
        samples_of: Callable[[str], Sequence[int]],
        agent: AgentSpec,
        options: dict[str, Any],
        concurrency: int,
        retries: int,
    ) -> None:
        self._client, self._entries, self._samples_of = client, entries, samples_of
        self._agent, self._pickled, self._options = agent, _pickled(agent), options
        self._concurrency, self._retries = concurrency, retries
        self._failures = 0
        self.total = sum(len(samples_of(entry.id)) for entry in entries)
        self.set_aside: dict[str, str] = {}  # Tasks whose other samples are not tried, and why.

    def __iter__(self) -> Iterator[Record]:
        # Bounded, so that a slow reader holds the pool back instead of filling our memory.
        finished: asyncio.Queue[Record | Exception] = asyncio.Queue(self._concurrency)
        work = in_background(self._play_all(finished))

        async def next_finished() -> Record | Exception:
            """Once Ray is shut down, the calls that are under way never return."""
            while True:
                self._client.require_open()
                with suppress(TimeoutError):
                    async with asyncio.timeout(1):
                        return await finished.get()

        try:
            for _ in range(self.total):
                if isinstance(record := wait_for(next_finished()), Exception):
                    raise record
                yield record
        finally:
            work.cancel()

    def groups(self) -> Iterator[list[Record]]:
        """All of a task's samples at once, in their order."""
        growing: dict[str, list[Record]] = defaultdict(list)
        for record in self:
            growing[task_id := record["task_id"]].append(record)
            if len(growing[task_id]) == len(self._samples_of(task_id)):
                yield sorted(growing.pop(task_id), key=lambda each: each["sample"])

    async def _play_all(self, finished: "asyncio.Queue[Record | Exception]") -> None:
        episodes = self._episodes()

        async def work() -> None:
            try:
                for group, sample in episodes:
                    await finished.put(await self._settle(group, sample))
            except Exception as error:
                await finished.put(error)

        await asyncio.gather(*(work() for _ in range(min(self._concurrency, self.total))))

    def _episodes(self) -> Iterator[tuple[_Group, int]]:
        for entry in self._entries:
            if samples := self._samples_of(entry.id):
                options = options_for(entry, self._options)
                job = asyncio.ensure_future(Job.read(entry, options))
                agent = self._agent.for_task(entry.id)
                pickled = self._pickled if agent is self._agent else _pickled(agent)
                if options["benchmark_mode"]:
                    pickled = pickle.dumps(OnTheClock(pickled))
                group = _Group(entry, job, pickled)
                yield from ((group, sample) for sample in samples)

    async def _settle(self, group: _Group, sample: int) -> Record:
        if self._failures >= _MOST_FAILURES:
            raise SandboxError(
                f"{self._failures} episodes in a row have failed: {self._last_error}"
            )
        blank, failed = new_record(group.entry, sample), None
        if why := self.set_aside.get(group.entry.id):
            return blank | {"outcome": "set_aside", "error": why}
        for attempt in range(self._retries + 1):
            await pause_before(attempt)
            ticket = Ticket(self._client)
            # An endless loop is starved too, and must not get try after try.
            may_repeat = attempt < min(self._retries, _MOST_REPEATS_FOR_CPU)
            record = blank | await self._try(ticket, group, sample, failed, may_repeat)
            record["attempts"], failed = attempt + 1, ticket
            if record["outcome"] != "sandbox_error" or group.entry.id in self.set_aside:
                break
        self._count(group, record)
        return record

    async def _try(
        self, ticket: Ticket, group: _Group, sample: int, failed: Ticket | None, may_repeat: bool
    ) -> Record:
        record: Record = {}
        try:
            order = await self._client.seat(ticket, await asyncio.shield(group.job), "run", failed)
            with remote_faults():
                record = await ticket.host.play.remote(order, sample, group.agent, may_repeat)
            if ticket.shortfall:
                record["reset_info"]["shortfall"] = ticket.shortfall
        except NoRoomError:
            raise
        except TmaxGymError as error:
            record = failure(error)
        finally:
            is_scored = record.get("reward") is not None
            ticket.give_back(
                {name: record[name] for name in PEAK_COLUMNS} if is_scored else None,
                record["error"] if record.get("outcome") == "sandbox_error" else None,
            )
        return record

    def _count(self, group: _Group, record: Record) -> None:
        if record["reward"] is not None:
            group.failures, group.has_scored, self._failures = 0, True, 0
            return
        is_the_tasks = record["outcome"] == "task_error"
        group.failures += record["outcome"] not in ("agent_error", "model_error")
        if (is_the_tasks and not group.has_scored) or group.failures >= _MOST_FAILURES_OF_A_TASK:
            self.set_aside.setdefault(group.entry.id, record["error"])
        # Many samples of one task fail together, so they count as one.
        if not is_the_tasks and group.failures <= 1:
            self._failures, self._last_error = self._failures + 1, record["error"]


def _pickled(agent: AgentSpec) -> bytes:
    """The code of a module that is not installed travels with it, since the nodes may lack it."""
    module = sys.modules.get(getattr(agent.target, "__module__", ""))
    file = getattr(module, "__file__", None) or ""
    installed = (sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib"))
    is_ours = agent.name in SHIPPED
    if by_value := bool(file) and not is_ours and not file.startswith(tuple(installed)):
        cloudpickle.register_pickle_by_value(module)  # type: ignore[no-untyped-call]
    try:
        return bytes(cloudpickle.dumps(agent))  # type: ignore[no-untyped-call]
    except Exception as error:
        raise ValueError(
            f"the agent {agent.name} cannot be sent to the nodes: {error}. Give a class instead, "
            "and make what cannot be pickled in its __init__"
        ) from None
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)  # type: ignore[no-untyped-call]
