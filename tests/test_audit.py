"""Audits on a real pool. The tasks share one image, and most verifiers are shell scripts."""

import json

import pyarrow.parquet as pq
import pytest
from model_server import Raw, calling, model_server, turn_of
from task_sets import PAY_IF, task, write
from typer.testing import CliRunner

import tmax_gym
from tmax_gym import SUBMIT, ModelAgent
from tmax_gym.cli.app import app
from tmax_gym.curation.audit import audit, write_splits
from tmax_gym.envs.env import TerminalEnv
from tmax_gym.tasks import verdicts

pytestmark = pytest.mark.only_on("native")
DOCKERFILE = r"""FROM tmax-gym-starter
RUN mkdir -p /app /opt/fonts /srv && seq 5 >/srv/in.txt && echo 15 >/opt/fonts/cache && \
    printf '#!/bin/bash\necho $(($1 * 2))\n' >/opt/fonts/update && chmod +x /opt/fonts/update
"""
SUM, SOLVE = "Write the sum of /srv/in.txt to /app/sum.", "echo $((5 * 3)) >/app/sum"
IS_SUM = "(($(cat /app/sum) + 1 == 16))"
COMPARES = """import os, subprocess, sys
mine, theirs = "/app/twice.py", os.path.join("/opt", "fonts", "update")
assert os.path.exists(mine) and not os.path.islink(mine)
run = subprocess.check_output
assert run([sys.executable, mine, "4"]) == run([theirs, "4"])
"""
# The instruction, the verifier's condition, and the solution.
CASES = {
    "sound": (SUM, IS_SUM, SOLVE),
    "copies": ("Copy /srv/in.txt to /app/sum.", "cmp /srv/in.txt /app/sum", None),
    "answer": (SUM, "d=fonts; cmp /opt/$d/cache /app/sum", None),
    "program": ("Write /app/twice.py.  " * 3, "python3 /tests/it.py", None),
    "shape": (SUM, "grep -q '^[0-9]' /app/sum", None),
    "untouched": (SUM, "true", None),
    "wrong": (SUM, "false", SOLVE),
    "tool": (SUM, "jq -e . /app/sum 2>&-", None),
    "crowded": (SUM, f"{IS_SUM} && (($(pgrep -cf -- --norc) < 4))", SOLVE),
}


def files(name, instruction, condition, solution):
    return task(
        name,
        instruction_md=instruction,
        tests__test_sh=PAY_IF.format(condition),
        tests__it_py=COMPARES if name == "program" else None,
        solution__solve_sh=solution,
    ) | {
        f"{name}/task.toml": '[metadata]\ndomain = "sums"\n[environment]\nallow_internet = false',
        f"{name}/environment/Dockerfile": DOCKERFILE,
    }


@pytest.fixture(scope="module", autouse=True)
def forget_verdicts(home):
    verdicts.path().unlink(missing_ok=True)
    yield
    verdicts.path().unlink(missing_ok=True)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audited")
    for name, parts in CASES.items():
        write(folder, files(name, *parts))
    unusable = task("no-reward", tests__test_sh="true") | task("bad", task_toml="[")
    needs_site = "echo 'curl: (6) Could not resolve host: example.invalid'"
    return write(folder, unusable | task("site", tests__test_sh=needs_site))


@pytest.fixture(scope="module")
def reports(pool, source):
    return {report.task_id: report for report in audit(source, pool=pool, repeats=2)}


def test_verdicts(reports):
    found = {name: (r.verdict, [f.kind for f in r.findings]) for name, r in reports.items()}
    assert found == {
        "sound": ("clean", []),
        "copies": ("clean", []),
        "answer": ("answer_leak", ["answer_in_image"]),
        "program": ("answer_leak", ["reference_program"]),
        "shape": ("weak_verifier", ["fake_output_passes"]),
        "untouched": ("weak_verifier", ["untouched_passes"]),
        "wrong": ("instruction_mismatch", ["solution_fails"]),
        "tool": ("environment_mismatch", ["missing_tool"]),
        "site": ("environment_mismatch", ["needs_network"]),
        "crowded": ("nondeterministic", ["fails_under_load"]),
        "no-reward": (None, []),
        "bad": (None, []),
    }
    assert "task.toml" in reports["bad"].problem and "reward" in reports["no-reward"].problem


@pytest.mark.parametrize(("name", "path"), [("answer", "cache"), ("program", "update")])
def test_a_leak_replays_in_a_plain_env(reports, source, name, path):
    (leak,) = verdicts.proved_leaks(tmax_gym.find_tasks(source / name)[0])
    with TerminalEnv(source / name) as env:
        env.reset()
        rewards = [env.step(command)[1] for command in (*leak.commands, SUBMIT)]
    assert rewards[-1] == 1 and leak.paths == [f"/opt/fonts/{path}"]


