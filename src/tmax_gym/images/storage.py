"""Reads the index of buildah's storage. It has no command that lists layers."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

_IMAGES, _LAYERS = "overlay-images/images.json", "overlay-layers/layers.json"


class Storage:
    """As it was when this object was made."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # In this order: a layer is there before any image that has it.
        self._images = _by_id(folder / _IMAGES)
        self._layers = _by_id(folder / _LAYERS)

    @staticmethod
    def index_size(folder: Path) -> int:
        with suppress(FileNotFoundError):
            return sum((folder / name).stat().st_size for name in (_IMAGES, _LAYERS))
        return 0

    def packed_sizes(self) -> dict[str, int]:
        return {name: layer.get("diff-size", 0) for name, layer in self._layers.items()}

    def layers_of(self, image_id: str) -> Iterator[str]:
        """Topmost first."""
        return self._down_from(self._images[image_id].get("layer"))

    def link(self, layer: str) -> str:
        """A short name of the layer's files, relative to the folder of all layers."""
        return "l/" + (self._folder / "overlay" / layer / "link").read_text().strip()

    def paths(self, layer: str) -> list[Path]:
        """All that the layer takes space with."""
        headers = self._folder / "overlay-layers" / f"{layer}.tar-split.gz"
        return [self._folder / "overlay" / layer, *[headers] * headers.exists()]

    def leftovers(self, tags: Collection[str], before: float) -> list[str]:
        """The images that hold older layers which none with those tags has. Children come first."""
        layers = {image_id: list(self.layers_of(image_id)) for image_id in self._images}
        needed = {
            layer
            for image_id, image in self._images.items()
            if any(name.removesuffix(":latest") in tags for name in image.get("names", ()))
            for layer in layers[image_id]
        }
        found = [
            image_id
            for image_id, own in reversed(layers.items())
            if own and own[0] not in needed and self._time_of(own[0]) < before
        ]
        return sorted(found, key=lambda image_id: -len(layers[image_id]))

    def last_steps(self, start: float, tag: str) -> list[str]:
        """The images with that tag or none, whose top layer is newer and has none above it."""
        tops = self._layers.keys() - {layer.get("parent") for layer in self._layers.values()}
        return [
            image_id
            for image_id, image in reversed(self._images.items())
            if {*image.get("names", ())} <= {f"{tag}:latest"}
            and image.get("layer") in tops
            and self._time_of(image["layer"]) >= start
        ]

    def orphans(self, before: float) -> list[list[str]]:
        """The older layers of each pull that was cut short, as digests from the lowest up."""
        taken = {image.get("layer") for image in self._images.values()}
        taken |= {layer.get("parent") for layer in self._layers.values()}
        return [
            [self._layers[below]["diff-digest"] for below in self._down_from(top)][::-1]
            for top, layer in self._layers.items()
            if top not in taken and "diff-digest" in layer and self._time_of(top) < before
        ]

    def _down_from(self, layer: str | None) -> Iterator[str]:
        while layer and layer in self._layers:
            yield layer
            layer = self._layers[layer].get("parent")

    def _time_of(self, layer: str) -> float:
        return datetime.fromisoformat(self._layers[layer]["created"]).timestamp()


def _by_id(path: Path) -> dict[str, dict[str, Any]]:
    try:
        return {entry["id"]: entry for entry in json.loads(path.read_bytes())}
    except FileNotFoundError:
        return {}
