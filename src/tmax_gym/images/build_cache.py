"""BuildKit's cache keeps an image's layers on the disk after the image has gone."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from filelock import FileLock

from tmax_gym.errors import SandboxError
from tmax_gym.host.engine import Engine, engine_faults
from tmax_gym.images.notes import Notes
from tmax_gym.images.recipes import BuildError

_AT_ONCE, _ENDING_SECONDS = 200, 20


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
        began = datetime.fromisoformat(self._engine.api.info()["SystemTime"])
        patience = 0
        try:
            yield
        except BuildError as error:
            # The step that met it must go, and is in use until the engine has ended the build.
            patience = _ENDING_SECONDS * bool(error.mishap)
            raise
        finally:
            deadline = time.monotonic() + patience
            while not self.prune(ours_since=began) and time.monotonic() < deadline:
                time.sleep(0.25)

    def prune(self, ours_since: datetime | None = None) -> bool:
        """False if some could not go yet."""
        if self._engine.is_podman:
            return True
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
            idle = [entry["ID"] for entry in ours if not (entry["Shared"] or entry["InUse"])]
            for start in range(0, len(idle), _AT_ONCE):
                self._engine.api.prune_builds({"id": "|".join(idle[start : start + _AT_ONCE])})
            return len(idle) == sum(not entry["Shared"] for entry in ours)
        return False
