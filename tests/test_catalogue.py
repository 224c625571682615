"""The catalogue, its filters, and the `tasks` commands."""

import json
import os
import shutil
import sqlite3
from contextlib import closing

import gymnasium as gym
import pyarrow.parquet as pq
import pytest
from support import cli
from task_sets import saved, tar, task, write

from tmax_gym import SandboxError, TaskError, add_tasks, find_tasks, register_tasks
from tmax_gym.tasks import catalogue
from tmax_gym.tasks.entries import Entry
from tmax_gym.tasks.filters import matching
from tmax_gym.tasks.packs import pack_file

pytestmark = [pytest.mark.usefixtures("forget_registrations"), pytest.mark.only_on("native")]
MAKE = """import sys, gymnasium
print(gymnasium.make("tmax_gym:tmax/" + sys.argv[1]).unwrapped.task.instruction, end="")"""
SET = task("a", '[metadata]\ndomain = "games"\nmade = 2026-01-02\nnote = "\\u001b[2J\\nx"')
SET |= task("b", '[metadata]\ndomain = "Data Science"') | task("c", "[agent")


def ids(*where):
    return [entry.id for entry in find_tasks(where=where)]


def test_added_tasks_are_known_to_every_process(tmp_path, python):
    said = cli("tasks", "add", archive := saved(tmp_path / "x.tgz", tar(SET)))
    assert "added 2 tasks" in said and "c was left out" in said and "TOML" in said
    archive.unlink()
    assert python(MAKE, "a", cwd="/").stdout.read() == "Create /done for a.\n"
    table = cli("tasks", "list", "-c", "Note")
    assert table.split() == ["task_id", "note", "a", "\ufffd[2J", "x", "b"]
    shown = json.loads(cli("tasks", "show", "tmax/a", "--json"))
    assert (shown["made"], shown["task_set"]) == ("2026-01-02", str(archive))
    assert "for b." in cli("tasks", "show", "--where", "domain=data-science")
    assert json.loads(cli("tasks", "sources", "--json"))[0]["tasks"] == 2
    assert "no task has a column 'domian'" in cli("tasks", "remove", "-w", "domian!=x", code=2)
    assert "nothing was removed" in cli("tasks", "remove", "a", "z", code=1)
    assert json.loads(cli("tasks", "remove", "--where", "domain=games", "--json")) == ["a"]
    assert "removed 1 of 1" in cli("tasks", "remove", archive)


def test_two_sources_never_shadow_each_other_silently(tmp_path):
    one, two = (write(tmp_path / name / "tasks", task("a") | task(name)) for name in ("one", "two"))
    add_tasks(one)
    with pytest.raises(TaskError, match=r"nothing was added.*one/tasks"):
        add_tasks(two)
    assert ids() == ["a", "one"]
    add_tasks(two, prefix="two", benchmark=True)
    assert ids("benchmark=true") == ["two-a", "two-two"]
    assert gym.make("tmax/two-a").unwrapped.task.folder == two / "a"
    with pytest.warns(UserWarning, match=r"replaces .*one/tasks"):
        register_tasks(two)
    assert gym.make("tmax/a").unwrapped.task.folder == two / "a"
    with pytest.raises(TaskError, match="has already"):
        find_tasks([one, two])
    with pytest.warns(UserWarning, match="replaces the starter task"):
        add_tasks(write(tmp_path / "three", task("hello-world")))


def test_adding_again_replaces_a_sources_tasks(tmp_path):
    add_tasks(write(tmp_path, task("a") | task("b")))
    shutil.rmtree(tmp_path / "a")
    add_tasks(write(tmp_path, task("c")))
    assert ids() == ["b", "c"]
    with pytest.raises(TaskError, match="removed from the catalogue"):
        gym.make("tmax/a")


