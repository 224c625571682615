"""One small file per stored image: enough to start it without asking buildah or a registry."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from tmax_gym.errors import SandboxError
from tmax_gym.host.leases import locked
from tmax_gym.images.model import Image


@dataclass(frozen=True)
class Record:
    image: Image
    name: str  # For people: the image's own name, or the first task that it was built for.
    tags: list[str]
    layers: list[str]  # Topmost first, relative to `Records.layers`.
    size_mb: float


@dataclass(frozen=True)
class Records:
    store: Path

    @property
    def layers(self) -> Path:
        return self.store / "storage" / "overlay"

    def path(self, key: str) -> Path:
        return self.store / "records" / f"{key}.json"

    def get(self, key: str) -> Record | None:
        try:
            fields = json.loads(self.path(key).read_bytes())
        except (FileNotFoundError, json.JSONDecodeError):  # The latter after a power cut.
            return None
        return Record(Image(**fields.pop("image")), **fields)

    def all(self) -> list[Record]:
        found = (self.get(path.stem) for path in (self.store / "records").glob("*.json"))
        return sorted(filter(None, found), key=lambda record: record.name)

    def save(self, record: Record) -> None:
        path = self.path(record.image.key)
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(asdict(record)))
        draft.replace(path)

    @contextmanager
    def use(self, key: str) -> Iterator[Record]:
        """Keep the image from being removed."""
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self.path(key), fcntl.LOCK_SH))
                record = self.get(key)
            except FileNotFoundError:
                record = None
            if record is None:
                raise SandboxError(f"image {key} was removed just before its sandbox started")
            yield record

    def forget(self, record: Record) -> None:
        path = self.path(record.image.key)
        try:
            with locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
                path.unlink()
        except BlockingIOError:
            raise SandboxError(f"{record.name} is in use by a running sandbox") from None
