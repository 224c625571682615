"""The native backend's images, in buildah's storage on the scratch disk."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace
from pathlib import Path

from tmax_gym.errors import SandboxError, UnsupportedTaskError
from tmax_gym.host import paths
from tmax_gym.host.ids import available_ids
from tmax_gym.host.platforms import this_platform
from tmax_gym.host.progress import report
from tmax_gym.host.room import free_bytes
from tmax_gym.host.tools import find_tools, pasta_can_run
from tmax_gym.images import recipes
from tmax_gym.images.base import Store
from tmax_gym.images.buildah import Buildah
from tmax_gym.images.bundled import Bundled
from tmax_gym.images.model import Image, Stored
from tmax_gym.images.recipes import TAG_PREFIX, BuildError, recipe_key
from tmax_gym.images.records import Record, layer_sizes
from tmax_gym.images.registries import full_name
from tmax_gym.images.storage import Storage
from tmax_gym.tasks.model import ImageRecipe

_TRIES = 10  # Another try is cheap: the steps so far are cached.
_MOST_LAYERS = 128  # As in Docker. A few more would not fit the one page of a mount's options.


class ImageStore(Store):
    needless = (recipe_key(recipes.KEEPER_RECIPE),)

    def __init__(self) -> None:
        # Layers hold the ids that they were unpacked with, so each way of mapping ids has its own.
        self._folder = paths.scratch() / f"images-{available_ids().mode}"
        self._folder.mkdir(exist_ok=True)

    @property
    def folder(self) -> Path:
        return self._folder

    @property
    def platform(self) -> str:
        return this_platform()

    def key_of(self, recipe: ImageRecipe) -> str:
        key, has = recipe_key(recipe), self.records.get
        return old if not has(key) and has(old := recipe_key(recipe, as_in_0_1=True)) else key

    def find(self, key: str, recipe: ImageRecipe | None = None) -> Image | None:
        if not (record := self.records.get(key)):
            return None
        if record.layers and not (self.records.layers / record.layers[0]).exists():
            return None  # It was taken for a leftover just as it was recorded.
        return (self._completed(record) if record.image.command is None else record).image

    def stored(self) -> list[Stored]:
        found = (Stored(key, r.name, r.size_mb) for key, r in self.records.all().items())
        return sorted(found, key=lambda image: image.name)

    def save(self, image: Image, file: Path) -> None:
        with self._session() as buildah:
            try:
                buildah.save(TAG_PREFIX + image.key, file)
            except BuildError as error:
                raise SandboxError(f"cannot save the image {image.key}: {error.log}") from None

    def used(self, records: Mapping[str, Record]) -> int:
        measured = layer_sizes(records)
        layers = self._storage().packed_sizes()
        return sum(measured.get(layer, packed) for layer, packed in layers.items())

    def free(self) -> int:
        return free_bytes(self.folder)

    def drop_leftovers(self, before: float, running: Collection[str]) -> None:
        tags = {TAG_PREFIX + key for key in (*running, *self.records.all())}
        with self._session() as buildah:  # Opening one also removes what killed builds left.
            buildah.remove(self._storage().leftovers(tags, before))
            for digests in self._storage().orphans(before):
                buildah.remove_layers(digests)

    def _pull(self, key: str, recipe: ImageRecipe) -> Record:
        name = str(recipe.name)

        def pull(buildah: Buildah) -> list[str]:
            if _import_from_docker(buildah, name, TAG_PREFIX + key):
                return []
            buildah.pull(full_name(name), recipe.build_timeout)
            buildah.tag(full_name(name), TAG_PREFIX + key)
            return [full_name(name)]

        return self._record(key, name, pull)

    def _build(self, key: str, recipe: ImageRecipe, name: str, bases: Mapping[str, str]) -> Record:
        if not (recipe.name or recipes.uses_starter(recipe) or pasta_can_run()):
            # Many set-up scripts ignore a failed download, and would leave a broken image.
            raise SandboxError(
                f"building {name} needs a network, and so read and write access to /dev/net/tun. "
                "Run `tmax-gym doctor` for the fix."
            )

        def build(buildah: Buildah) -> None:
            for base, base_key in bases.items():
                # Each time: the name may be on another version's image. A digest is no name.
                if "@" not in base:
                    buildah.tag(TAG_PREFIX + base_key, base)
                    self.records.add_tag(base_key, base)
            buildah.build(recipe, TAG_PREFIX + key)

        return self._record(key, name, build)

    def _build_bundled(self, key: str, bundled: Bundled, bases: Mapping[str, str]) -> Record:
        def build(buildah: Buildah) -> None:
            context = bundled.make_context(buildah.workspace / "bundled")
            buildah.build(ImageRecipe(context=context), TAG_PREFIX + key, tidy=False)

        return self._record(key, bundled.name, build)

    def _load(self, key: str, name: str, write: Callable[[Path], None]) -> Record:
        def load(buildah: Buildah) -> None:
            write(file := buildah.workspace / "image.tar")
            buildah.load(file, TAG_PREFIX + key)

        return self._record(key, name, load)

    def _discard(self, key: str) -> None:
        if record := self.records.get(key):
            with self._session() as buildah:
                self.records.notes.forget(key)
                buildah.remove(record.tags)

    def _discard_the_rest(self) -> None:
        """The steps of failed builds, and the layers of pulls that were cut short."""
        if (self.folder / "storage").exists():
            with self._session(alone=True) as buildah:
                if not self.records.all():
                    buildah.remove_all()

    def _session(self, alone: bool = False) -> AbstractContextManager[Buildah]:
        return Buildah.session(self.folder, find_tools(), alone)

    def _storage(self) -> Storage:
        return Storage(self.folder / "storage")

    def _record(self, key: str, name: str, make: Callable[[Buildah], list[str] | None]) -> Record:
        """`make` tags the image with its key, and returns any other tags that it gave."""
        tries = 0
        while True:
            try:
                with self._session() as buildah:
                    tags = [TAG_PREFIX + key, *(make(buildah) or ())]
                    return self._describe(buildah, key, name, tags)
            except BuildError as error:
                if (tries := tries + 1) == _TRIES or not error.met_an_eviction():
                    raise

    def _describe(self, buildah: Buildah, key: str, name: str, tags: list[str]) -> Record:
        image_id, config = buildah.inspect(tags[0])
        storage = self._storage()
        known = layer_sizes(self.records.all())
        layers = list(storage.layers_of(image_id))
        if len(layers) > _MOST_LAYERS:
            raise UnsupportedTaskError(f"{name} has {len(layers)} layers: over {_MOST_LAYERS}")
        sizes = {each: known.get(each) or buildah.measure(storage.paths(each)) for each in layers}
        links, size_mb = list(map(storage.link, layers)), round(sum(sizes.values()) / 2**20, 1)
        return Record(Image.from_config(key, config), name, tags, links, size_mb, sizes)

    def _completed(self, record: Record) -> Record:
        """Version 0.1 recorded neither an image's command nor its health check."""
        key = record.image.key
        with self._session() as buildah:
            try:
                image = Image.from_config(key, buildah.inspect(record.tags[0])[1])
            except BuildError as error:
                raise SandboxError(f"cannot read the image {record.name}: {error.log}") from None
        self.records.save(key, record := replace(record, image=image))
        return record


def _import_from_docker(buildah: Buildah, name: str, tag: str) -> bool:
    """False unless a Docker engine answers and has the image, which may be in no registry."""
    from tmax_gym.host.engine import Engine, engine_faults

    try:
        engine = Engine()
    except SandboxError:
        return False
    with closing(engine.api):
        if not (found := engine.find_image(name)):
            return False
        with suppress(BuildError):
            buildah.tag(found["Id"].removeprefix("sha256:"), tag)  # It may be here already.
            return True
        report(f"  copying {name} from the Docker engine")
        archive = buildah.workspace / "image.tar"
        with engine_faults(f"copy {name} from the Docker engine"):
            engine.save_image(found["Id"], archive)
    buildah.load(archive, tag)
    return True
