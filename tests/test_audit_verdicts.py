"""Verdicts as columns, and what the audit makes of text. Nothing here starts a sandbox."""

import shutil

import gymnasium as gym
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from task_sets import saved, tar, task, write
from typer.testing import CliRunner

import tmax_gym
from tmax_gym import TaskError
from tmax_gym.cli.app import app
from tmax_gym.curation.audit import environment, judging
from tmax_gym.curation.audit.instruction import Instruction
from tmax_gym.curation.audit.secrets import Secrets
from tmax_gym.curation.audit.tracing import Trace
from tmax_gym.runs.folder import Run
from tmax_gym.runs.records import new_record
from tmax_gym.tasks import verdicts
from tmax_gym.tasks.findings import Finding, Report
from tmax_gym.tasks.harbor import load_task
from tmax_gym.tasks.verdicts import Version

FILES = task("leaky") | task("judged") | task("fine") | task("new")


@pytest.fixture
def source(tmp_path, forget_registrations):
    fine, judged, leaky, _ = tmax_gym.find_tasks(folder := write(tmp_path / "set", FILES))
    proof = Finding("answer_in_image", "answer_leak", "", ["cp /a /done"], 1.0, ["/a"])
    word = Finding("judged", "answer_leak", "", model_labelled=True)
    reports = [
        (fine, Report("fine", "clean")),
        (judged, Report("judged", "answer_leak", [word], model_labelled=True)),
        (leaky, Report("leaky", "answer_leak", [proof])),
    ]
    verdicts.save((Version.of(entry), report) for entry, report in reports)
    yield folder
    verdicts.path().unlink()


def ids(tasks, where):
    return [entry.id for entry in tmax_gym.find_tasks(tasks, where)]


def drawn(tasks, where=None):
    with gym.make("tmax-gym/task-set", tasks=tasks, where=where) as env:
        return env.unwrapped.task_ids


def test_a_verdict_follows_the_files(source, tmp_path):
    copy, archive = shutil.copytree(source, tmp_path / "copy"), tmp_path / "a.tar.gz"
    tmax_gym.add_tasks(source, "verdict=*", prefix="my")
    for each in (source, copy, saved(archive, tar(FILES))):
        assert ids(each, "verdict=clean") == ids(each, "audit_verdict=clean") == ["fine"]
    assert ids("catalogue", "finding=answer_in_image") == ["my-leaky"]
    assert gym.make("tmax/my-fine").unwrapped.task.metadata["verdict"] == "clean"


def test_an_edit_ends_it(source):
    tmax_gym.add_tasks(source)
    listed = tmax_gym.find_tasks(source)
    (source / "leaky/solution/solve.sh").write_text("touch /DONE\n")  # Of the same size.
    for each in (source, "catalogue", listed):
        assert ids(each, "verdict=") == ["leaky", "new"]
    (source / "leaky/solution/solve.sh").write_text("touch /done\n")
    assert ids(source, "proved_leak=true") == ["leaky"]


def test_task_sets_leave_out_proved_leaks(source, capsys):
    assert drawn(source) == drawn(source, "verdict!=ambiguous") == ["fine", "judged", "new"]
    assert "left out 1 tasks with a proved leak" in capsys.readouterr().err
    assert drawn(source, "proved_leak=*") == ["fine", "judged", "leaky", "new"]
    assert drawn(source, {"verdict": "answer_leak"}) == ["judged", "leaky"]
    with pytest.raises(TaskError, match="only tasks with a proved leak"):
        drawn(source / "leaky")
    with pytest.raises(ValueError, match="tmax-gym audit"):
        ids(source / "new", "verdict=clean")


