"""The Ray actor that holds episodes on a node, each in a thread of its own."""

import socket
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray

from tmax_gym.envs.stage import Stage, load
from tmax_gym.errors import SandboxError, TmaxGymError
from tmax_gym.host import paths
from tmax_gym.rollout import cluster
from tmax_gym.rollout.load import Gate, Load
from tmax_gym.rollout.parcels import Contents, Parcel
from tmax_gym.rollout.peaks import Peaks
from tmax_gym.rollout.seats import Recorder, Seat, machine_faults
from tmax_gym.runs.records import Record, failure, new_record
from tmax_gym.sandbox.backends import close_backends, stored_images
from tmax_gym.sandbox.protocol import Change
from tmax_gym.tasks.entries import Entry
from tmax_gym.tasks.files import File

MOST_EPISODES = 256
_REMEMBERED_TICKETS = 4096
_STAGE_SECONDS = 5


@dataclass(frozen=True)
class Order:
    """What a host needs to begin an episode."""

    ticket: str
    entry: Entry  # As it is on that node.
    digest: str
    image: str
    options: dict[str, Any]
    variables: Mapping[str, str | None]  # Those of `allow_env`, as the caller has them.


class GivenBack:
    """Tickets, since the call that ends one may overtake the call that begins it."""

    def __init__(self) -> None:
        self._tickets: OrderedDict[str, None] = OrderedDict()

    def add(self, ticket: str) -> None:
        self._tickets[ticket] = None
        if len(self._tickets) > _REMEMBERED_TICKETS:
            self._tickets.popitem(last=False)

    def __contains__(self, ticket: str) -> bool:
        return ticket in self._tickets


class Host:
    def __init__(self, cpus: float, node_cpus: float) -> None:
        cluster.outlast_sandboxes()
        self._cpus = cpus
        self._builds, self._starts, self._verifiers = (Gate(cpus, node_cpus) for _ in range(3))
        self._seats: dict[str, Seat] = {}
        self._given_back = GivenBack()
        # A stage, with its hold on the images, lasts until a little after its last episode.
        self._lately: deque[tuple[float, Stage | None]] = deque()
        self._stages: weakref.WeakValueDictionary[str, Stage] = weakref.WeakValueDictionary()
        self._stage_locks: weakref.WeakKeyDictionary[Stage, Any] = weakref.WeakKeyDictionary()
        self._images: set[str] = set()
        self._lock, self._steppers = threading.Lock(), ThreadPoolExecutor(MOST_EPISODES)
        self._node = f"{socket.gethostname()}/{ray.get_runtime_context().get_node_id()[:8]}"
        self._disk = paths.home()
        with suppress(SandboxError):  # Docker needs none.
            self._disk = paths.scratch()

    def load(self) -> Load:
        """The coordinator asks several times a second, so this also keeps house."""
        while self._lately and self._lately[0][0] < time.monotonic():
            self._lately.popleft()
        return Load.measure(self._disk)

    def images(self) -> set[str]:
        self._images = stored_images()
        return self._images

    def find(self, parcel: Parcel, on_senders_machine: bool) -> Entry | None:
        return parcel.find(on_senders_machine)

    def receive(self, parcel: Parcel, contents: Contents) -> Entry:
        return parcel.unpack(contents)

    def play(self, order: Order, sample: int, agent: bytes, may_repeat: bool) -> Record:
        """A whole episode. A fault is in the record.

        With `may_repeat`, so is a timeout that our packing may have caused.
        """
        record, started = new_record(order.entry, sample), time.monotonic()
        record |= {"task_digest": order.digest, "node": self._node, "started_at": time.time()}
        try:
            record["instruction"], record["reset_info"] = self.open(order)
            seat, others = self._seat(order.ticket), len(self._seats) - 1
            Recorder(seat, record).play(agent)
            had_company = max(others, len(self._seats) - 1) >= self._cpus
            if seat.was_starved and may_repeat and had_company:
                raise SandboxError("a command has timed out while the machine was short of CPU")
            record["seconds"] = seat.seconds | {"total": time.monotonic() - started}
        except TmaxGymError as error:
            record |= failure(error)
        finally:
            self.end(order.ticket)
        return record

    def open(self, order: Order) -> tuple[str, dict[str, Any]]:
        seat = Seat(order.options, order.variables, self._verifiers)
        entry, gold = order.entry, getattr(order.entry, "gold", "")
        key = repr([entry.id, entry.folder, gold, order.digest, order.options, order.variables])
        with self._lock:
            if order.ticket in self._given_back:
                raise SandboxError("the episode was given back")
            self._seats[order.ticket] = seat
            fresh = Stage(partial(load, order.entry, seat.options), seat.options)
            stage = self._stages.setdefault(key, fresh)
            first_comes_first = self._stage_locks.setdefault(stage, threading.Lock())
        try:
            with first_comes_first, machine_faults():
                with nullcontext() if order.image in self._images else self._builds.turn():
                    stage.plan()
                self._images.add(order.image)
            with self._starts.turn():
                return seat.begin(stage)
        except BaseException:
            self._stages.pop(key, None)  # Its image may be gone.
            self.end(order.ticket)
            raise

    def step(self, ticket: str, action: str) -> tuple[Any, Peaks]:
        """What an env's `step` gives, and after the last one the peaks."""
        result = (seat := self._seat(ticket)).step(action)
        if seat.peaks:
            result[4]["short_of_cpu"] = seat.was_starved
            self.end(ticket)
        return result, seat.peaks

    def step_all(self, steps: Sequence[tuple[str, str]]) -> list[Any]:
        """`step` for each ticket and action, at once. An exception stands in place of a result."""
        futures = [self._steppers.submit(self.step, *each) for each in steps]
        return [future.exception() or future.result() for future in futures]

    def upload_solution(self, ticket: str, files: Sequence[File] = ()) -> str:
        return self._seat(ticket).upload_solution(files)

    def changes(self, ticket: str, max_bytes: int) -> Sequence[Change] | None:
        return self._seat(ticket).changes(max_bytes)

    def end(self, ticket: str) -> None:
        with self._lock:
            seat = self._seats.pop(ticket, None)
            self._given_back.add(ticket)
        if seat:
            seat.end()
            self._lately.append((time.monotonic() + _STAGE_SECONDS, seat.stage))

    def close(self) -> None:
        """Returns once every sandbox is removed."""
        for ticket in list(self._seats):
            self.end(ticket)
        close_backends()

    def _seat(self, ticket: str) -> Seat:
        if not (seat := self._seats.get(ticket)):
            raise SandboxError("the episode was given back")
        return seat
