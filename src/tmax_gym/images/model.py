"""An image that is ready to start."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Image:
    key: str  # Names the image to the backend that prepared it.
    env: Mapping[str, str]
    workdir: str
    user: str
    entrypoint: Sequence[str]
