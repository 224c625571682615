"""What the keeper is told when it starts."""

from dataclasses import dataclass
from pathlib import Path

from tmax_gym.host.tools import Tools
from tmax_gym.images.records import Records


@dataclass(frozen=True)
class Settings:
    sandboxes: Path  # Shared by all of this user's keepers, each with a folder of its own.
    records: Records
    tools: Tools
