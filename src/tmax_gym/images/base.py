"""What both backends' stores do alike: each image is made once, however many processes ask."""

import gc
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from filelock import FileLock

from tmax_gym.errors import SandboxError
from tmax_gym.host.progress import report
from tmax_gym.images import derived, recipes
from tmax_gym.images.archive import Archive
from tmax_gym.images.budget import Budget
from tmax_gym.images.bundled import Bundled
from tmax_gym.images.failures import Failures
from tmax_gym.images.holds import HeldError
from tmax_gym.images.model import Image, Stored
from tmax_gym.images.notes import Notes
from tmax_gym.images.recipes import BUNDLED_KEYS, BuildError, recipe_key
from tmax_gym.images.records import Record, Records
from tmax_gym.tasks.model import STARTER_IMAGE, ImageRecipe


class Store(ABC):
    """See `Images` and `Evictable`. A subclass keeps the layers, and this class the books."""

    needless: Collection[str] = ()  # The keys of images that this backend has no use for.

    @property
    @abstractmethod
    def folder(self) -> Path:
        """For the books."""

    @property
    @abstractmethod
    def platform(self) -> str: ...

    @property
    def records(self) -> Records:
        return Records(self.folder)

    @property
    def failures(self) -> Failures:
        return Failures(self.folder / "failures")

    @property
    def imports(self) -> Notes:
        """The path of the archive that each imported image is in."""
        return Notes(self.folder / "imports")

    @property
    def budget(self) -> Budget:
        return Budget(self, self.folder)

    def key_of(self, recipe: ImageRecipe) -> str:
        """As `stored` lists it."""
        return recipe_key(recipe)

    def ensure(self, recipe: ImageRecipe, label: str) -> Image:
        key = self.key_of(recipe)
        with _disk_faults(label), ExitStack() as use:
            use.enter_context(self.records.uses.hold(key))
            if not (image := self.find(key, recipe)):
                image = self._provide(key, recipe, label)
                gc.collect()  # Errors that libraries caught keep our frames, and so the image.
            weakref.finalize(image, use.pop_all().close)
        return image

    def adopt(self, key: str, archive: Archive) -> bool:
        """Load one image of an archive. False if it is here already."""
        with self.records.uses.hold(key), self._lock(key):
            if self.find(key):
                return False
            try:
                self._load_from(archive, key)
            finally:
                self.failures.forget(key)
            return True

    def discard(self, key: str) -> None:
        """Raises HeldError if it is in use."""
        with self.records.uses.claim(key):
            record = self.records.get(key)
            self._discard(key)
            if record:
                derived.forget(record.image.key)

    def remove(self, keys: Sequence[str], leftovers: bool = False) -> None:
        for key in keys:
            try:
                self.discard(key)
            except HeldError:
                name = record.name if (record := self.records.get(key)) else key
                raise SandboxError(f"{name} is in use by an env or a container") from None
            self.failures.forget(key)
            self.imports.forget(key)
        if leftovers:
            for notes in (self.failures, self.imports):
                for key in notes.keys():  # noqa: SIM118
                    notes.forget(key)
            self._discard_the_rest()

    def own_records(self) -> dict[str, Record]:
        return self.records.all()

    def last_use(self, key: str) -> float:
        return self.records.uses.last_use(key)

    def evict(self, key: str) -> bool:
        archive = self.imports.read(key)
        if key in BUNDLED_KEYS or (archive and not Path(archive).is_file()):
            return False
        try:
            self.discard(key)
        except HeldError:
            return False
        return True

    def _lock(self, key: str) -> FileLock:
        return FileLock(self.folder / "locks" / key)

    def _provide(self, key: str, recipe: ImageRecipe, label: str) -> Image:
        with self._lock(key):
            if image := self.find(key, recipe):
                return image
            self.failures.check(key)
            path = self.imports.read(key)
            if path and Path(path).is_file() and key in (archive := Archive.at(path)).images:
                return self._load_from(archive, key)
            bases = {
                name: ImageRecipe(
                    name, build_timeout=recipe.build_timeout, platform=recipe.platform
                )
                for name in self._base_names(recipe)
            }
            held = [self.ensure(base, name) for name, base in bases.items()]
            keys = {name: self.key_of(base) for name, base in bases.items()}
            verb, name = "building", recipes.image_name(recipe, label)
            if bundled := recipes.bundled(recipe):
                make = partial(self._build_bundled, key, bundled, keys)
            elif recipe.context:
                make = partial(self._build, key, recipe, name, keys)
            else:
                verb, make = "pulling", partial(self._pull, key, recipe)
            image = self._make(key, name, verb, make, recipe, [*keys.values()])
            del held  # Not before: the bases must stay until the build has ended.
            return image

    def _load_from(self, archive: Archive, key: str) -> Image:
        name = archive.images[key].name
        load = partial(self._load, key, name, partial(archive.write_for_docker, key))
        return self._make(key, name, "loading", load, ImageRecipe(), [])

    def _make(
        self,
        key: str,
        name: str,
        verb: str,
        make: Callable[[], Record],
        recipe: ImageRecipe,
        bases: list[str],
    ) -> Image:
        with (
            self.budget.room(key, unlike={*bases, *BUNDLED_KEYS}),
            self.failures.noting(key, name, is_build=bool(recipe.context)),
            _disk_faults(name),
        ):
            started = time.monotonic()
            report(f"{verb} the image {name} (once)")
            try:
                record = make()
            except BuildError as error:
                raise error.blame(name, recipe) from None
            self.records.save(key, replace(record, bases=bases, made=time.time()))
            report(f"{name} is ready ({time.monotonic() - started:.0f} s)")
        return record.image

    def _base_names(self, recipe: ImageRecipe) -> list[str]:
        """The images that must be stored before this one is built."""
        on_starter = bool(recipe.context) and recipes.uses_starter(recipe)
        return [STARTER_IMAGE] * on_starter + recipes.base_images(recipe)

    @abstractmethod
    def find(self, key: str, recipe: ImageRecipe | None = None) -> Image | None: ...

    @abstractmethod
    def stored(self) -> list[Stored]: ...

    @abstractmethod
    def save(self, image: Image, file: Path) -> None:
        """As `docker save` does, but with no name."""

    @abstractmethod
    def used(self, records: Mapping[str, Record]) -> int: ...

    @abstractmethod
    def free(self) -> int | None: ...

    @abstractmethod
    def drop_leftovers(self, before: float, running: Collection[str]) -> None: ...

    @abstractmethod
    def _pull(self, key: str, recipe: ImageRecipe) -> Record: ...

    @abstractmethod
    def _build(self, key: str, recipe: ImageRecipe, name: str, bases: Mapping[str, str]) -> Record:
        """`bases` gives the key of each of `_base_names`."""

    @abstractmethod
    def _build_bundled(self, key: str, bundled: Bundled, bases: Mapping[str, str]) -> Record: ...

    @abstractmethod
    def _load(self, key: str, name: str, write: Callable[[Path], None]) -> Record:
        """`write` makes a file for `docker load`, which gives the image its tag."""

    @abstractmethod
    def _discard(self, key: str) -> None:
        """May raise HeldError. A key with no image is no fault."""

    @abstractmethod
    def _discard_the_rest(self) -> None: ...


@contextmanager
def _disk_faults(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SandboxError(f"cannot store the image {name}: {error}") from error
