"""The run folder, and `rollout` on a cluster whose nodes share no home."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ray_nodes import ray_cluster
from support import cli, descendants_named, wait_until
from task_sets import PAY_IF, saved, tar, task, write

from tmax_gym import RunError, TaskError, collect, find_tasks, read_run
from tmax_gym.rollout.agents import AgentSpec, read_commands
from tmax_gym.rollout.choosing import tasks_to_play
from tmax_gym.runs.folder import Run
from tmax_gym.tasks import verdicts
from tmax_gym.tasks.entries import Entry
from tmax_gym.tasks.verdicts import Finding, Report, Version

pytestmark = pytest.mark.only_on("native")
AGENT = """from functools import partial
from pathlib import Path
class Agent:
    def __init__(self, api_key, gate):
        self.gate = gate
    def __call__(self, session):
        print("this must not spoil the JSON")
        while session.task_id != "t0" and session.sample and not Path(self.gate).exists():
            session.step("sleep 1")
        return {"nice": int(session.step("touch /done; nice").output)}"""
FORMAT_1 = {
    "run.json": json.dumps(
        {"format": 1, "settings": {"agent": "nop", "options": {"max_steps": 64}}}
    ),
    "tasks.jsonl": '{"task_id": "a"}\n',
    "episodes.jsonl": '{"task_id": "a", "sample": 0, "reward": 0.5, "outcome": "submitted"}\n',
}


def test_a_run_survives_its_driver_and_a_node(offline, tmp_path):
    files = {}
    for n in range(5):
        script = PAY_IF.format("[ -e /done ]").replace("echo 1", f"echo 0.{n}1")
        files |= task(f"t{n}", tests__test_sh=script)
    source, run = write(tmp_path / "set", files), tmp_path / "run"
    agent = saved(tmp_path / "my_agent.py", AGENT)
    with ray_cluster(tmp_path) as cluster:
        head = cluster.add("--num-cpus=1", "--num-gpus=1")
        homes = [cluster.add("--num-cpus=1") for _ in range(2)]
        for home in homes:
            cluster.give_starter_image(home)
        options = [f"--agent={agent}:Agent", "-k4", f"--out={run}", f"--address={cluster.address}"]
        options += ["--agent-arg=api_key=hush", f"--agent-arg=gate={tmp_path}/gate", "-n20"]
        options += [
            "--no-gpu-nodes",
            "--option",
            'limits={"memory_mb": 64}',
            "--option=max_steps=None",
        ]

        @contextmanager
        def driver(*sources):
            command = [sys.executable, "-m", "tmax_gym", "rollout", *sources, *options, "--json"]
            env = os.environ | cluster.variables
            with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as process:
                try:
                    yield process
                finally:
                    process.kill()

        def number_if_busy(node):
            return node * bool(descendants_named("sleep 1", cluster.nodes[node].pid))

        def lines():
            return (run / "episodes.jsonl").read_bytes().splitlines() if run.exists() else []

        with driver(source):
            wait_until(lambda: (run / "episodes.jsonl").exists() and len(lines()) == 8, 200)
            assert "another process is writing" in cli("rollout", source, *options, code=1)
        assert all(record["reward"] for record in read_run(run))
        *whole, last = lines()
        (run / "episodes.jsonl").write_bytes(b"\n".join([*whole, last[: len(last) // 2]]))
        backwards = saved(tmp_path / "set.tgz", tar(files))
        with driver(*(f"{backwards}#t{n}" for n in reversed(range(5)))) as second:
            wait_until(lambda: (run / "episodes.jsonl").read_bytes().count(b"\n") == 8, 200)
            cluster.kill(wait_until(lambda: max(map(number_if_busy, (1, 2))), 100))
            (tmp_path / "gate").touch()
            summary = json.loads(second.communicate()[0])
    records = list(read_run(run))
    assert sorted((r["task_id"], r["sample"], r["reward"]) for r in records) == [
        (f"t{n}", sample, float(f"0.{n}1")) for n in range(5) for sample in range(4)
    ]
    assert (summary["scored"], len(lines())) == (20, 20) and max(r["attempts"] for r in records) > 1
    assert (
        any(any(home.glob("packs/received/*")) for home in homes) and not (head / "packs").exists()
    )
    assert records[0]["agent_info"] == {"nice": os.nice(0)}  # Ray's own workers have 15 more.
    assert "hush" not in (run / "run.json").read_text()
    assert "20 of 20" in cli("rollout", source, *options)
    assert "samples was 4, and is now 2" in cli("rollout", source, *options, "-k2", code=1)
    assert "t1 and 3 more: missing" in cli("rollout", source / "t0", *options, code=1)
    cli("tasks", "peaks", f"{backwards}#t4", "--out", tmp_path / "peaks.parquet")
    assert pq.read_table(tmp_path / "peaks.parquet")["task_id"].to_pylist() == ["t4"]
    write(source, {"t3/tests/test.sh": "changed"})
    assert "files of t3 have changed" in cli("rollout", source, *options, code=1)


def test_bench(offline, tmp_path):
    measured = json.loads(cli("bench", "--seconds=0.1", "-n1", "-n2", f"-o{tmp_path}", "--json"))
    assert [row["concurrency"] for row in measured["throughput"] if row["episodes_per_second"]] == [
        1,
        2,
    ]
    assert measured == json.loads((tmp_path / "bench.json").read_text())
    assert measured["latency_ms"].keys() == {"reset", "step", "verifier"}
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_the_example(offline):
    example = Path(__file__).parents[1] / "examples/pool_and_lease.py"
    shown = subprocess.check_output([sys.executable, example], text=True)
    assert "rewards [0.0, 1.0, 0.0, 1.0]" in shown


def test_a_run_of_format_1_opens(tmp_path):
    """Users have these on disk. If this test needs a change, they need a migration."""
    run = write(tmp_path / "run", FORMAT_1)
    assert collect(write(tmp_path / "a", task()), "nop", out=run).mean_reward == 0.5
    assert [record["reward"] for record in read_run(run)] == [0.5]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"run.json": None}, "is not a run"),
        ({"run.json": "[]"}, "is not a run"),
        ({"run.json": '{"format": 2}'}, "has format 2"),
        ({"episodes.jsonl": "{\n" + FORMAT_1["episodes.jsonl"]}, "line 1 of"),
        ({"run.json": FORMAT_1["run.json"].replace("64", "8")}, "max_steps was 8, and is now 64"),
    ],
)
def test_a_folder_that_cannot_be_resumed_is_left_as_it_is(tmp_path, files, message):
    files = {name: text for name, text in (FORMAT_1 | files).items() if text}
    with pytest.raises(RunError, match=message):
        collect(write(tmp_path / "a", task()), "nop", out=write(tmp_path / "run", files))
    assert {path.name: path.read_text() for path in (tmp_path / "run").glob("*.json*")} == files


@settings(derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck))
@given(st.integers(0, 220), st.sampled_from([b"\n", b"\r\n", b"\n\n"]), st.booleans())
def test_a_file_cut_anywhere_keeps_its_whole_records(tmp_path, cut, ending, drop_failed):
    records = [{"task_id": "a\ud800", "sample": n, "reward": n or None} for n in range(4)]
    lines = [json.dumps(record).encode() for record in records]
    data = ending.join(lines)[:cut]
    kept = [r for r, line in zip(records, lines, strict=True) if line in data]
    write(tmp_path, FORMAT_1 | {"episodes.jsonl": data})
    with Run.open(tmp_path, {}, [Entry("a", "")]) as run:
        assert list(run.records()) == kept
        run.resume(drop_failed)
        run.add(new := {"task_id": "b", "sample": 0})
    assert list(read_run(tmp_path)) == [*(r for r in kept if r["reward"] or not drop_failed), new]


def test_tasks_with_a_proved_leak_are_left_out_unless_they_are_needed(tmp_path, monkeypatch):
    def ids(tasks, where=None, begun=(), **options):
        return "".join(entry.id for entry in tasks_to_play(tasks, where, options, begun)[0])

    source = write(tmp_path / "set", task("a") | task("b") | task("c"))
    monkeypatch.setattr(verdicts, "path", lambda: tmp_path / "verdicts.sqlite")
    proof = Finding("answer_in_image", "answer_leak", "", ["cp /a /done"], 1.0, ["/a"])
    leaky = find_tasks(source)[1:]
    verdicts.save((Version.of(entry), Report(entry.id, "answer_leak", [proof])) for entry in leaky)
    assert (ids(source), ids(source / "b"), ids(leaky), ids(source, begun="c")) == (
        "a",
        "b",
        "bc",
        "ac",
    )
    assert ids(source, "proved_leak=*") == ids(source, benchmark_mode=True) == "abc"
    with pytest.raises(TaskError, match="only tasks with a proved leak"):
        ids([source / "b", source / "c"])
    assert collect(source, "nop", out=write(tmp_path / "run", FORMAT_1)).total == 1
    # It stays out when the run is taken up again, though an edit has ended its verdict.
    idle = mock.Mock(run=lambda *_, **__: mock.MagicMock(set_aside=[]))
    collect(source, "nop", out=tmp_path / "new", pool=idle)
    (source / "b/instruction.md").write_text("Mended.")
    assert ids(source) == "ab"
    assert collect(source, "nop", out=tmp_path / "new", pool=idle).total == 1


def test_agents_that_differ_have_settings_that_differ(tmp_path):
    files = [
        saved(tmp_path / f"{n}/agent.py", f"def play(session, **_): return {n}") for n in (1, 2)
    ]
    first, second = (AgentSpec.of(f"{file}:play") for file in files)
    assert (first.name, first.play(None), second.play(None)) == ("agent.py:play", 1, 2)
    arguments = {"model": Path("a"), "stop_token": "b", "headers": {"Api-Key": "hush"}}
    shown = AgentSpec.of(partial(first.target, **arguments)).shown_arguments
    assert shown == {"model": "a", "stop_token": "b", "headers": {"Api-Key": "hidden"}}


def test_files_of_commands(tmp_path):
    assert read_commands(saved(tmp_path / "a.txt", "\ufeffls\r\n\r\necho é \r\n")) == [
        "ls",
        "echo é ",
    ]
    assert read_commands(saved(tmp_path / "a.JSON", '{"a": ["x\\ny"]}')) == {"a": ["x\ny"]}
    with pytest.raises(ValueError, match="no command"):
        read_commands(saved(tmp_path / "a.txt", " \n"))
    for text in ('"ls"', "[1]", '{"a": "ls"}', "["):
        with pytest.raises(ValueError, match=r"a\.json"):
            read_commands(saved(tmp_path / "a.json", text))


@pytest.mark.parametrize("name", ["orakel", "none:Agent", "json:nothing", "none.py:x", "replay"])
def test_an_agent_that_cannot_be_used_is_refused_at_once(name):
    with pytest.raises(ValueError, match=name):
        AgentSpec.of(name)
