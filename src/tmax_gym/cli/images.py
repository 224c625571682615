from typing import Annotated

import typer

from tmax_gym.cli import common
from tmax_gym.cli.common import Json, Source, say
from tmax_gym.envs.registration import NAMESPACE
from tmax_gym.errors import TmaxGymError

app = typer.Typer(help="List, build and remove images.", no_args_is_help=True)


@app.command("list")
def list_images(as_json: Json = False) -> None:
    """List the stored images. Sizes include the layers that they share."""
    from tmax_gym.images.store import ImageStore

    rows = [(r.image.key, r.name, r.size_mb) for r in ImageStore().records.all()]
    if as_json:
        common.print_json([dict(zip(("key", "name", "size_mb"), row, strict=True)) for row in rows])
    else:
        common.print_table(("KEY", "NAME", "MB"), rows)


@app.command()
def build(source: Source, as_json: Json = False) -> None:
    """Build or pull the images of tasks, ahead of their first reset."""
    from tmax_gym.sandbox.backends import get_backend
    from tmax_gym.tasks.harbor import load_task

    found = common.resolve_source(source)
    results: list[dict[str, str | None]] = []

    def note(task_id: str, key: str | None, error: TmaxGymError | None = None) -> None:
        results.append({"task_id": task_id, "key": key, "error": str(error) if error else None})
        if not as_json:
            say(f"FAILED {task_id}: {error}" if error else f"ok     {task_id}  {key}")

    for folder, why in found.broken.items():
        note(folder.name, None, why)
    for env_id, folder in found.folders.items():
        try:
            note(env_id.removeprefix(NAMESPACE), get_backend().prepare(load_task(folder)).key)
        except TmaxGymError as error:
            note(env_id.removeprefix(NAMESPACE), None, error)
    if as_json:
        common.print_json(results)
    raise typer.Exit(any(result["error"] for result in results))


@app.command()
def remove(
    names: Annotated[list[str] | None, typer.Argument(help="Keys or names, as listed.")] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Every image, with base images and cached build steps.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Remove images. One that a sandbox is using is refused."""
    from tmax_gym.images.store import ImageStore

    if bool(names) == everything:
        raise typer.BadParameter("name the images to remove, or pass --all")
    store = ImageStore()
    stored = store.records.all()
    if unknown := set(names or ()) - {label for r in stored for label in (r.image.key, r.name)}:
        raise typer.BadParameter(f"no image is called {', '.join(sorted(unknown))}")
    chosen = [r for r in stored if everything or {r.image.key, r.name} & set(names or ())]
    store.remove(chosen)
    if everything:
        store.remove_leftovers()
    if as_json:
        common.print_json([record.image.key for record in chosen])
    else:
        say(f"removed {len(chosen)} of {len(stored)} images")
