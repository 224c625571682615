"""Quick cases of what `benchmarks/faults` injects at length."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from stores import recipe_of
from support import descendants_named, wait_until

from tmax_gym import SandboxError, TaskError
from tmax_gym.host import paths, room
from tmax_gym.host.engine import Engine
from tmax_gym.images import buildah, contexts, mishaps, recipes
from tmax_gym.images import store as native_store
from tmax_gym.images.budget import VARIABLE, Budget
from tmax_gym.images.records import Record
from tmax_gym.tasks.model import ImageRecipe

pytest_plugins = ["stores"]
native = pytest.mark.only_on("native")

NO_NAME = "Temporary failure in name resolution"
LOST = f"wget: unable to resolve host address: {NO_NAME}"


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """What a look-up of each gives. By default, no name server answers."""
    known = {}
    monkeypatch.setattr(mishaps, "_lookup_error", lambda host: known.get(host, socket.EAI_AGAIN))
    return known


def found_in(log, context=(), free=None):
    watch = mishaps.Mishaps(context, lambda: free)
    for line in log.splitlines():
        watch.read(line)
    return watch.found


@pytest.mark.parametrize(
    "log",
    [
        "W: Failed to fetch http://a.test/InRelease  Temporary failure resolving 'a.test'",
        "E: Failed to fetch http://a.test/gcc.deb  503  Service Unavailable [IP: 192.0.2.9 80]",
        f"WARNING: Retrying after '{NO_NAME}'\nERROR: No matching distribution found for torch",
        "curl: (22) The requested URL returned error: 429",
        "error: Failed to fetch: http://a.test/\n  cause: Connection refused (os error 111)",
        "npm error code EAI_AGAIN",
        "dpkg: error processing archive gcc.deb: No space left on device",
    ],
)
def test_a_mishap_is_seen_in_a_log(log, monkeypatch):
    assert mishaps.OVERLOOK in found_in(log)
    monkeypatch.setenv(mishaps.OVERLOOK, "1")
    assert not found_in(log)


@pytest.mark.parametrize(
    "log",
    [
        f"WARNING: Retrying after '{NO_NAME}'\nSuccessfully installed torch",
        "  Downloading a.whl (503 kB)\nERROR: No matching distribution found for sqlite3",
        "Get:429 http://a.test/ gcc\nE: Failed to fetch http://a.test/gcc.deb  404  Not Found",
        "curl: (7) Failed to connect to localhost port 8080: Connection refused",
        "urllib.error.URLError: <urlopen error [Errno 111] Connection refused>",
        "Connecting to a.test (a.test)|2001:db8::1|:443... failed: Network is unreachable.",
        "+ echo No space left on device",
        "setup.sh: line 3:    7 Killed                  ./server",
    ],
)
def test_a_sound_build_may_print_errors(log):
    assert not found_in(log)


@pytest.mark.parametrize(
    "log",
    [
        "curl: (6) Could not resolve host: dead.test",
        "fatal: unable to access 'https://dead.test/a/': Could not resolve host: dead.test",
        "Resolving dead.test... failed: Name or service not known.\n"
        "wget: unable to resolve host address 'dead.test'",
    ],
)
def test_a_host_that_exists_nowhere_is_part_of_the_task(log, names):
    names |= {"dead.test": socket.EAI_NONAME, mishaps._NAME_THAT_EXISTS: socket.EAI_NONAME}
    assert found_in(log)
    names[mishaps._NAME_THAT_EXISTS] = None
    assert not found_in(log)


def test_a_made_up_log_is_no_mishap(tmp_path):
    (tmp_path / "setup.sh").write_text(f"tee /var/log/app.log <<END\n{LOST}\nEND")
    assert found_in(LOST) and not found_in(LOST, contexts.as_saved(tmp_path))


def test_a_kill_counts_where_memory_has_run_out(monkeypatch):
    monkeypatch.setattr(mishaps, "_memory_kills", time.monotonic_ns)
    assert "out of memory" in found_in("gcc: fatal error: Killed signal terminated cc1", free=1e9)


def test_a_build_that_loses_a_download_leaves_no_image_and_no_step(
    store, source, write_task, monkeypatch
):
    read, step = mishaps.Mishaps.read, source.dockerfile(f"RUN echo {LOST} $SRANDOM")

    def fails(name, more, but_only_once):
        def too_late(self, line):
            if LOST in line:
                wait_until(lambda: but_only_once(key), 120)
            read(self, line)

        monkeypatch.setattr(mishaps.Mishaps, "read", too_late)
        key = store.key_of(recipe := recipe_of(write_task(name, dockerfile=step + more)))
        with pytest.raises(SandboxError, match="a download failed"):
            store.ensure(recipe, name)
        assert not is_stored(store, key)

    fails("amid", "RUN read -t 60 <> <(:); : next", lambda _: descendants_named("<(:); : next"))
    fails("ended", "", lambda key: is_stored(store, key))
    fails("later", "ENV A=1", bool)


def is_stored(store, key):
    if isinstance(store, native_store.ImageStore):
        return key in (store.folder / "storage/overlay-images/images.json").read_text()
    return store.find(key)


@native
def test_a_build_that_the_machine_ends_is_not_the_tasks_fault(
    store, source, write_task, monkeypatch
):
    def build(name, step):
        dockerfile = source.dockerfile(f"RUN {step}; read <> <(:); : {name}")
        store.ensure(recipe_of(write_task(name, dockerfile=dockerfile)), name)

    with ThreadPoolExecutor() as threads:
        building = threads.submit(build, "killed", ":")
        step = wait_until(lambda: descendants_named("<(:); : killed"), 120)[-1]
        assert Path(f"/proc/{step.pid}/oom_score_adj").read_text() == "1000\n"
        descendants_named(" build --layers")[1].kill()
        with pytest.raises(SandboxError, match="was killed"):
            building.result()
    with monkeypatch.context() as patch, pytest.raises(SandboxError, match="images is full"):
        patch.setattr(buildah, "free_bytes", lambda _: 0)
        build("full", ":")
    assert not (store.folder / "reserve").exists()
    monkeypatch.setenv("TMAX_GYM_BUILD_MEMORY", "1m")
    with pytest.raises(SandboxError, match="over 1 MB of memory"):
        build("hungry", ":")
    assert (store.folder / "reserve").stat().st_blocks


def test_a_pull_that_stalls_is_tried_again(store, source, monkeypatch):
    monkeypatch.setattr(recipes, "_STALL_SECONDS", 1)
    monkeypatch.setattr(recipes, "_PAUSES", [0.1] * 100)
    source.registry.stalls = 1
    assert store.ensure(source.sized(0), "") and not source.registry.stalls


@pytest.mark.parametrize(
    ("log", "blamed"),
    [
        ("Error: reading manifest 1 in a.test/b: manifest unknown", TaskError),
        ("pull access denied for b, repository does not exist", TaskError),
        ("Error: requested access to the resource is denied", TaskError),
        ("Error: x509: certificate signed by unknown authority", SandboxError),
        ("Error: open /store/layers.lock: permission denied", SandboxError),
        ("Error: writing blob: Digest did not match", SandboxError),
    ],
)
def test_only_an_image_that_is_not_there_is_the_fault_of_a_task_that_pulls(log, blamed):
    assert type(recipes.BuildError("", log).blame("b", ImageRecipe("b"))) is blamed


@native
def test_an_image_with_more_layers_than_a_mount_takes_is_refused(store, source, monkeypatch):
    monkeypatch.setattr(native_store, "_MOST_LAYERS", 1)
    with pytest.raises(TaskError, match="has 2 layers"):
        store.ensure(source.sized(0), "")


def test_room_is_kept_for_an_image_as_large_as_any_stored(tmp_path, monkeypatch):
    sizes = [1] * 30 + [10] + [1] * 30
    records = {
        str(n): Record(None, "", [], [], 0, {str(n): size << 20}, made=n)
        for n, size in enumerate(sizes)
    }
    store = mock.Mock(own_records=lambda: records, free=lambda: None, last_use=float)
    store.used = lambda records: sum(sum(record.sizes.values()) for record in records.values())
    monkeypatch.setenv(VARIABLE, "100m")
    with Budget(store, tmp_path).room("new", unlike=()):
        assert store.used(records) == (100 - 41) << 20


def test_a_disk_without_inodes_is_full(monkeypatch):
    for total, left, free in [(1000, 500, 40960), (1000, 0, 0), (0, 0, 40960)]:
        disk = SimpleNamespace(f_files=total, f_favail=left, f_bavail=10, f_frsize=4096)
        monkeypatch.setattr(os, "statvfs", mock.Mock(return_value=disk))
        assert room.free_bytes(Path()) == free


def test_a_second_user_of_a_home_gets_a_scratch_folder_elsewhere(local_folder, monkeypatch):
    monkeypatch.setenv("TMAX_GYM_HOME", str(local_folder / "home"))
    monkeypatch.setattr(paths, "_SHARED_FOLDERS", [local_folder])
    monkeypatch.setattr(paths, "_private", paths._made)
    assert paths.scratch() == local_folder / "home/scratch"
    monkeypatch.setattr(os, "geteuid", lambda: 4321)
    assert paths.scratch() == local_folder / "tmax-gym-4321"


@pytest.mark.parametrize("usage", [{"BuildCache": [1]}, {"BuildCacheUsage": {"Items": [1]}}])
def test_the_build_cache_is_read_before_and_after_api_1_52(usage):
    engine = mock.Mock(**{"_request.return_value.json.return_value": usage})
    assert Engine.build_cache(engine) == [1]
