import json
import os
import threading
from contextlib import contextmanager, suppress

import pytest
from stores import images, prebuilt, recipe_of
from support import BACKEND

from tmax_gym import SandboxError, TaskError
from tmax_gym.images.budget import VARIABLE
from tmax_gym.images.engine_layers import apportion, step_sizes
from tmax_gym.tasks.model import ImageRecipe

pytest_plugins = ["stores"]
native = pytest.mark.only_on("native")

MB = 1 << 20
# Docker is slow to start a sandbox, so there most tasks only get as far as their image.
EPISODES = """import sys
from tmax_gym.envs.env import TerminalEnv
from tmax_gym.envs.plan import Plan
for number, task in enumerate(sys.argv[2:]):
    with TerminalEnv(task, backend=sys.argv[1]) as env:
        if sys.argv[1] == "docker" and number % 12:
            print(Plan(env.task, env.options).verifier.settings.env["ORIGIN"])
        else:
            env.reset()
            print(env.step("echo $ORIGIN")[0], end="")"""
PREPARE = """import sys
from tmax_gym.envs.options import parse_options
from tmax_gym.envs.plan import Plan
from tmax_gym.tasks.harbor import load_task
from pathlib import Path
plan = Plan(load_task(Path(sys.argv[1])), parse_options({"backend": sys.argv[2]}))
print("prepared", flush=True)
input()"""


def has(store, *recipes):
    own = store.own_records()
    return [store.key_of(recipe) in own for recipe in recipes]


@pytest.fixture
def disk_use(store, request):
    """Gives the bytes that the disk has taken on since the test began."""
    places = [store.folder]
    if BACKEND == "docker":
        data = request.getfixturevalue("engine").folder / "data"
        places = [data / "overlay2", data / "tmp"]
    old = {path for place in places for path in place.iterdir()}

    def disk_use():
        blocks = {}  # By inode: a folder that is renamed meanwhile may be met twice.
        for top in {path for place in places for path in place.iterdir()} - old:
            for folder, _, files in os.walk(top):
                for name in (".", *files):
                    with suppress(OSError):
                        status = os.lstat(f"{folder}/{name}")
                        blocks[status.st_ino] = status.st_blocks
        return 512 * sum(blocks.values())

    return disk_use


@contextmanager
def sampling(measure):
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(0.04):
            samples.append(measure())

    (thread := threading.Thread(target=sample)).start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def test_a_set_of_three_times_the_budget_runs_within_it(
    store, source, disk_use, write_task, python, monkeypatch
):
    monkeypatch.setenv(VARIABLE, "80 MB")
    tasks = [
        write_task(f"t{n}", toml=prebuilt(source.sized(10).name))
        if n % 6
        else write_task(f"t{n}", dockerfile=source.dockerfile(f"RUN printf %{10 * MB}s {n} >/n"))
        for n in range(24)
    ]
    with sampling(disk_use) as samples:
        workers = [python(EPISODES, BACKEND, *half) for half in (tasks[:12], tasks[12:])]
        outputs = "".join(worker.communicate()[0] for worker in workers)
    assert outputs.split() == ["registry"] * 24
    assert 30 * MB < max(samples) <= 80 * MB
    assert store.used(store.own_records()) == pytest.approx(disk_use(), abs=5 * MB)


def test_the_least_recently_used_goes_but_none_that_an_env_has_prepared(
    store, source, write_task, python, monkeypatch
):
    held, used, idle, *later = (source.sized(4) for _ in range(5))
    owner = python(PREPARE, write_task(toml=prebuilt(held.name)), BACKEND)
    assert owner.stdout.readline() == "prepared\n"
    for recipe in (used, idle, used):
        store.ensure(recipe, "")
    # One more takes over 16 MB at its peak.
    monkeypatch.setenv(VARIABLE, f"{store.used(store.own_records()) // MB + 15}MiB")
    store.ensure(later[0], "")
    assert has(store, held, used, idle) == [True, True, False]
    with pytest.raises(SandboxError, match="in use"):
        store.remove([store.key_of(held)])
    owner.kill()
    owner.wait()
    store.ensure(later[1], "")
    assert has(store, held, used, *later) == [False, True, True, True]


