"""Whose fault it is when there is no usable reward: the agent's, the task's or the machine's."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
from support import BACKEND, wait_until
from tricks import REWARD

from tmax_gym import SUBMIT, SandboxError, TaskError
from tmax_gym.grading import verifier
from tmax_gym.grading.controls import Memory
from tmax_gym.grading.script import Script
from tmax_gym.sandbox.patience import Patience
from tmax_gym.tasks.files import File

PAY = f"echo $((!$?)) >{REWARD}.txt"
PYTEST = f"python3 -m pytest /tests/test_it.py; {PAY}"
TESTS = {"tests/test_it.py": "def test_it(): open('/done')"}
# A download that fails as curl's does, with no packet sent.
DOWNLOAD = """[ -e /mirror ] && uvx() { "$@"; } || echo "curl: (6) Could not resolve host: a"
uvx pytest /tests/test_it.py; """
on_one_backend = pytest.mark.only_on("native")  # For what is decided above the backends.
NETWORK = '[environment]\nnetwork_mode = "public"'


@pytest.fixture
def runs(monkeypatch):
    """Grows with each run of a verifier."""
    seen, run_tests = [], verifier.run_tests
    monkeypatch.setattr(
        verifier, "run_tests", lambda *given: seen.append(given) or run_tests(*given)
    )
    return seen


def grade(env, command="true"):
    _, reward, terminated, _, info = env.step(command)
    if not terminated:
        _, reward, _, _, info = env.step(SUBMIT)
    return reward, info["verifier_status"]


@on_one_backend
def test_a_control_is_run_only_when_needed_and_once_for_all_envs(start, write_task, runs):
    task = write_task(test=f"[ -e /stop ] && exit; {PYTEST}", files=TESTS)
    assert (grade(start(task)), grade(start(task), "touch /done")) == ((0, "ok"), (1, "ok"))
    assert len(runs) == 2
    assert [grade(start(task), "touch /stop") for _ in range(2)] == [(0, "no_reward")] * 2
    assert len(runs) == 5
    (task / "tests/test.sh").write_text("true")
    with pytest.raises(TaskError, match="wrote neither"):
        grade(start(task))


def test_few_controls_are_remembered():
    memory = Memory(size=2)
    for key in (1, 2, 1, 3):
        memory.recall(key) or memory.keep(key, str(key))
    assert [memory.recall(key) for key in (1, 2, 3)] == ["1", None, "3"]


@pytest.mark.parametrize(
    ("script", "tests", "message"),
    [
        (PYTEST, {}, "test_it.py is missing"),
        (PYTEST, {"tests/test_it.py": "def ("}, "syntax error"),
        (PYTEST, {"tests/test_it.py": ""}, "finds no tests"),
        (PYTEST.replace(";", " --ctrf x;"), TESTS, "(?s)pytest does not start.*--ctrf"),
        (DOWNLOAD + PAY, TESTS, "(?s)Could not resolve.*needs a network, and is given none"),
    ],
)
@on_one_backend
def test_a_zero_without_tests_is_an_error(start, write_task, script, tests, message):
    with pytest.raises(TaskError, match=message):
        grade(start(write_task(test=script, files=tests)), "touch /done")


@pytest.mark.parametrize(
    ("script", "tests"),
    [
        (f"[ -e /done ] && {PYTEST}", TESTS),
        (PYTEST, {"tests/test_it.py": "import solution"}),
        (PYTEST, {**TESTS, "tests/conftest.py": "import solution"}),
        (f"echo 'Could not resolve host'; curl; # install curl\n{PYTEST}", TESTS),
    ],
)
@on_one_backend
def test_a_zero_for_missing_work_is_a_zero(start, write_task, script, tests):
    assert grade(start(write_task(test=script, files=tests))) == (0, "ok")


@pytest.mark.parametrize("script", [DOWNLOAD + PAY, DOWNLOAD.replace("pytest", "judge")])
def test_a_machine_without_the_network_that_a_task_needs_says_so(start, write_task, script):
    with pytest.raises(SandboxError, match=r"(?s)Could not resolve.*task needs the network"):
        grade(start(write_task(toml=NETWORK, test=script)), "touch /done")


@on_one_backend
def test_a_download_that_fails_only_for_the_agent(start, write_task):
    script = f"[ -e /blocked ] || touch /mirror; rm -f /blocked; {DOWNLOAD}{PAY}"
    task = write_task(toml=NETWORK, test=script, files=TESTS)
    assert grade(start(task), "touch /done /blocked") == (1, "ok")  # It gets a second try.
    assert grade(start(task), "mkdir /blocked") == (0, "no_reward")


@pytest.mark.only_on("native")
def test_a_limit_that_kills_pid_1_scores_zero(start):
    limit = "python3 -c 'import resource as r; r.prlimit(1, r.RLIMIT_CPU, (0, 0))'"
    assert grade(start(), f"{limit}; while :; do kill -INT 1; done") == (0, "no_reward")


def service(command):
    text = f"""services:
  side: {{image: tmax-gym-starter, command: [bash, -c, '{command}'], volumes: ["v:/v"]}}
  main: {{volumes: ["v:/v"]}}
