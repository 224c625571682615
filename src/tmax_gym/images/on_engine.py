"""The Docker backend's images. Of the engine's, only those that we put there are ever removed."""

import hashlib
import re
import shutil
import socket
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import docker.errors

from tmax_gym.errors import SandboxError
from tmax_gym.host import paths
from tmax_gym.host.engine import Engine, engine_faults
from tmax_gym.host.platforms import this_platform
from tmax_gym.host.progress import printable
from tmax_gym.host.room import free_bytes
from tmax_gym.images import buildkit, contexts, recipes
from tmax_gym.images.base import Store
from tmax_gym.images.build_cache import BuildCache
from tmax_gym.images.bundled import MAKER_IMAGE, Bundled
from tmax_gym.images.engine_layers import apportion, layer_names, step_sizes
from tmax_gym.images.holds import HeldError
from tmax_gym.images.logins import find_login
from tmax_gym.images.mishaps import Mishaps
from tmax_gym.images.model import Image, Stored
from tmax_gym.images.recipes import STALLED, TAG_PREFIX, BuildError
from tmax_gym.images.records import Record, layer_sizes
from tmax_gym.images.registries import repository
from tmax_gym.tasks.model import STARTER_IMAGE, ImageRecipe

ROLE_LABEL = "tmax-gym.role"  # On our containers and volumes.
_NAME_LABEL = "tmax-gym.name"
_BUSY = re.compile(r"too ?many ?requests|\b(429|50[234])\b", re.IGNORECASE)
_LOAD_SECONDS = 3600
_CONFLICT = 409


