"""Benchmark mode. Tests move the clock of an episode on, so that none has to race it."""

import threading
import time

import pytest
from evaluations import run as command
from model_server import calling, in_turns, model_server
from task_sets import task, write

from tmax_gym import SUBMIT, RunError, collect, read_run
from tmax_gym.envs import clock
from tmax_gym.envs.options import parse_options
from tmax_gym.results.report import report

pytestmark = pytest.mark.only_on("native")
HOUR = "[agent]\ntimeout_sec = 3600\n"
CANARY = "# canary GUID of a test\n"


def test_our_caps_are_off_unless_given():
    plain = parse_options({"benchmark_mode": True})
    assert (plain.max_steps, plain.command_timeout) == (None, None)
    assert parse_options({"benchmark_mode": True, "max_steps": 64}).max_steps == 64


@pytest.mark.parametrize(("mode", "outcome"), [(True, "time_limit"), (False, "submitted")])
def test_time_between_commands_counts(start, write_task, mode, outcome):
    env = start(
        write_task(toml=HOUR), benchmark_mode=mode, limits={"agent_timeout": 1 if mode else None}
    )
    time.sleep(mode)
    _, reward, terminated, truncated, info = env.step(f"touch /done; {SUBMIT}")
    assert (reward, terminated, truncated, info["outcome"]) == (not mode, True, mode, outcome)
    assert info.get("ran_out_waiting", False) is mode


def test_a_command_gets_only_the_time_that_is_left(start, write_task):
    env = start(write_task(toml=HOUR), benchmark_mode=True)
    env.step("touch /done")
    wall = clock.current.get()
    wall._started -= wall.left() - 0.3
    _, reward, _, _, info = env.step("sleep 1000")
    assert (reward, info["outcome"], info["timed_out"]) == (1, "time_limit", True)
    assert info["agent_seconds"] >= 3600


def test_a_pause_is_given_back_once(monkeypatch):
    now = 100
    monkeypatch.setattr(clock, "time", type("time", (), {"monotonic": lambda: now}))
    wall = clock.WallClock(60)
    now = 130
    wall.pause(since=110)
    now = 500
    assert wall.left() == 50
    wall.resume()
    now = 505
    wall.pause(since=110)
    wall.resume()
    now = 507
    assert (wall.left(), wall.excused) == (48, 395)


def test_an_agent_that_never_answers_is_graded_as_it_stands(pool, tmp_path):
    def agent(session):
        session.notes["kept"] = True
        session.step("touch /done" if session.sample else "true")
        clock.current.get()._started -= 3600
        threading.Event().wait(1000)

    source = write(tmp_path / "set", task("a", HOUR))
    collect(source, agent, 2, out=tmp_path / "run", pool=pool, benchmark_mode=True)
    for record in read_run(tmp_path / "run"):
        assert (record["reward"], record["outcome"]) == (record["sample"], "time_limit")
        assert (len(record["steps"]), record["agent_info"]) == (1, {"kept": True})
    found = report(tmp_path / "run")
    assert (found["accuracy"], found["mode"], found["overrides"]) == (0.5, "benchmark", {})
    assert any(
        note.startswith("2 of 2 episodes ran out of time between") for note in found["notes"]
    )


def test_making_the_agent_is_not_on_the_clock(pool, tmp_path):
    class Agent:
        def __init__(self):
            clock.current.get()._started -= 3600
            self.thread = threading.get_ident()

        def __call__(self, session):
            session.step("touch /done" if self.thread == threading.get_ident() else "true")

    source = write(tmp_path / "set", task("a", HOUR))
    collect(source, Agent, out=tmp_path / "run", pool=pool, benchmark_mode=True)
    (record,) = read_run(tmp_path / "run")
    assert (record["reward"], record["outcome"]) == (1, "submitted")


def test_each_task_has_its_own_mode_unless_one_is_given(pool, tmp_path):
    def agent(session):
        if session.task_id == "broken":
            raise KeyError("its own fault")
        for _ in range(70):
            if not session.done:
                session.step("touch /done")
        return {"returned": True}

    files = task("bench", CANARY) | task("broken", CANARY) | task("plain")
    files["bench/task.toml"] += "cpus = 999\n"
    source, run = write(tmp_path / "set", files), tmp_path / "run"
    with pytest.warns(match="no agent timeout"):
        assert collect(source, agent, out=run, pool=pool).mode == "mixed"
    records = {record["task_id"]: record for record in read_run(run)}
    ends = {name: (each["outcome"], len(each["steps"])) for name, each in records.items()}
    assert ends == {
        "bench": ("submitted", 71),
        "broken": ("agent_error", 0),
        "plain": ("step_limit", 64),
    }
    assert "its own fault" in records["broken"]["error"]
    assert records["bench"]["agent_info"] == {"returned": True}
    found = report(run)
    assert found["overrides"] == {"benchmark_mode": False, "command_timeout": 120, "max_steps": 64}
    assert [(row["name"], row["tasks"]) for row in found["by_mode"]] == [
        ("benchmark", 2),
        ("training", 1),
    ]
    assert any("less CPU than their task declares" in note for note in found["notes"])
    for changed in ({"benchmark_mode": True}, {"benchmark_mode": False}, {"max_steps": 64}):
        with pytest.raises(RunError, match="other settings"):
            collect(source, agent, out=run, pool=pool, **changed)


def test_a_model_plays_a_benchmark_from_the_command_line(pool, tmp_path):
    source, run = write(tmp_path / "set", task("a", CANARY + HOUR)), tmp_path / "run"
    with model_server(in_turns(calling("nothing", "touch /done"), calling(SUBMIT))) as server:
        options = "--agent=llm", "--model=m", f"--base-url={server.url}", "--option=max_steps=9"
        said = command("rollout", source, "-k2", "-o", run, *options)
    assert "Mode: benchmark. Overrides: max_steps=9" in said
    found = command("report", run, "--json")
    assert (found["accuracy"], found["ci95"], found["model"]) == (1, 0, "m")
    assert found["usage"]["input_tokens"]["total"] == 36 and found["by_task"][0]["peak_ram_mb"] > 0
    assert found["commands"]["by_kind"][0]["kind"] == "missing executable"
