import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, astuple
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from tmax_gym.cli.options import (
    AllowEnv,
    Backend,
    BackendOption,
    Json,
    Source,
    Where,
    resolve_source,
)
from tmax_gym.cli.printing import print_json, print_table, say
from tmax_gym.errors import SandboxError
from tmax_gym.host.progress import report

if TYPE_CHECKING:
    from tmax_gym.images.base import Store
    from tmax_gym.images.prefetch import Job, Taker, Wanted
    from tmax_gym.tasks.entries import Entry
    from tmax_gym.tasks.model import ImageRecipe, Task

app = typer.Typer(help="List, fetch, move and remove images.", no_args_is_help=True)

Jobs = Annotated[int, typer.Option(min=1, max=256, help="How many images to make at a time.")]
_JOBS = 4


@app.command("list")
def list_images(backend: BackendOption = Backend.auto, as_json: Json = False) -> None:
    """List the stored images. Sizes include the layers that they share."""
    store = _store_in_use(backend)
    stored = store.stored()
    if as_json:
        print_json([asdict(image) for image in stored])
    else:
        print_table(("KEY", "NAME", "MB"), map(astuple, stored))
        used = store.used(store.own_records())
        report(f"{used / 2**20:,.0f} MB used, of {store.budget.limit(used) / 2**20:,.0f} MB")


@app.command("build", help="The same as pull.")
@app.command()
def pull(
    source: Source,
    where: Where = None,
    jobs: Jobs = _JOBS,
    backend: BackendOption = Backend.auto,
    allow_env: AllowEnv = None,
    as_json: Json = False,
) -> None:
    """Pull or build the images of tasks ahead of their first reset, as many as the budget holds."""
    raise typer.Exit(not _fetch(_tasks(source, where, backend, allow_env or ()), jobs, as_json))


@app.command()
def export(
    source: Source,
    out: Annotated[Path, typer.Option(dir_okay=False, help="The tar file to write.")],
    only_tasks: Annotated[
        bool, typer.Option("--only-tasks", help="Without the starter image and Docker's keeper.")
    ] = False,
    where: Where = None,
    jobs: Jobs = _JOBS,
    backend: BackendOption = Backend.auto,
    allow_env: AllowEnv = None,
    as_json: Json = False,
) -> None:
    """Write the images of tasks to a file, for machines that cannot pull or build them."""
    from tmax_gym.images.exporting import exporting
    from tmax_gym.images.recipes import BUNDLED_KEYS

    def ours(recipe: "ImageRecipe") -> "Wanted":
        return _store_for(backend), {str(recipe.name): recipe}

    tasks = _tasks(source, where, backend, allow_env or ())
    if not only_tasks:
        tasks += [(str(recipe.name), partial(ours, recipe)) for recipe in BUNDLED_KEYS.values()]
    with exporting(out) as archive:
        archive.has_gaps = not _fetch(tasks, jobs, as_json, archive.add)
    raise typer.Exit(archive.has_gaps)


@app.command("import")
def import_(
    path: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A file of export's.")],
    backend: BackendOption = Backend.auto,
    as_json: Json = False,
) -> None:
    """Load exported images. Those that do not fit the budget are loaded when a task needs them."""
    from tmax_gym.images.importing import import_images

    images = import_images(_store_for(backend), path)
    if as_json:
        print_json([asdict(image) for image in images])
    else:
        print_table(("KEY", "NAME", "STATE"), map(astuple, images))
    if later := sum(image.state == "on-demand" for image in images):
        report(f"keep {path} where it is: {later:,} images will be loaded from it when needed")


@app.command()
def remove(
    names: Annotated[list[str] | None, typer.Argument(help="Keys or names, as listed.")] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Every image, with base images and cached build steps.")
    ] = False,
    backend: BackendOption = Backend.auto,
    as_json: Json = False,
) -> None:
    """Remove images, and forget failed builds. An image that is in use is refused."""
    if bool(names) == everything:
        raise typer.BadParameter("name the images to remove, or pass --all")
    store = _store_in_use(backend)
    known = store.failures.names() | {image.key: image.name for image in store.stored()}
    if unknown := set(names or ()) - {*known, *known.values()}:
        raise typer.BadParameter(f"no image is called {', '.join(sorted(unknown))}")
    chosen = [key for key, name in known.items() if everything or {key, name} & set(names or ())]
    store.remove(chosen, leftovers=everything)
    if as_json:
        print_json(chosen)
    else:
        say(f"removed {len(chosen)} of {len(known)} images")


def _tasks(
    source: str, where: list[str] | None, backend: Backend, allow_env: Sequence[str]
) -> list["Job"]:
    """A task is unpacked and read only when its turn comes."""
    from tmax_gym.stacks.blueprint import image_label
    from tmax_gym.tasks.harbor import load_entry
    from tmax_gym.tasks.model import MAIN

    def load(entry: "Entry") -> "Wanted":
        task = load_entry(entry, allow_env)
        places = zip((task.id, f"{task.id}-verifier"), task.environments, strict=False)
        return _store_for(backend, task), {
            image_label(label, name): place.services[name].image
            for label, place in places
            for name in (MAIN, *place.services)
        }

    if not (entries := resolve_source(source, where)):
        raise typer.BadParameter(f"no task of {source} matches")
    return [(entry.id, partial(load, entry)) for entry in entries]


def _fetch(tasks: Sequence["Job"], jobs: int, as_json: bool, take: "Taker | None" = None) -> bool:
    """True if every image was made."""
    from tmax_gym.images.batches import NoRoomError
    from tmax_gym.images.prefetch import prefetch

    outcomes, show = {}, report if as_json else say
    for number, done in prefetch(tasks, jobs, take):
        outcomes[number] = done
        if not done.error:
            show(f"ok     {done.task_id}  {done.key}  ({len(outcomes):,} of {len(tasks):,})")
        elif not isinstance(done.error, NoRoomError):
            show(f"FAILED {done.task_id}: {done.error}")
    errors = [done.error for done in outcomes.values() if done.error]
    if left := [error for error in errors if isinstance(error, NoRoomError)]:
        report(f"{left[0]}. The images of {len(left):,} tasks are left to their first reset")
    if as_json:
        rows = (outcomes[number] for number in range(len(tasks)))
        print_json([vars(row) | {"error": row.error and str(row.error)} for row in rows])
    return not errors


def _store_for(backend: Backend, task: "Task | None" = None) -> "Store":
    from tmax_gym.sandbox.backends import choose_backend

    return cast("Store", choose_backend(backend.value, task).images)


def _store_in_use(backend: Backend) -> "Store":
    """Installs and tries nothing. `auto` is native, unless only Docker can have images."""
    from tmax_gym.sandbox.backends import get_backend

    if backend is not Backend.auto or sys.platform != "linux":
        found = get_backend("native" if backend is Backend.native else "docker")
        return cast("Store", found.images)
    with suppress(SandboxError):
        if any((native := _store_in_use(Backend.native)).folder.iterdir()):
            return native
    with suppress(SandboxError):
        if (docker := _store_in_use(Backend.docker)).stored():
            return docker
    return _store_in_use(Backend.native)