volumes: {{v: }}"""
    return {"environment/docker-compose.yaml": text}


def await_end_of_service(env):
    wait_until(lambda: env._episode._stack.seconds_to_casualty() is not None)


@on_one_backend
def test_a_service_that_crashes_by_itself_is_the_tasks_fault(start, write_task):
    with pytest.raises(TaskError, match=r"(?s)code 3.*out of luck"):
        env = start(write_task(files=service("sleep 1; echo out of luck; exit 3")))
        await_end_of_service(env)
        grade(env)


def test_a_service_that_the_agent_ends_is_its_own_doing(start, write_task):
    tells_exits_from_kills = tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 15)
    code = 137 if BACKEND == "native" or tells_exits_from_kills else 3
    env = start(write_task(files=service(f"until [ -e /v/stop ]; do sleep .02; done; exit {code}")))
    env.step("touch /v/stop")
    await_end_of_service(env)
    assert grade(env) == (0, "ok")


@contextmanager
def crowded(cpu):
    """Processes of ours that leave a sandbox a small share of that CPU."""
    spin = f"import os; os.sched_setaffinity(0, [{cpu}])\nwhile True: pass"
    crowd = [
        subprocess.Popen([sys.executable, "-c", spin], start_new_session=True) for _ in range(3)
    ]
    try:
        yield
    finally:
        for process in crowd:
            process.kill()
            process.wait()


@on_one_backend
def test_waiting_for_a_busy_machine_counts_against_no_timeout(start, write_task):
    cpu = min(os.sched_getaffinity(0))
    work = f"python3 -c 'import os, time; os.sched_setaffinity(0, [{cpu}])\n"
    work += "while time.process_time() < .7: pass'"
    toml = f'''[verifier]
timeout_sec = 2
[environment.healthcheck]
command = """{work}"""
timeout_sec = 2
retries = 1'''
    with crowded(cpu):
        assert grade(start(write_task(toml=toml, test=f"{work}; {PAY}"))) == (1, "ok")


def test_a_machine_that_stays_short_of_cpu_is_at_fault():
    waited = iter([0, 30, 61])
    patience = Patience(0, lambda: next(waited))
    assert not patience.is_over()
    patience.deadline = 0
    with pytest.raises(SandboxError, match="short of CPU"):
        patience.is_over()


@on_one_backend
def test_a_verifier_that_the_agent_keeps_busy_times_out(start, write_task):
    script = f"[ -e /spin ] && while :; do :; done; false; {PAY}"
    env = start(write_task(toml="[verifier]\ntimeout_sec = 1", test=script))
    assert grade(env, "touch /spin; for _ in 1 2; do (while :; do :; done) & done") == (
        0,
        "timeout",
    )


@on_one_backend
def test_a_script_with_very_long_lines_is_read_at_once():
    assert not Script.read([File("test.sh", b"a" * 500_000 + b"\n" * 400_000)]).installed