def test_exports_leave_out_proved_leaks_of_earlier_runs(source, tmp_path):
    entries, steps = tmax_gym.find_tasks(source), [{"action": "ls", "observation": ""}]
    with Run.open(folder := tmp_path / "run", {}, entries) as run:
        list(run.records())
        run.resume(drop_failed=False)
        for entry in entries:
            played = {"reward": 1, "steps": steps, "task_digest": Version.of(entry).digest}
            run.add(new_record(entry, 0) | played)
    result = tmax_gym.export(folder, "sft", out := tmp_path / "out.jsonl")
    assert result.dropped == {"of tasks with a proved leak": 1} and "leaky" not in out.read_text()
    assert tmax_gym.export(folder, "sft", out, leaks=True).kept == 4


def test_a_long_list_has_verdicts_only_when_asked(source, monkeypatch):
    def listed(*options):
        return CliRunner().invoke(app, ["tasks", "list", *options]).output

    tmax_gym.add_tasks(source)
    assert "answer_leak" in listed()
    monkeypatch.setattr("tmax_gym.cli.tasks.listing._MOST_UNASKED_VERDICTS", 3)
    assert "answer_leak" not in listed() and "-c verdict" in listed()
    for options in ("-cVerdict", "--json", "-wproved_leak=true", "-wtask_id=leaky"):
        assert "answer_leak" in listed(options)


def test_what_is_a_secret():
    values = {"ON": "1", "DATA": "/opt/data", "KEY": "/Ab+cdef", "PEM": "a\nfirst-line-of-it\nb"}
    secrets = Secrets(values)
    assert secrets.hidden("1 /opt/data/x /Ab+cdef") == "1 /opt/data/x ${KEY}"
    assert secrets.hidden(repr(values["PEM"])) == r"'a\n[hidden]\nb'"
    assert Secrets(["NOT_SET_ANYWHERE"]).hidden("text") == "text"


def test_a_hook_that_only_apptainer_runs(write_task):
    def found(script, dockerfile="FROM tmax-gym-starter"):
        folder = write_task(dockerfile=dockerfile, files={"environment/up.sh": script})
        return environment.unused_hook(load_task(folder))

    assert "99-x.sh" in found(hook := "cat << 'EOF' > /.singularity.d/env/99-x.sh\r\n").summary
    assert not found(f"# {hook}") and not found(hook, "FROM a\nENTRYPOINT /start")


def test_a_trace_tells_programs_from_data():
    (trace := Trace()).read_log(
        "+/app\td=/opt/x\n++/app\ttimeout 5 python3 -u run.py in.txt\n"
        "['run', '/', '/bin/sh', '-c', 'cat /a | ref -q']\n['host', '/', 'example.invalid']\n"
        "['path', '/tests', '/opt/__pycache__/m.cpython-312.pyc']"
    )
    trace.read_text('read -r x <"$d/key"; curl https://host/no/path')
    assert list(trace.runs) == ["/app/run.py", "cat", "ref"] and "example.invalid" in trace.hosts
    assert list(trace.paths) == ["/app/run.py", "/app/in.txt", "/a", "/opt/m.py", "/opt/x/key"]


def test_a_forbidden_shortcut_is_no_demand():
    assert Instruction("Write a wrapper for /opt/ref.").asks_to_wrap("/opt/ref")
    assert not Instruction("Match /opt/ref. Do not wrap /opt/ref.").asks_to_wrap("/opt/ref")
    assert not Instruction("What it calls is equivalent to /opt/ref.").asks_to_wrap("/opt/ref")


PIECES = ["+/a\t", "['run', '/', ", "'sh', '-c', ", "{", '"verdict":', '"clean"', "}", "]", "\n"]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*PIECES, "'", "\0", "x=", "/", "`", "1"])).map("".join))
def test_any_text_is_read(text):
    (trace := Trace()).read_log(text)
    trace.read_text(text)
    assert all(path.startswith("/") and path.isprintable() for path in trace.paths)
    assert all(example in text for example in Instruction(text).examples("/a"))
    assert judging.read_vote(text, ["clean"]) in (None, {"verdict": "clean", "reason": ""})
