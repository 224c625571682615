import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import cli

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = pytest.mark.only_on("native")


def test_demo():
    assert all(
        word in cli("demo") for word in ("Hello, world!", "reward     1", "peak RAM", "step")
    )


def test_doctor():
    findings = json.loads(cli("doctor", "--json"))
    assert findings[-1]["topic"] == "docker"
    assert all(found["status"] == "ok" or found["fix"] for found in findings)


def test_doctor_explains_an_unusable_scratch_folder():
    assert "cannot hold an overlay" in cli("doctor", code=1, TMAX_GYM_SCRATCH="/proc")


def test_a_failed_install_names_the_way_around(tmp_path):
    settings = {"TMAX_GYM_HOME": str(tmp_path), "TMAX_GYM_CONDA_CHANNEL": f"file://{tmp_path}/none"}
    assert "offline use" in cli("demo", code=1, PATH="/nowhere", **settings)


def test_every_starter_task_is_sound():
    results = json.loads(cli("check", "starter", "--json"))
    assert [(result["untouched"], result["solved"]) for result in results] == [(0, 1)] * 8


def test_check_fails_for_each_kind_of_unsound_task(write_task, tmp_path):
    write_task("set/sound")
    write_task("set/free", test="echo 1 >/logs/verifier/reward.txt")
    write_task("set/unsolved", files={"solution/solve.sh": "echo oops"})
    write_task("set/no-solution", files={"solution/solve.sh": None})
    write_task("set/broken", toml="[agent")
    write_task("set/gpu", toml="[environment]\ngpus = 1")
    results = json.loads(cli("check", tmp_path / "set", "--json", code=1))
    problems = {result["task_id"]: result["problem"] for result in results if not result["passed"]}
    causes = {"free": "untouched", "unsolved": "oops", "no-solution": "no solution"}
    causes |= {"broken": "TOML", "gpu": "GPUs"}
    assert problems.keys() == causes.keys()
    assert all(cause in problems[name] for name, cause in causes.items())
    assert [result["task_id"] for result in results] == sorted([*causes, "sound"])
    assert "1 of 1" in cli("check", tmp_path / "set/sound")


@pytest.mark.parametrize("ending", ["submit\n", ""])
def test_play(ending):
    typed = "cat >hello.txt <<END\nHello, world!\nEND\nif true\nthen (exit 4)\nfi\n" + ending
    shown = cli("play", "tmax/hello-world", typed=typed)
    assert "[exit 4]" in shown and "[submitted, reward 1]" in shown and "1 passed" in shown


def test_an_unknown_task_suggests_the_nearest():
    assert "Did you mean bug-hunt?" in cli("play", "bughunt", code=1)


def test_images(write_task):
    task = write_task("[bold]x", dockerfile="FROM tmax-gym-starter\nENV LISTED=1")
    (built,) = json.loads(cli("images", "build", task, "--json"))
    assert built["key"] in cli("images", "list") and "_bold_x" in cli("images", "list")
    cli("images", "remove", built["key"])
    assert built["key"] not in [row["key"] for row in json.loads(cli("images", "list", "--json"))]
    assert "no image is called" in cli("images", "remove", built["key"], code=2)


# These need Ray or torch, and are run by test_rllib.py, test_runs.py and test_trl.py.
RUN_ELSEWHERE = "rllib", "pool", "sft", "grpo", "easy"


@pytest.mark.parametrize(
    "example",
    [p for p in sorted(EXAMPLES.glob("*.py")) if not p.name.startswith(RUN_ELSEWHERE)],
)
def test_examples(example):
    assert "reward" in subprocess.check_output([sys.executable, example], text=True)