def test_several_processes_add_at_once(tmp_path, python):
    sources = [saved(tmp_path / f"{n}.tgz", tar(task(f"t{n}"))) for n in (0, 1, 2, 3, 3)]
    script = "import sys, tmax_gym; print(flush=True); input(); tmax_gym.add_tasks(sys.argv[1])"
    adders = [python(script, source) for source in sources]
    for adder in [adder for adder in adders if adder.stdout.readline()]:
        print(file=adder.stdin, flush=True)
    assert [adder.wait() for adder in adders] == [0] * 5 and ids() == ["t0", "t1", "t2", "t3"]


@pytest.mark.parametrize("rows_written", [1, 3], ids=["its pack", "the catalogue"])
def test_an_add_that_is_killed_changes_nothing(tmp_path, python, rows_written):
    add_tasks(source := saved(tmp_path / "x.tgz", tar(task("old"))))
    before = catalogue.path().read_bytes()
    script = """import itertools, os, sys, tmax_gym
from tmax_gym.tasks.entries import Entry
rows, to_json = itertools.count(), Entry.to_json
Entry.to_json = lambda e: os.kill(os.getpid(), 9) if next(rows) == int(sys.argv[2]) else to_json(e)
tmax_gym.add_tasks(sys.argv[1])"""
    assert python(script, saved(source, tar(task("a") | task("b"))), rows_written).wait() == -9
    assert catalogue.path().read_bytes() == before and gym.make("tmax/old")
    add_tasks(source)
    assert ids() == ["a", "b"]


def test_prune_keeps_what_the_catalogue_needs(tmp_path):
    (kept,) = add_tasks(saved(tmp_path / "x.tgz", tar(task("kept"))))
    register_tasks(saved(tmp_path / "y.tgz", tar(task("passing"))))
    assert catalogue.prune() > 0
    assert list(pack_file("").parent.iterdir()) == [pack_file(kept.pack).parent]
    with pytest.raises(SandboxError, match="register its source again"):
        gym.make("tmax/passing")


def test_a_catalogue_that_cannot_be_read_is_kept_and_breaks_no_import(tmp_path, python):
    add_tasks(write(tmp_path, task("a")))
    with closing(sqlite3.connect(catalogue.path())) as database:
        database.execute("PRAGMA user_version = 2")
    before = catalogue.path().read_bytes()
    said = cli("tasks", "add", tmp_path, code=1)
    assert said.count("has format 2") == 2 and catalogue.path().read_bytes() == before
    assert "hello.txt" in python(MAKE, "hello-world").stdout.read()


def test_a_catalogue_and_pack_of_format_1_open(python):
    """Users have these on disk. If this test needs a change, they need a migration."""
    entry = {"id": "a", "folder": "files/a", "pack": "old", "task_set": "hf://x/y", "revision": "1"}
    entry |= {"benchmark": True, "metadata": {"k": 1}, "unsupported": "", "problem": ""}
    files = {f"files/{path}".encode(): text.encode() for path, text in task("a").items()}
    digests = {path: bytes([number]) * 16 for number, path in enumerate(files)}
    tables = {
        (catalogue.path(), "tasks(id, task_set, pack, entry)"): [
            ("a", "hf://x/y", "old", json.dumps(entry))
        ],
        (pack := catalogue.path().parent / "packs/old/pack.sqlite", "tasks(entry)"): [
            [json.dumps(entry)]
        ],
        (pack, "notes(note)"): [["a note"]],
        (pack, "chunks(digest, data)"): [(digests[path], data) for path, data in files.items()],
        (pack, "files(path, mode, size, content, link)"): [
            (path, 0o644, len(data), digests[path], b"") for path, data in sorted(files.items())
        ],
    }
    pack.parent.mkdir(parents=True)
    for (path, table), rows in tables.items():
        with closing(sqlite3.connect(path)) as database, database:
            database.executescript(f"PRAGMA user_version = 1; CREATE TABLE {table}")
            marks = ",".join("?" * len(rows[0]))
            database.executemany(f"INSERT INTO {table} VALUES ({marks})", rows)
    assert python(MAKE, "a").stdout.read() == "Create /done for a.\n"
    assert find_tasks() == find_tasks("hf://x/y") == [Entry(**entry)]
    shutil.rmtree(pack.parent)


