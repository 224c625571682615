"""What the leases of one vector env do together, since they all move at once."""

import asyncio
from typing import Any

from tmax_gym.rollout.client import Job, Ticket
from tmax_gym.tasks.entries import Entry

_Steps = list[tuple[str, str]]  # Each ticket with its action.


class Company:
    """It joins the calls that are made in one turn of the event loop."""

    def __init__(self) -> None:
        self._reading: dict[str, asyncio.Task[Job]] = {}  # By task id.
        self._due: dict[Any, tuple[_Steps, asyncio.Task[list[Any]]]] = {}  # By host.

    async def job_of(self, entry: Entry, options: dict[str, Any]) -> Job:
        """A task is read, and sent to a node, once for all who turn to it."""
        if not (reading := self._reading.get(entry.id)):
            reading = self._reading[entry.id] = asyncio.create_task(Job.read(entry, options))
            reading.add_done_callback(lambda _: self._reading.pop(entry.id))
        return await asyncio.shield(reading)

    async def step(self, ticket: Ticket, action: str) -> Any:
        """As `Host.step`, but with one call for each host: a call costs more than a quick step."""
        if (host := ticket.host) not in self._due:
            self._due[host] = [], asyncio.create_task(self._send(host))
        steps, sending = self._due[host]
        steps.append((ticket.id, action))
        place = len(steps) - 1
        if isinstance(result := (await asyncio.shield(sending))[place], BaseException):
            raise result
        return result

    async def _send(self, host: Any) -> list[Any]:
        return list(await host.step_all.remote(self._due.pop(host)[0]))
