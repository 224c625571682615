"""Decides which node has room for an episode. It knows nothing of Ray."""

import math
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from tmax_gym.rollout.load import Load
from tmax_gym.rollout.peaks import Key, Peaks, merged

HEADROOM = 1.3
_HELPERS_MB = 8  # What a sandbox costs outside its own limit.
_GUESS_MB, _DISK_GUESS_MB = 32, 256
_ENOUGH_TO_GUESS = 8  # Measured tasks of one source.
_SPARE_MEMORY, _SPARE_DISK_MB = 0.08, 1024  # Ray kills workers when 5% of the memory is left.
_YOUNG_SECONDS = 2  # Until then, what an episode uses may not show in its node's load.
_CROWDED, _CROWDED_STARTS_PER_CPU = 4, 4  # The latter is for each second.
_MOST_STRIKES, _REST_SECONDS = 8, 10

# A run's episodes end by themselves. A lease's may wait for one that is not admitted yet, and
# those of a vector always do.
Kind = Literal["run", "lease", "vector"]


@dataclass(frozen=True)
class Size:
    memory_mb: float
    disk_mb: float


@dataclass(frozen=True)
class Needs:
    """What a task declares for its agent to work with."""

    cpus: float = 1
    memory_mb: float = 0


@dataclass(frozen=True)
class Request:
    ticket: str
    kind: Kind
    task: Key
    declared: Size
    published: Size | None = None  # The peaks that its source gives.
    image: str = ""
    avoid: str = ""  # The node on which it has just failed.
    in_full: bool = False  # It was killed for memory, so the peaks that we know are too low.
    needs: Needs = Needs()
    unpacked: bool = False  # In benchmark mode: all that it declares is kept for it.


