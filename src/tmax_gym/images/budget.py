"""Keeps a store within its disk budget, by evicting the images that were used least recently."""

import gc
import itertools
import os
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Protocol

from filelock import FileLock

from tmax_gym.errors import SandboxError
from tmax_gym.host.progress import report
from tmax_gym.images import batches
from tmax_gym.images.holds import Holds
from tmax_gym.images.records import Record
from tmax_gym.tasks.config import megabytes

VARIABLE = "TMAX_GYM_IMAGE_BUDGET"
# Shares of the space that images could take: what is free, and what they have.
_DEFAULT_SHARE, _LARGEST_SHARE = 0.75, 0.9
_ON_AN_UNSEEN_DISK = 20 << 30
# For a moment a new layer has three more copies on the disk: the changed files, and two tars.
_COPIES = 3.1
_GRACE_SECONDS = 1  # A sandbox that was closed a moment ago still holds its image.
_RECENT, _UNKNOWN_PEAK = 8, 3 << 30


class Evictable(Protocol):
    """What a budget needs of a store. Sizes are in bytes."""

    def own_records(self) -> dict[str, Record]: ...

    def used(self, records: Mapping[str, Record]) -> int: ...

    def free(self) -> int | None:
        """None if the disk is another machine's."""

    def last_use(self, key: str) -> float: ...

    def evict(self, key: str) -> bool:
        """False if the image is in use, or could not be had again."""

    def drop_leftovers(self, before: float, running: Collection[str]) -> None:
        """Remove what builds stored before that time, and no image needs, stored or `running`."""


class Budget:
    def __init__(self, store: Evictable, folder: Path) -> None:
        self._store, self._jobs = store, Holds(folder / "jobs")
        self._lock = FileLock(folder / "locks" / "budget")

    def limit(self, used: int) -> int:
        named, free = named_size(VARIABLE), self._store.free()
        if free is None:
            return _ON_AN_UNSEEN_DISK if named is None else named
        if named is None:
            return int((free + used) * _DEFAULT_SHARE)
        return min(named, int((free + used) * _LARGEST_SHARE))

    @contextmanager
    def room(self, key: str, unlike: Collection[str]) -> Iterator[None]:
        """For making one image. Evicts, and waits for other such jobs while that is not enough.

        Its size is guessed from the latest images, but not from those that it is `unlike`.
        """
        with ExitStack() as job:
            in_the_way, patient_until = None, time.monotonic() + _GRACE_SECONDS
            for attempt in itertools.count():
                with self._lock:
                    running, patient = self._jobs.sweep(), time.monotonic() < patient_until
                    if running != in_the_way and self._admits(running, unlike, patient):
                        job.enter_context(self._jobs.hold(key))
                        break
                if not attempt:
                    gc.collect()  # A dropped env holds its images while it is in a reference cycle.
                in_the_way = running or None
                time.sleep(0.1)
            yield
        with self._lock:  # The guess may have been too low.
            if not self._trim(self._store.own_records(), 0):
                report(f"the images that cannot be evicted take more than {VARIABLE} allows")

    def drop_leftovers(self) -> None:
        """But none of a job that is still running."""
        with self._lock:
            starts = map(self._jobs.last_use, running := self._jobs.sweep())
            self._store.drop_leftovers(min(starts, default=time.time()), running)

    def _admits(self, running: set[str], unlike: Collection[str], patient: bool) -> bool:
        records = self._store.own_records()
        limit, peaks = self.limit(self._store.used(records)), _peaks(records, unlike)
        jobs, peak = len(running) + 1, max(peaks[-_RECENT:], default=0)
        if running and jobs * (peak or _UNKNOWN_PEAK) > limit / 2:  # Do not empty the store.
            return False
        # One of the jobs may be as large as any before. That is no reason to wait or to refuse.
        self._trim(records, min(max(peaks, default=0) + (jobs - 1) * peak, limit // 2))
        if self._trim(records, jobs * peak):
            return True
        if running or patient:
            return False
        others = (key for key in records if key not in unlike)
        if any(self._store.last_use(key) >= batches.kept_since() for key in others):
            raise batches.NoRoomError(
                f"no room for more images within the budget of {limit / 2**20:,.0f} MB ({VARIABLE})"
            )
        return True  # An episode must be able to run.

    def _trim(self, records: dict[str, Record], spare: int) -> bool:
        """Evicts, also from `records`, until that much is to spare. False if it cannot be."""
        store, began = self._store, batches.kept_since()

        def fits() -> bool:
            used = store.used(records)
            return used + spare <= self.limit(used)

        def evict_one() -> bool:
            bases = _bases(records)  # Their layers would stay anyway.
            for last_use, key in sorted((store.last_use(k), k) for k in records.keys() - bases):
                if last_use < began and store.evict(key):
                    del records[key]
                    return True
            return False

        if fits():
            return True
        self.drop_leftovers()
        while not fits():
            if not evict_one():
                return False
        return True


def named_size(variable: str) -> int | None:
    """In bytes."""
    if not (size := os.environ.get(variable, "").strip()):
        return None
    try:
        return megabytes(size) << 20
    except ValueError as error:
        raise SandboxError(f"{variable}: {error}") from None


def _peaks(records: Mapping[str, Record], unlike: Collection[str]) -> list[int]:
    """What each image took while it was being stored, from the oldest on."""
    owners = Counter(layer for record in records.values() for layer in record.sizes)

    def peak(record: Record) -> int:
        own = [size for layer, size in record.sizes.items() if owners[layer] == 1]
        return sum(own) + int(_COPIES * max(own, default=1))

    alike = (records[key] for key in records.keys() - _bases(records) - {*unlike})
    return [*map(peak, sorted((each for each in alike if each.sizes), key=lambda each: each.made))]


def _bases(records: Mapping[str, Record]) -> set[str]:
    return {key for record in records.values() for key in record.bases}
