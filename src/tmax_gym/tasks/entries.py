"""A task as it is listed: its id, its columns and where its files are. Nothing is unpacked."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

NAMESPACE = "tmax/"


def as_id(name: str) -> str:
    """A task's name without its organisation, in a form that Gymnasium takes as it is."""
    name = unicodedata.normalize(
        "NFC", name.rpartition("/")[2]
    )  # macOS may have split accents off.
    return re.sub(r"-(v\d+)$", r"_\1", re.sub(r"[^\w.-]", "_", name))


@dataclass(frozen=True)
class Entry:
    id: str
    folder: str  # On this machine, or else inside `pack`.
    pack: str = ""
    task_set: str = ""  # The source that it came from.
    revision: str = ""
    benchmark: bool = False
    metadata: Mapping[str, Any] = field(default_factory=dict)
    unsupported: str = ""  # Features that it needs and that we lack.
    problem: str = ""  # Why it is no task at all.

    @property
    def columns(self) -> dict[str, Any]:
        """What filters and weights can go by."""
        ours = {
            "task_id": self.id,
            "task_set": self.task_set,
            "revision": self.revision,
            "benchmark": self.benchmark,
            "unsupported": self.unsupported,
        }
        return {**ours, **self.metadata, **ours}

    def to_json(self) -> str:
        return json.dumps(vars(self), default=str)  # TOML and parquet also have dates.

    @classmethod
    def from_json(cls, text: str) -> "Entry":
        return cls(**json.loads(text))

    @classmethod
    def all_from_json(cls, texts: Sequence[str]) -> list["Entry"]:
        """Three times as fast, which a listing needs."""
        import orjson  # The keeper loads this module, and lacks that.

        try:
            return [cls(**values) for values in map(orjson.loads, texts)]
        except orjson.JSONDecodeError:  # It refuses NaN, and half a surrogate pair.
            return list(map(cls.from_json, texts))