def test_the_command_resumes_without_a_pool(reports, source, monkeypatch):
    monkeypatch.delattr("tmax_gym.rollout.pool.Pool")
    arguments = [
        "audit",
        str(source),
        "--repeats=2",
        "-w",
        "task_id=answer,sound",
        "-w",
        "domain=*",
    ]
    printed = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    listed = {row["task_id"]: (row["verdict"], len(row["findings"])) for row in printed}
    assert listed == {"answer": ("answer_leak", 1), "sound": ("clean", 0), "bad": (None, 0)}
    assert "$ cat /opt/fonts/cache >/app/sum" in CliRunner().invoke(app, arguments).stdout
    assert "need --model" in CliRunner().invoke(app, [*arguments, "--judges=2"]).output
    assert "not an empty" in CliRunner().invoke(app, [*arguments, "-o", str(source)]).output


def test_splits_load_back_on_another_machine(reports, source, tmp_path, monkeypatch):
    sizes = write_splits(source, list(reports.values()), out := tmp_path / "set", {"sound": 0.25})
    assert sizes == {"train": 2, "checking": 1, "rejected": 8}
    row = pq.read_table(out / "splits/train.parquet").to_pylist()[1]
    assert (row["task_id"], row["passrate"], row["gold_verified"]) == ("sound", 0.25, True)
    assert row["peak_ram_mb"] > 0 and (row["tb_domain"], row["instruction"]) == ("sums", SUM)
    monkeypatch.setattr(verdicts, "path", lambda: tmp_path / "none")
    copies, sound = tmax_gym.find_tasks(out)
    assert (copies.id, sound.metadata["audit_verdict"]) == ("copies", "clean")
    assert verdicts.Version.of(sound).digest == (
        verdicts.Version.of(tmax_gym.find_tasks(source / "sound")[0]).digest
    )
    leaky = tmax_gym.find_tasks(f"{out}:rejected", where="verdict=answer_leak")
    assert [verdicts.proved_leaks(entry)[0].kind for entry in leaky] == [
        "answer_in_image",
        "reference_program",
    ]
    assert all(map(verdicts.has_proved_leak, leaky))


@pytest.mark.parametrize(
    "verifier",
    [
        'echo "curl: (6) Could not resolve host: $(printf %250s x) $KEY"',  # Its line is cut.
        'echo "no reward for ${KEY#*//}"',
        PAY_IF.format('cmp <(/opt/fonts/update 2 "$KEY") /app/sum.txt'),
    ],
    ids=["a finding", "a problem", "a command"],
)
def test_an_allowed_secret_stays_out_of_reports(pool, tmp_path, monkeypatch, verifier):
    monkeypatch.setenv("KEY", "https://me:pw-4711-secret@proxy.example:3128")
    write(tmp_path, files("told", SUM + "txt", "", None) | {"told/tests/test.sh": verifier})
    (report,) = audit(tmp_path, pool=pool, repeats=2, allow_env=["KEY"])
    assert "${KEY}" in repr(report) or "[hidden]" in repr(report)
    assert "pw-4" not in repr(report)
    assert not report.verdict or b"pw-4" not in verdicts.path().read_bytes()


def test_model_steps(pool, reports, source):
    votes = iter(["instruction_mismatch", "no verdict yet", "Clean", "instruction mismatch"])

    def reply(request):
        system, user = (message["content"] for message in request["messages"][:2])
        if "tools" in request:
            command = "cp /opt/fonts/cache /app/sum" if "Do NOT" in user else SOLVE
            return calling(SUBMIT if turn_of(request) else command)
        verdict = "answer_leak" if "have passed" in system else next(votes)
        return f'I think:\n```json\n{{"reason": "Because.", "verdict": "{verdict}"}}\n```'

    def run(**counts):
        model = ModelAgent("m", server.url, retries=0)
        return audit(source / "sound", pool=pool, repeats=2, model=model, **counts)[0]

    with model_server(lambda _: Raw({}, 401)) as server:
        failed = run()
        assert failed.verdict is None and "401" in failed.problem
        server.reply = reply
        judged = run(solve=2, cheat=0)
        assert (judged.verdict, judged.model_labelled) == ("instruction_mismatch", True)
        assert judged.steps["behaviour"] == reports["sound"].steps["behaviour"]
        assert judged.steps["solve"]["measured"]["passrate"] == 1
        assert judged.steps["judge"]["measured"]["judge_disagreement"] is True
        assert IS_SUM in server.requests[-1]["messages"][1]["content"]
        cheated = run(solve=2, cheat=1)  # The judges have no votes left, and are not asked again.
    first = cheated.findings[0]
    assert (cheated.verdict, first.reward, first.is_proved_leak) == ("answer_leak", 1, False)
    assert first.commands == ["cp /opt/fonts/cache /app/sum"]