def test_bases_and_the_steps_of_failed_builds_go_too(
    store, source, disk_use, write_task, monkeypatch
):
    store.ensure(ImageRecipe(source.base), "")
    bash, before = store.used(store.own_records()), disk_use()
    shared = f"RUN printf %{8 * MB}s >/shared\nRUN"
    for name in "ab":
        store.ensure(
            recipe_of(write_task(name, dockerfile=source.dockerfile(f"{shared} :>/{name}"))), ""
        )
    with_both = store.used(store.own_records())
    assert with_both == pytest.approx(bash + 8 * MB, abs=MB)
    failing = source.dockerfile(f"RUN printf %{9 * MB}s >/other\nRUN exit 1")
    with pytest.raises(TaskError):
        store.ensure(recipe_of(write_task(dockerfile=failing)), "")
    monkeypatch.setenv(VARIABLE, "1m")
    kept = store.ensure(last := source.sized(0), "")
    assert kept and list(store.own_records()) == [store.key_of(last)]
    assert disk_use() < before + 2 * MB


@native
def test_the_layers_of_a_pull_that_was_cut_short_go_too(store, source, monkeypatch):
    recipe, registry = source.sized(9), source.registry
    manifest = json.loads(registry.manifest(tag := recipe.name.rpartition(":")[2]))
    config = json.loads(registry.blobs[manifest["config"]["digest"]])
    # A last layer that is no tar file fails only once those below it are stored.
    manifest["layers"].append(last := registry.add(b"x" * 2000, "layer.v1.tar"))
    config["rootfs"]["diff_ids"].append(last["digest"])
    manifest["config"] = registry.add(json.dumps(config).encode(), "config.v1+json")
    registry.manifests[tag] = json.dumps(manifest).encode()
    with pytest.raises(SandboxError):
        store.ensure(recipe, "")
    assert store.used({}) > 9 * MB
    monkeypatch.setenv(VARIABLE, "9m")
    store.ensure(source.sized(0), "")
    assert store.used({}) < 9 * MB


@pytest.mark.only_on("docker")
def test_the_users_own_images_stay(store, source, engine, write_task, monkeypatch):
    client, (theirs, ours, renamed) = engine.client(), (source.sized(1) for _ in range(3))
    for name in (theirs.name, source.base):
        client.images.pull(name)
    built = recipe_of(write_task(dockerfile=source.dockerfile("RUN :>/x")))
    for recipe in (theirs, built, ours, renamed):
        store.ensure(recipe, "")
    client.images.get(theirs.name).tag(renamed.name)
    monkeypatch.setenv(VARIABLE, "1m")
    store.ensure(source.sized(0), "")
    tags = {tag for image in client.images.list() for tag in image.tags}
    assert {theirs.name, source.base, renamed.name} <= tags and ours.name not in tags
    assert has(store, built, ours, renamed) == [False] * 3


@native
def test_pull_stops_where_the_budget_is_full(store, source, write_task, tmp_path, monkeypatch):
    store.ensure(older := source.sized(4), "")
    recipes = [source.sized(4) for _ in range(8)]
    for n, recipe in enumerate(recipes):
        write_task(f"set/t{n}", toml=prebuilt(recipe.name))
    monkeypatch.setenv(VARIABLE, f"{store.used(store.own_records()) // MB + 23}m")
    rows, said = images("pull", tmp_path / "set", "--jobs=1", code=1)
    assert [bool(row["key"]) for row in rows] == has(store, *recipes) == [True] * 3 + [False] * 5
    assert "5 tasks are left" in said and said.count("pulling") == 3
    assert has(store, older) == [False]


@native
def test_a_budget_is_never_the_whole_disk(store, monkeypatch):
    monkeypatch.setattr(store, "free", lambda: 60 << 30)
    assert store.budget.limit(used=40 << 30) == 75 << 30
    for typed, gigabytes in {"50g": 50, "50GiB": 50, " 50 GB": 50, "4t": 90}.items():
        monkeypatch.setenv(VARIABLE, typed)
        assert store.budget.limit(used=40 << 30) == gigabytes << 30
    monkeypatch.setenv(VARIABLE, "50")
    with pytest.raises(SandboxError, match=f"{VARIABLE}: expected a size with its unit"):
        store.budget.limit(used=0)


@native
def test_a_step_of_no_size_does_not_make_an_engines_layers_look_smaller():
    def sizes(*steps):
        history = [{"CreatedBy": text, "Size": size} for text, size in steps]
        return apportion(["base", "shared", "own"], 110, step_sizes(history, 3), {"base": 100})

    below = ("RUN a", 10), ("ENV A=1", 0), ("/bin/sh -c #(nop) ADD file", 100)
    assert sizes(("WORKDIR /app", 0), *below) == {"base": 100, "shared": 10, "own": 0}
    assert sizes(("RUN b", 0), ("RUN c", 0), *below) == {"base": 100, "shared": 0, "own": 10}
