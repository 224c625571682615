import typer

from tmax_gym.cli.tasks import authoring, keeping, listing

app = typer.Typer(help="Keep the catalogue of tasks, and write new ones.", no_args_is_help=True)
app.command()(keeping.add)
app.command("list")(listing.list_tasks)
for command in (
    listing.show,
    listing.peaks,
    listing.sources,
    keeping.remove,
    keeping.prune,
    authoring.new,
    authoring.pack,
):
    app.command()(command)
