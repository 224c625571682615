"""The native backend's images: each is pulled or built once, however many processes ask."""

import hashlib
import json
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from tmax_gym.errors import SandboxError, TaskError, TmaxGymError
from tmax_gym.host import paths
from tmax_gym.host.ids import available_ids
from tmax_gym.host.progress import printable, report
from tmax_gym.host.tools import find_tools, pasta_can_run
from tmax_gym.images import starter
from tmax_gym.images.buildah import Buildah, BuildahError
from tmax_gym.images.model import Image
from tmax_gym.images.records import Record, Records
from tmax_gym.tasks.model import STARTER_IMAGE, ImageRecipe

_MACHINE_FAULTS = re.compile(
    r"no space left|disk quota|pinging container registry|dial tcp|too ?many ?requests"
    r"|unexpected EOF|status ?(code)?: (429|5\d\d)|temporary failure (in name resolution|resolving)"
    r"|error running container|pasta failed",
    re.IGNORECASE,
)
_STARTER_NAMES = {STARTER_IMAGE, f"{STARTER_IMAGE}:latest"}

_STARTER, _STARTER_TAG = ImageRecipe(STARTER_IMAGE), f"localhost/{STARTER_IMAGE}"


class ImageStore:
    def __init__(self) -> None:
        # Layers hold the ids that they were unpacked with, so each way of mapping ids has its own.
        self.folder = paths.scratch() / f"images-{available_ids().mode}"
        self.folder.mkdir(exist_ok=True)
        self.records = Records(self.folder)

    def ensure(self, recipe: ImageRecipe, label: str) -> Image:
        """Pull or build the image unless it is stored. `label` names a built image for people.

        Raises TaskError if the recipe is at fault, and SandboxError if the machine is.
        """
        key = recipe_key(recipe)
        if record := self.records.get(key):
            return record.image
        if recipe.context and _uses_starter(recipe):
            self.ensure(_STARTER, STARTER_IMAGE)
        elif recipe.context and not recipe.name and not pasta_can_run():
            # Many set-up scripts ignore a failed download, and would leave a broken image.
            raise SandboxError(
                f"building {label} needs a network, and so read and write access to /dev/net/tun. "
                "Run `tmax-gym doctor` for the fix."
            )
        name = label if recipe.context else str(recipe.name)
        with self._lock(key):
            return (self.records.get(key) or self._create(recipe, key, name)).image

    def remove(self, records: Sequence[Record]) -> None:
        """Raises SandboxError at the first image that a sandbox is using."""
        with Buildah.session(self.folder, find_tools()) as buildah:
            for record in records:
                with self._lock(record.image.key):
                    self.records.forget(record)
                    buildah.untag(record.tags)

    def remove_leftovers(self) -> None:
        """Once no image is stored: the bases that builds pulled, and the steps of failed builds."""
        with Buildah.session(self.folder, find_tools(), alone=True) as buildah:
            if not self.records.all():
                buildah.untag(["--all"])

    def _lock(self, key: str) -> FileLock:
        return FileLock(self.folder / "locks" / key)

    def _create(self, recipe: ImageRecipe, key: str, name: str) -> Record:
        started, tags = time.monotonic(), [_tag(key)]
        building = bool(recipe.context) or recipe.name in _STARTER_NAMES
        with Buildah.session(self.folder, find_tools()) as buildah:
            report(f"{'building' if building else 'pulling'} the image {name} (once)")
            try:
                if recipe.context:
                    if _uses_starter(recipe):  # The name may be on another version's image.
                        buildah.tag(_tag(recipe_key(_STARTER)), _STARTER_TAG)
                    dockerfile = _dockerfile(recipe, recipe.context, buildah.workspace)
                    buildah.build(recipe.context, dockerfile, tags[0], recipe.build_timeout)
                elif building:
                    context = starter.make_context(buildah.workspace / "starter")
                    tags.append(_STARTER_TAG)
                    buildah.build(context, context / "Dockerfile", tags[0], 3600)
                else:
                    buildah.pull(name, recipe.build_timeout)
                    buildah.tag(name, tags[0])
                    tags.append(name)
                config, layers, size = buildah.inspect(tags[0])
            except BuildahError as error:
                raise _blame(error, name, recipe) from None
        image = Image(
            key=key,
            env=dict(entry.partition("=")[::2] for entry in config.get("Env") or ()),
            workdir=config.get("WorkingDir") or "/",
            user=config.get("User") or "",
            entrypoint=config.get("Entrypoint") or [],
        )
        record = Record(image, name, tags, layers, round(size / 2**20, 1))
        self.records.save(record)
        report(f"{name} is ready ({time.monotonic() - started:.0f} s)")
        return record


def recipe_key(recipe: ImageRecipe) -> str:
    """Equal for recipes with the same content, wherever their folders are."""
    digest = hashlib.sha256()
    name = STARTER_IMAGE if recipe.name in _STARTER_NAMES else recipe.name
    try:
        base = starter.RECIPE if _uses_starter(recipe) else None
        digest.update(json.dumps([name, recipe.workdir, base]).encode())
        for path in sorted(recipe.context.rglob("*")) if recipe.context else ():
            assert recipe.context
            digest.update(os.fsencode(path.relative_to(recipe.context)) + b"\0")
            digest.update(b"%o\0" % path.lstat().st_mode)
            if path.is_symlink():
                digest.update(os.fsencode(path.readlink()) + b"\0")
            elif path.is_file():
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
    except OSError as error:
        raise TaskError(f"cannot read {error.filename}: {error.strerror}") from None
    return digest.hexdigest()[:16]


def _tag(key: str) -> str:
    return f"localhost/tmax-gym/{key}"


def _uses_starter(recipe: ImageRecipe) -> bool:
    if recipe.name or not recipe.context:
        return recipe.name in _STARTER_NAMES
    return STARTER_IMAGE.encode() in (recipe.context / "Dockerfile").read_bytes()


def _dockerfile(recipe: ImageRecipe, context: Path, workspace: Path) -> Path:
    if not recipe.name:
        return context / "Dockerfile"
    dockerfile = workspace / "Dockerfile"
    copy = json.dumps([".", f"{recipe.workdir or '.'}/"])
    dockerfile.write_text(f"FROM {recipe.name}\nCOPY {copy}\n")
    return dockerfile


def _blame(error: BuildahError, name: str, recipe: ImageRecipe) -> TmaxGymError:
    what = f"took over {recipe.build_timeout:g} s" if error.timed_out else "failed"
    where = f" at {error.step}" if error.step else ""
    message = printable(f"making the image {name} {what}{where}\nThe log ends:\n{error.log}")
    machine = error.timed_out or _MACHINE_FAULTS.search(error.log)
    return SandboxError(message) if machine else TaskError(message)
