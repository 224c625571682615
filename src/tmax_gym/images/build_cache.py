"""BuildKit's cache keeps an image's layers on the disk after the image has gone."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from filelock import FileLock

from tmax_gym.errors import SandboxError
from tmax_gym.host.engine import Engine, engine_faults
from tmax_gym.images.notes import Notes

_AT_ONCE = 200


class BuildCache:
    """Of the entries that our builds made, only those stay that are layers of an image too.

    They take no space of their own, and are the steps that builds share.
    """

    def __init__(self, engine: Engine, folder: Path) -> None:
        self._engine, self._notes = engine, Notes(folder)
        self._lock = FileLock(folder / "locks" / "build-cache")

    @contextmanager
    def building(self) -> Iterator[None]:
        """An entry does not say who made it, so this goes by the time."""
        if self._notes.read("unpruned"):  # A step that met a mishap may be among them.
            self.prune()
        began = datetime.fromisoformat(self._engine.api.info()["SystemTime"])
        try:
            yield
        finally:
            self.prune(ours_since=began)

    def prune(self, ours_since: datetime | None = None) -> None:
        if self._engine.is_podman:
            return
        # What an engine is too busy for is left to its own garbage collection.
        with self._lock, suppress(SandboxError), engine_faults("prune the build cache"):
            earlier = set(self._notes.read("build-cache") or ())
            ours = [
                entry
                for entry in self._engine.build_cache()
                if entry["ID"] in earlier
                or (ours_since and datetime.fromisoformat(entry["CreatedAt"]) >= ours_since)
            ]
            self._notes.write("build-cache", [entry["ID"] for entry in ours])
            self._notes.write("unpruned", any(e["InUse"] and not e["Shared"] for e in ours))
            idle = [entry["ID"] for entry in ours if not (entry["Shared"] or entry["InUse"])]
            for start in range(0, len(idle), _AT_ONCE):
                self._engine.api.prune_builds({"id": "|".join(idle[start : start + _AT_ONCE])})
