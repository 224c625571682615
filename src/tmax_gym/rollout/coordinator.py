"""The Ray actor that admits episodes. If it dies its hosts die too, and all starts afresh."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from tmax_gym.errors import SandboxError
from tmax_gym.host.progress import report
from tmax_gym.rollout import cluster, peaks
from tmax_gym.rollout.admission import Node, Request, Sizes, choose
from tmax_gym.rollout.host import MOST_EPISODES, GivenBack, Host

_TICK_SECONDS, _SLOW_TICK_SECONDS, _IMAGES_SECONDS = 0.2, 1, 60
_STUCK_SECONDS = 2  # With no episode ending, leases may be waiting for each other.
_OVERTAKEN_SECONDS = 30  # After that, smaller episodes no longer go before one that waits.
_MOST_OVERTAKEN = 16  # Or each call would try every task that waits on every node.
_STARTING_SECONDS = 15
_CPUS_PER_HOST = 8  # A host is one Python, and so does one thing at a time.
_MEMORY_SHARE = 0.75
_MOST_FAILED_HOSTS = 3
_NO_NODE = "no node has CPUs and fits `gpu_nodes` and `resource`"
# A ticket, its peaks and its fault. With neither, it was given back before its end.
Ending = tuple[str, peaks.Peaks | None, str | None]
Placed = tuple[str, str, str]  # The host's id, its node's, and that node's shortfall.


class NoRoomError(SandboxError):
    """No node can take an episode, and waiting has not helped."""


@dataclass(frozen=True)
class Settings:
    gpu_nodes: bool
    resource: str | None
    max_nodes: int | None
    memory_mb: float | None
    patience: float
    peaks_file: Path


@dataclass
class _Claim:
    request: Request
    holder: str
    placed: "asyncio.Future[Placed]"
    since: float = field(default_factory=time.monotonic)
    node: Node | None = None
    host: Any = None


class Coordinator:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        cluster.outlast_sandboxes()
        self._settings, self._sizes = settings, Sizes(peaks.load(settings.peaks_file))
        self._unsaved: dict[peaks.Key, peaks.Peaks] = {}
        self._nodes: dict[str, Node] = {}
        self._hosts: dict[str, dict[Any, int]] = {}  # By node, each with its number of episodes.
        self._failed_hosts: Counter[str] = Counter()
        self._last_failure = ""
        self._waiting: dict[str, _Claim] = {}
        self._running: dict[str, _Claim] = {}
        self._given_back = GivenBack()
        self._holders: dict[str, Any] = {}
        self._started = self._last_end = time.monotonic()
        self._chores: set[asyncio.Task[None]] = set()
        self._saving = asyncio.Lock()
        self._find_nodes(ray.nodes())  # type: ignore[no-untyped-call]
        if not self._nodes:
            report(f"waiting up to {settings.patience:g} s, since {_NO_NODE}")
        self._in_background(self._keep_house())

    async def admit(
        self, request: Request, holder: str, token: list[Any], endings: Sequence[Ending] = ()
    ) -> Placed | None:
        """Takes `endings` back, and waits for room. None asks for the token, which dies with its
        holder. Tokens and hosts travel only when needed: Ray counts references by further calls.
        """
        await self.release(endings)
        if request.ticket in self._given_back:
            raise SandboxError("the episode was given back")
        # Ray sends a call again if its connection has dropped.
        if known := self._waiting.get(request.ticket) or self._running.get(request.ticket):
            return await known.placed
        if holder not in self._holders:
            if not token:
                return None
            self._holders[holder] = token[0]
        claim = _Claim(request, holder, asyncio.get_running_loop().create_future())
        self._waiting[request.ticket] = claim
        self._dispatch()
        return await claim.placed

    async def host_of(self, ticket: str) -> Any:
        if not (claim := self._running.get(ticket)):
            raise SandboxError("the episode has lost its seat")
        return claim.host

    async def release(self, endings: Sequence[Ending]) -> None:
        for ending in endings:
            self._end(*ending)
        if endings:
            self._dispatch()

    async def status(self) -> dict[str, Any]:
        nodes = [
            {"id": node.id, "cpus": node.cpus, "memory_mb": node.memory_mb}
            | {"running": len(node.admitted), **(vars(node.load) if node.load else {})}
            for node in self._nodes.values()
        ]
        return {"running": len(self._running), "waiting": len(self._waiting), "nodes": nodes}

    async def close(self) -> None:
        for chore in self._chores:
            chore.cancel()
        self._nodes.clear()
        for ticket in list(self._waiting):  # Or Ray would try those calls again, and say so.
            self._end(ticket, None, None)
        await self._save_peaks()
        closing = (host.close.remote() for hosts in self._hosts.values() for host in hosts)
        await asyncio.gather(*closing, return_exceptions=True)

    def _end(self, ticket: str, measured: peaks.Peaks | None, fault: str | None) -> None:
        self._given_back.add(ticket)
        if waiting := self._waiting.pop(ticket, None):
            waiting.placed.set_exception(SandboxError("the episode was given back"))
        if not (claim := self._running.pop(ticket, None)) or not claim.node:
            return
        if measured:
            self._sizes.learn(task := claim.request.task, measured)
            if task[0]:  # A task of no source could not be told from another next time.
                self._unsaved[task] = peaks.merged(self._unsaved.get(task), measured)
        claim.node.release(ticket, "" if measured else fault)
        if claim.host in (hosts := self._hosts.get(claim.node.id, {})):
            hosts[claim.host] -= 1
            if not measured:
                claim.host.end.remote(ticket)
        self._last_end = time.monotonic()

    def _dispatch(self) -> None:
        now, refused = time.monotonic(), set[object]()
        silent = (n for n in self._nodes.values() if not (n.load or self._failed_hosts[n.id]))
        if now < self._started + _STARTING_SECONDS and any(silent):
            return  # Or the first node to answer would get every episode.
        has_runs = self._waiting and any(c.request.kind == "run" for c in self._running.values())
        for claim in list(self._waiting.values()):
            request = claim.request
            idle_for = now - max(self._last_end, claim.since)
            in_full = request.in_full or request.unpacked
            likeness = request.task, request.kind, in_full, idle_for > _STUCK_SECONDS
            if likeness in refused or (request.kind == "run" and "run" in refused):
                continue
            if node := choose(self._nodes.values(), request, self._sizes, likeness[-1]):
                self._place(self._waiting.pop(request.ticket), node)
                has_runs = has_runs or request.kind == "run"
                continue
            bars_others = now > claim.since + _OVERTAKEN_SECONDS or len(refused) > _MOST_OVERTAKEN
            refused |= {likeness, bars_others and request.kind}
            failed = (self._failed_hosts[node] >= _MOST_FAILED_HOSTS for node in self._nodes)
            will_change = request.kind == "run" and has_runs
            if (self._nodes and all(failed)) or (
                idle_for > self._settings.patience and not will_change
            ):
                self._waiting.pop(request.ticket).placed.set_exception(self._no_room(request))

    def _place(self, claim: _Claim, node: Node) -> None:
        hosts = self._hosts[node.id]
        if not hosts or min(hosts.values()) >= MOST_EPISODES:
            self._add_host(node)
        claim.node, claim.host = node, min(hosts, key=hosts.__getitem__)
        hosts[claim.host] += 1
        node.admit(claim.request, self._sizes)
        self._running[claim.request.ticket] = claim
        shortfall = node.shortfall(claim.request)
        claim.placed.set_result((claim.host._actor_id.hex(), node.id, shortfall))

    def _no_room(self, request: Request) -> NoRoomError:
        reasons = [
            f"{node.id[:8]}: {node.obstacle(request, self._sizes, True)}"
            for node in self._nodes.values()
        ]
        why = "; ".join(reasons[:5]) or _NO_NODE
        return NoRoomError(f"there is no room for {request.task[1]} ({why}). {self._last_failure}")

    def _find_nodes(self, listed: list[dict[str, Any]]) -> None:
        settings = self._settings
        fitting = {
            node["NodeID"]: resources
            for node in listed
            if node["Alive"] and (resources := node["Resources"]).get("CPU")
            if settings.gpu_nodes or not resources.get("GPU")
            if not settings.resource or resources.get(settings.resource)
        }
        for gone in self._nodes.keys() - fitting.keys():
            del self._nodes[gone], self._hosts[gone]
        for node_id, resources in fitting.items():
            if node_id not in self._nodes and len(self._nodes) < (settings.max_nodes or math.inf):
                memory = settings.memory_mb or _MEMORY_SHARE * resources["memory"] / 2**20
                self._nodes[node_id] = Node(node_id, resources["CPU"], memory)
                self._hosts[node_id] = {}
        for node in self._nodes.values():
            while len(self._hosts[node.id]) < math.ceil(node.cpus / _CPUS_PER_HOST):
                self._add_host(node)

    def _add_host(self, node: Node) -> None:
        actor = cluster.actor_on(node.id, Host, max_concurrency=MOST_EPISODES + 32)
        cpus = node.cpus / math.ceil(node.cpus / _CPUS_PER_HOST)
        host = actor.remote(cpus, node.cpus)
        self._hosts[node.id][host] = 0
        self._in_background(self._watch(node, host))

    async def _watch(self, node: Node, host: Any) -> None:
        listed_at = -math.inf
        try:
            while True:
                if time.monotonic() > listed_at + _IMAGES_SECONDS:
                    on_their_way = {request.image for request, _ in node.admitted.values()}
                    node.images = await host.images.remote() | on_their_way
                    listed_at = time.monotonic()
                load = await host.load.remote()
                if host is next(iter(self._hosts.get(node.id, ())), None):
                    node.observe(load)
                self._failed_hosts[node.id] = 0
                await asyncio.sleep(_TICK_SECONDS)
        except RayError as error:
            self._hosts.get(node.id, {}).pop(host, None)
            node.load = None
            self._failed_hosts[node.id] += 1
            self._last_failure = f"A host on {node.id[:8]} has failed: {error}"
            ray.kill(host)

    async def _keep_house(self) -> None:
        while True:
            for _ in range(round(_SLOW_TICK_SECONDS / _TICK_SECONDS)):
                await asyncio.sleep(_TICK_SECONDS)
                self._dispatch()
            with suppress(RayError):
                self._find_nodes(await asyncio.to_thread(ray.nodes))
            active = {claim.holder for claim in (self._waiting | self._running).values()}
            self._holders = {name: self._holders[name] for name in active & self._holders.keys()}
            for holder, token in self._holders.items():
                self._in_background(self._check(holder, token))
            if not self._saving.locked():
                self._in_background(self._save_peaks())

    async def _check(self, holder: str, token: Any) -> None:
        try:
            await token
        except RayError:
            self._holders.pop(holder, None)
            for ticket, claim in (self._waiting | self._running).items():
                if claim.holder == holder:
                    self._end(ticket, None, None)

    async def _save_peaks(self) -> None:
        async with self._saving:
            new, self._unsaved = self._unsaved, {}
            try:
                if new:
                    await asyncio.to_thread(peaks.add, self._settings.peaks_file, new)
            except (SandboxError, OSError) as error:  # No reason to stop a run.
                report(f"the peaks of {len(new)} tasks are not kept: {error}")

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        self._chores.add(task := asyncio.create_task(work))
        task.add_done_callback(self._chores.discard)