@pytest.mark.parametrize("second", ["gymnasium", "gymnasium.spaces", "tmax_gym.envs.specs"])
def test_gymnasium_may_be_imported_after_us(tmp_path, python, second):
    add_tasks(write(tmp_path, task("a")))
    script = f"""import contextlib, importlib.util, sys, tmax_gym.cli.app
importlib.util.find_spec("gymnasium")
with contextlib.suppress(SystemExit):
    tmax_gym.cli.app.app(["tasks", "list", "-ctask_id"])
print("gymnasium" in sys.modules)
import {second}, gymnasium
print(gymnasium.spec("tmax/a").name, gymnasium.spec("tmax/hello-world").name)"""
    assert python(script).stdout.read().split() == ["task_id", "a", "False", "a", "hello-world"]


def test_a_home_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "locks").touch()
    assert "locks" in cli("tasks", "add", "starter", code=1, TMAX_GYM_HOME=str(tmp_path))


def test_a_column_that_is_no_strict_json_is_kept(tmp_path):
    add_tasks(write(tmp_path, task("a", "[metadata]\nrate = inf") | task("b")))
    assert ids("rate>1") == ["a"]


def test_importing_makes_no_folder(tmp_path, python):
    env = os.environ | {"TMAX_GYM_HOME": str(tmp_path / "home")}
    assert python(MAKE, "hello-world", env=env).stdout.read() and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("where", "found"),
    [
        ("Domain = data-science", "a"),
        ("domain=games,data_science", "ab"),
        ("domain!=games", "ac"),
        ("domain=", "c"),
        ("note=x, y", "b"),
        ("tags=py*", "a"),
        ("rate<0.5", "b"),
        (["rate>=0", "rate==1"], "a"),
        ("rate=0", "b"),
        ("ok=no", "b"),
        ("task_id=A,tmax/b", "b"),
        ({"ok": True, "task_id": ["a", "b"]}, "a"),
    ],
)
def test_filters(where, found):
    columns = {
        "a": {"domain": "Data Science", "tags": ["c", "python"], "rate": 1.0, "ok": True},
        "b": {"domain": "games", "rate": "0", "ok": False, "note": "x, y"},
        "c": {"rate": None},
    }
    entries = [Entry(name, "", metadata=metadata) for name, metadata in columns.items()]
    assert "".join(entry.id for entry in matching(entries, where)) == found


@pytest.mark.parametrize(
    "where", ["domain", "task_id<many", "task_id>0,5", "nope=1", [3], "task_id=a,x=1", "x=>1"]
)
def test_a_filter_that_makes_no_sense_is_refused(where):
    with pytest.raises(ValueError, match=r"no condition|needs a number|no task has"):
        matching([Entry("a", "")], where)


def test_a_new_task_is_sound_and_packs_to_the_same_bytes_anywhere(tmp_path):
    cli("tasks", "new", folder := tmp_path / "one/sorting")
    assert "is not empty" in cli("tasks", "new", folder, code=1)
    copy = shutil.copytree(folder, tmp_path / "two/sorting", copy_function=shutil.copy)
    write(copy, {".DS_Store": "", "tests/__pycache__/x.pyc": ""})
    (copy / "task.toml").chmod(0o600)
    outs = [tmp_path / f"{number}.parquet" for number in range(3)]
    for source, out in zip([folder, copy.parent, outs[0]], outs, strict=True):
        cli("tasks", "pack", source, "--out", out)
    assert len({out.read_bytes() for out in outs}) == 1
    (row,) = pq.read_table(outs[0]).to_pylist()
    assert list(row) == ["path", "task_binary"] and row["path"] == "sorting.tar.gz"
    assert "1 of 1" in cli("check", outs[0])