class Sizes:
    """What an episode is expected to use."""

    def __init__(self, known: dict[Key, Peaks]) -> None:
        self._known: dict[str, dict[str, Peaks]] = defaultdict(dict)
        self._usual: dict[str, tuple[int, Size]] = {}
        for (task_set, task_id), peaks in known.items():
            self._known[task_set][task_id] = peaks

    def learn(self, task: Key, peaks: Peaks) -> None:
        self._known[task[0]][task[1]] = merged(self._known[task[0]].get(task[1]), peaks)

    def of(self, request: Request) -> Size:
        declared, (task_set, task_id) = request.declared, request.task
        if peaks := self._known[task_set].get(task_id):
            seen: Size | None = Size(
                math.inf if peaks["ram_at_ceiling"] else peaks["peak_ram_mb"],
                math.inf if peaks["disk_at_ceiling"] else peaks["peak_disk_mb"],
            )
        else:
            seen = request.published or self._usual_in(task_set)
        if not seen and request.kind == "run":
            # Each small task that is measured halves the doubt, so that a new source gets going.
            others = [each["peak_ram_mb"] for each in self._known[task_set].values()]
            seen = Size(max([declared.memory_mb / 2 ** len(others), *others]), _DISK_GUESS_MB)
        seen = seen or Size(_GUESS_MB, _GUESS_MB)
        memory = math.inf if request.in_full or request.unpacked else seen.memory_mb * HEADROOM
        disk = min(declared.disk_mb, seen.disk_mb * HEADROOM)
        return Size(min(declared.memory_mb, memory) + _HELPERS_MB, disk)

    def _usual_in(self, task_set: str) -> Size | None:
        """What 95% of its measured tasks stay within."""
        if (count := len(tasks := self._known[task_set])) < _ENOUGH_TO_GUESS:
            return None
        if count > 1.1 * self._usual.get(task_set, (0, None))[0]:
            columns = (
                [p[name] for p in tasks.values()] for name in ("peak_ram_mb", "peak_disk_mb")
            )
            self._usual[task_set] = count, Size(*(sorted(c)[count * 95 // 100] for c in columns))
        return self._usual[task_set][1]


@dataclass
class Node:
    id: str
    cpus: float
    memory_mb: float  # For sandboxes.
    load: Load | None = None
    images: set[str] = field(default_factory=set)
    admitted: dict[str, tuple[Request, float]] = field(default_factory=dict)  # With the time.
    _crowding: float = 0
    _most: float = math.inf
    _strikes: int = 0
    _unpacked: set[str] = field(default_factory=set)
    _claimed: tuple[float, float, float] | None = None  # Memory, of the young alone, and disk.
    _next_start: float = 0
    _rested_at: float = 0
    _halved_at: float = -math.inf

    def observe(self, load: Load) -> None:
        self.load, self._claimed = load, None
        self._crowding += (load.crowding - self._crowding) / 3

    def admit(self, request: Request, sizes: Sizes) -> None:
        memory, young, disk = self._claims(sizes)
        size, now = sizes.of(request), time.monotonic()
        self._claimed = memory + size.memory_mb, young + size.memory_mb, disk + size.disk_mb
        self._next_start = now + 1 / (_CROWDED_STARTS_PER_CPU * self.cpus)
        self.admitted[request.ticket] = request, now
        self.images.add(request.image)
        if request.unpacked:
            self._unpacked.add(request.ticket)

    def release(self, ticket: str, fault: str | None) -> None:
        """`fault` is empty if it was scored, and None if it says nothing of this node."""
        if self.admitted.pop(ticket, None) is None:
            return
        self._claimed, now = None, time.monotonic()
        self._unpacked.discard(ticket)
        self._next_start = 0  # One that takes its place adds nothing to the crowd.
        if fault == "":
            self._strikes, self._most = 0, self._most + 1 / self.cpus
        elif fault:
            self._strikes += 1
            self._rested_at = now + _REST_SECONDS * (self._strikes >= _MOST_STRIKES)
            if is_from_packing(fault) and now > self._halved_at + _REST_SECONDS:
                self._most, self._halved_at = max(1, len(self.admitted) // 2), now

    def obstacle(self, request: Request, sizes: Sizes, is_stuck: bool) -> str:
        """Why it cannot start here now, if anything."""
        if not self.load:
            return "it has not answered yet"
        (memory, young, disk), size = self._claims(sizes), sizes.of(request)
        # Or a task that is larger than the node, or than what idle leases leave, would never run.
        is_alone = not self.admitted or (
            is_stuck and all(each.kind != "run" for each, _ in self.admitted.values())
        )
        needed = size if self.admitted else Size(_GUESS_MB, _GUESS_MB)
        spare = _SPARE_MEMORY * self.load.total_mb
        if self.load.available_mb - young - needed.memory_mb < spare:
            return f"it has {self.load.available_mb:,.0f} MB of memory left"
        # Episodes that never end by themselves cannot be waited for.
        must_start = is_alone or request.kind == "vector" or (is_stuck and request.kind == "lease")
        if self.load.free_disk_mb - disk * (not must_start) - needed.disk_mb < _SPARE_DISK_MB:
            return f"it has {self.load.free_disk_mb:,.0f} MB of disk left"
        if must_start:
            return ""
        if memory + size.memory_mb > self.memory_mb:
            return f"its episodes may need all of its {self.memory_mb:,.0f} MB of memory"
        if request.unpacked or self._unpacked:
            taken = sum(each.needs.cpus for each, _ in self.admitted.values())
            if round(taken + request.needs.cpus, 3) > self.cpus:
                return f"its episodes declare {taken:g} of its {self.cpus:g} CPUs"
        is_crowded = self._crowding > _CROWDED and len(self.admitted) >= 2 * self.cpus
        if len(self.admitted) >= self._most or (is_crowded and time.monotonic() < self._next_start):
            return "it is short of CPU"
        return ""

    def shortfall(self, request: Request) -> str:
        """What it has too little of for an unpacked episode, even for that one alone."""
        needs, memory_mb = request.needs, self.load.total_mb if self.load else math.inf
        lacks = {"CPU": needs.cpus > self.cpus, "memory": needs.memory_mb > memory_mb}
        return " and ".join(name for name, short in lacks.items() if short and request.unpacked)

    def cost(self, request: Request) -> tuple[bool, bool, float]:
        """A node that has the image may be about twice as full as one that has not."""
        fullness = (len(self.admitted) + self.cpus) / self.cpus
        is_resting = time.monotonic() < self._rested_at
        return (
            is_resting,
            self.id == request.avoid,
            fullness * (1 if request.image in self.images else 2.5),
        )

    def _claims(self, sizes: Sizes) -> tuple[float, float, float]:
        if not self._claimed:
            since = time.monotonic() - _YOUNG_SECONDS
            found = [(sizes.of(request), at > since) for request, at in self.admitted.values()]
            self._claimed = (
                sum(size.memory_mb for size, _ in found),
                sum(size.memory_mb for size, is_young in found if is_young),
                sum(size.disk_mb for size, _ in found),
            )
        return self._claimed


def choose(nodes: Collection[Node], request: Request, sizes: Sizes, is_stuck: bool) -> Node | None:
    if request.unpacked:
        nodes = [node for node in nodes if not node.shortfall(request)] or nodes
    with_room = (node for node in nodes if not node.obstacle(request, sizes, is_stuck))
    return min(with_room, key=lambda node: node.cost(request), default=None)


def is_from_packing(fault: str) -> bool:
    return "short of CPU" in fault or is_memory_kill(fault)


def is_memory_kill(fault: str) -> bool:
    """By the kernel, or by Ray."""
    return "ran out of memory" in fault or "running low on memory" in fault