class EngineImages(Store):
    """Each of ours has a tag of TAG_PREFIX and its key. `Image.key` is the engine's id."""

    def __init__(self, engine: Callable[[], Engine]) -> None:
        self._engine = engine

    @property
    def folder(self) -> Path:
        info = self._engine().info  # Podman's id is new each time.
        place = f"{info['Name']} {info['DockerRootDir']}"
        return paths.home() / "engines" / hashlib.sha256(place.encode()).hexdigest()[:16]

    @property
    def platform(self) -> str:
        return self._engine().platform

    def ensure_bundled(self, bundled: Bundled) -> Image:
        return self.ensure(ImageRecipe(bundled.name), bundled.name)

    def find(self, key: str, recipe: ImageRecipe | None = None) -> Image | None:
        names = [TAG_PREFIX + key]
        if recipe and not (recipe.context or recipes.bundled(recipe)):
            names.insert(0, str(recipe.name))
        found = next(filter(None, map(self._engine().find_image, names)), None)
        return _image(found) if found else None

    def stored(self) -> list[Stored]:
        names = {key: record.name for key, record in self.records.all().items()}
        found = (
            Stored(key, names.get(key) or _label(image), round(image["Size"] / 2**20, 1))
            for key, image in self._tagged().items()
        )
        return sorted(found, key=lambda image: image.name)

    def save(self, image: Image, file: Path) -> None:
        with engine_faults("copy an image from the engine"):
            self._engine().save_image(image.key, file)

    def own_records(self) -> dict[str, Record]:
        records, tagged = self.records.all(), self._tagged()  # The user may have removed some.
        return {key: record for key, record in records.items() if key in tagged}

    def used(self, records: Mapping[str, Record]) -> int:
        return sum(layer_sizes(records).values())

    def free(self) -> int | None:
        info = self._engine().info
        if sys.platform == "linux" and info["Name"] == socket.gethostname():
            with suppress(OSError):
                return free_bytes(Path(info["DockerRootDir"]))
        return None

    def drop_leftovers(self, before: float, running: Collection[str]) -> None:
        """Each build has dropped its own, unless it was killed."""
        for folder in (self.folder / "work").glob("*"):
            if folder.name not in running:
                shutil.rmtree(folder, ignore_errors=True)
        BuildCache(self._engine(), self.folder).prune()

    def _base_names(self, recipe: ImageRecipe) -> list[str]:
        if recipes.bundled(recipe):
            return [] if self._can_fetch_packages() else [MAKER_IMAGE]
        if self._must_build_here(recipe):
            return []
        # BuildKit could not pull these with the user's log-in. Podman heeds no syntax line.
        syntax = re.findall(r"(?i)\A#\s*syntax\s*=\s*(\S+)", recipes.dockerfile(recipe))
        return super()._base_names(recipe) + syntax * (not self._engine().is_podman)

    def _pull(self, key: str, recipe: ImageRecipe) -> Record:
        with engine_faults(f"pull the image {(name := str(recipe.name))}"):
            recipes.pull_patiently(partial(_pull, self._engine(), recipe), recipe.build_timeout)
            self._engine().api.tag(name, TAG_PREFIX + key)
            return self._describe(key, name, [name])

    def _build(self, key: str, recipe: ImageRecipe, name: str, bases: Mapping[str, str]) -> Record:
        if self._must_build_here(recipe):
            return self._build_here(key, recipe, name)
        return self._build_there(key, recipe, recipes.context(recipe), name, bases, self._bridged())

    def _build_bundled(self, key: str, bundled: Bundled, bases: Mapping[str, str]) -> Record:
        here = self._can_fetch_packages()
        with self._scratch(key) as folder:
            context = (bundled.make_context if here else bundled.make_portable_context)(folder)
            recipe, entries = ImageRecipe(context=context), contexts.as_saved(context)
            if not (here or self._bridged()):
                return self._build_here(key, recipe, bundled.name)
            return self._build_there(key, recipe, entries, bundled.name, bases, network=not here)

    def _load(self, key: str, name: str, write: Callable[[Path], None]) -> Record:
        with self._scratch(key) as path, engine_faults(f"load the image {name}"):
            write(path)
            with path.open("rb") as file:
                options = {"params": {"quiet": "1"}, "data": file, "timeout": _LOAD_SECONDS}
                messages = list(self._engine().messages("/images/load", **options))
            for problem in filter(None, (message["error"] for message in messages)):
                raise SandboxError(printable(f"the engine refused the image {name}: {problem}"))
            if not self.find(key):  # It came with no name.
                said = "".join(message.get("stream", "") for message in messages)
                self._engine().api.tag(said.split()[-1], TAG_PREFIX + key)
            return self._describe(key, name)

    def _discard(self, key: str) -> None:
        engine, record = self._engine(), self.records.get(key)
        if found := engine.find_image(TAG_PREFIX + key):
            with engine_faults(f"remove the image {key}"):
                if engine.api.containers(all=True, filters={"ancestor": found["Id"]}):
                    raise HeldError
                for tag in [*(record.tags if record else ()), TAG_PREFIX + key]:
                    # By now the user may have given that name to an image of their own.
                    if (named := engine.find_image(tag)) and named["Id"] == found["Id"]:
                        _untag(engine, tag)
        self.records.notes.forget(key)
        BuildCache(engine, self.folder).prune()

    def _discard_the_rest(self) -> None:
        api = self._engine().api
        with engine_faults("remove our volumes"):
            for volume in api.volumes({"label": ROLE_LABEL})["Volumes"] or ():
                api.remove_volume(volume["Name"])

    def _tagged(self) -> dict[str, Mapping[str, Any]]:
        with engine_faults("list the engine's images"):
            images = self._engine().api.images()
        return {
            tag.removeprefix(TAG_PREFIX).removesuffix(":latest"): image
            for image in images
            for tag in image.get("RepoTags") or ()
            if tag.startswith(TAG_PREFIX)
        }

    def _can_fetch_packages(self) -> bool:
        """conda's packages hold links and names that only Linux can put on its disk."""
        return sys.platform == "linux" and this_platform() == self.platform

    def _bridged(self) -> bool:
        with engine_faults("list the engine's networks"):
            return bool(self._engine().api.networks(names=["^bridge$"]))

    def _must_build_here(self, recipe: ImageRecipe) -> bool:
        """An engine without a bridge could give a build only its host's network, or none."""
        runs_commands = re.search(r"(?im)^\s*RUN\b", recipes.dockerfile(recipe))
        return bool(runs_commands) and not (recipes.uses_starter(recipe) or self._bridged())

    def _build_here(self, key: str, recipe: ImageRecipe, name: str) -> Record:
        if sys.platform != "linux":
            raise SandboxError(f"building {name} needs the engine's bridge network, which is off")
        from tmax_gym.images.store import ImageStore

        image = (native := ImageStore()).ensure(recipe, name)
        return self._load(key, name, lambda file: native.save(image, file))

    def _build_there(
        self,
        key: str,
        recipe: ImageRecipe,
        entries: Sequence[contexts.Entry],
        name: str,
        bases: Mapping[str, str],
        network: bool,
    ) -> Record:
        engine = self._engine()
        with engine_faults(f"make the image {name}"):
            for base, base_key in bases.items():
                # The starter's name may be on another version's image. An imported one has none.
                if "@" not in base and (base == STARTER_IMAGE or not engine.find_image(base)):
                    engine.api.tag(TAG_PREFIX + base_key, base, force=True)
                    self.records.add_tag(base_key, base)
            with BuildCache(engine, self.folder).building():
                tag, labels, mishaps = (
                    TAG_PREFIX + key,
                    {_NAME_LABEL: name},
                    Mishaps(entries, self.free),
                )
                try:
                    buildkit.build(engine, recipe, entries, tag, labels, network, mishaps)
                except BuildError:
                    if engine.find_image(tag):  # It was finished before it could be stopped.
                        engine.api.remove_image(tag, force=True)
                    raise
            users = [base for base, base_key in bases.items() if not self.records.get(base_key)]
            return self._describe(key, name, users_bases=users)

    def _describe(
        self, key: str, name: str, tags: Sequence[str] = (), users_bases: Iterable[str] = ()
    ) -> Record:
        engine = self._engine()
        if not (found := engine.find_image(TAG_PREFIX + key)):
            raise SandboxError(f"the engine reported no error, but has no image {name}")
        layers, size = layer_names(found), found["Size"]
        steps = step_sizes(engine.api.history(found["Id"]) or (), len(layers))
        for base in filter(None, map(engine.find_image, users_bases)):  # Not ours to count.
            if (below := layer_names(base)) == layers[: len(below)]:
                layers, size = layers[len(below) :], size - base["Size"]
        sizes = apportion(layers, size, steps, layer_sizes(self.records.all()))
        return Record(_image(found), name, [*tags], [], round(found["Size"] / 2**20, 1), sizes)

    @contextmanager
    def _scratch(self, key: str) -> Iterator[Path]:
        """A path with nothing there yet, for whoever holds that key's lock."""
        shutil.rmtree(folder := self.folder / "work" / key, ignore_errors=True)
        try:
            folder.mkdir(parents=True)
            yield folder / "image"
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _pull(engine: Engine, recipe: ImageRecipe, left: float, stall: float) -> None:
    deadline, name = time.monotonic() + left, str(recipe.name)
    login = found.for_engine() if (found := find_login(repository(name))) else {}
    try:
        with closing(engine.pull(name, recipe.platform, login, stall)) as messages:
            for message in messages:
                if problem := message["error"]:
                    raise BuildError("", problem, is_busy=bool(_BUSY.search(problem)))
                if time.monotonic() > deadline:
                    raise BuildError("", "", timed_out=True)
    except TimeoutError:
        raise BuildError("", "", mishap=STALLED) from None


def _untag(engine: Engine, tag: str) -> None:
    try:
        engine.api.remove_image(tag)
    except docker.errors.APIError as error:
        if error.status_code == _CONFLICT:
            raise HeldError from None
        raise


def _image(found: Mapping[str, Any]) -> Image:
    return Image.from_config(found["Id"], found.get("Config") or {})


def _label(image: Mapping[str, Any]) -> str:
    return str((image.get("Labels") or {}).get(_NAME_LABEL, ""))
