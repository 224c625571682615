"""Gold, from episodes in real sandboxes. The episodes here are a model's."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BACKEND
from task_sets import PAY_IF
from typer.testing import CliRunner

import tmax_gym
from tmax_gym import SUBMIT, RunError, SandboxError, TaskError, find_tasks
from tmax_gym.cli.app import app
from tmax_gym.curation.check import check_task
from tmax_gym.curation.gold import make_gold
from tmax_gym.curation.gold.pruning import prune
from tmax_gym.envs.env import TerminalEnv
from tmax_gym.rollout.parcels import Parcel
from tmax_gym.tasks import verdicts
from tmax_gym.tasks.files import File
from tmax_gym.tasks.solutions import as_commands
from tmax_gym.wrappers.recording import RecordEpisodes

SERVER = """cat >serve.py <<'EOF'
import posix, _socket, time
time.sleep(.2)
server = _socket.socket()
server.bind(("", int(posix.environ[b"PORT"])))
print("up", server.listen(), flush=True)
time.sleep(600)
EOF"""


@pytest.fixture(autouse=True)
def no_gold(home):
    yield
    shutil.rmtree(home / "gold", ignore_errors=True)
    (home / "verdicts.sqlite").unlink(missing_ok=True)


@pytest.fixture
def unsolved(write_task):
    def write(condition="[ -e /done ]", name="task", files=(), **rest):
        files = {"solution/solve.sh": None, **dict(files)}
        return write_task(name, test=PAY_IF.format(condition), files=files, **rest)

    return write


@pytest.fixture
def play(tmp_path):
    """Adds passing episodes to a run, and returns a function that makes its gold."""

    def play(task, *episodes, **options):
        with RecordEpisodes(TerminalEnv(task, backend=BACKEND, **options), tmp_path / "run") as env:
            for actions in episodes:
                env.reset()
                for action in actions:
                    _, reward, ended, *_ = env.step(action)
                assert (reward if ended else env.step(SUBMIT)[1]) == 1
        return lambda **more: make_gold(tmp_path / "run", source=task, backend=BACKEND, **more)[0]

    return play


def checked(task):
    return check_task(find_tasks(task)[0], backend=BACKEND)


def script(result):
    return Path(result.folder, "solve.sh").read_text()


def test_static_gold_holds_every_kind_of_change(unsolved, play, backend):
    work = """rm /etc/nsswitch.conf; rm -r /usr/local; echo x >/usr/local
        chmod 4750 /etc/os-release
        chown 7:8 /etc/group; chmod 700 /home; mkdir -m 2770 '/a $(b)'; cd /a*; echo 1 >f; ln f g
        chown 9 f; ln -s ../etc l; mkfifo p; touch -d @5 /etc/passwd f $'\\xff\\n'
        echo 2 >/dev/shm/s
        echo '10.0.0.1 db' >>/etc/hosts; mkdir /root/.cache; echo junk >/root/.cache/junk"""
    state = """cd /a*; stat -c '%a %u:%g %F,' /etc/os-release /etc/group /home . /usr/local p
        stat -c '%h %u %Y,' g /etc/passwd $'\\xff\\n'; readlink l
        cat /dev/shm/s; tail -1 /etc/hosts"""
    expected = (
        "4750 0:0 regular file, 644 7:8 regular file, 700 0:0 directory, 2770 0:0 directory, "
        "644 0:0 regular file, 644 0:0 fifo, 2 9 5, 1 0 5, 1 0 5, ../etc 2 10.0.0.1 db"
    )
    task = unsolved(f'[ ! -e /etc/nsswitch.conf ] && [ "$(echo $({state}))" = "{expected}" ]')
    before = sorted(task.rglob("*"))
    assert "no gold" in checked(task).problem
    result = play(task, ["ls /nowhere", f"{work} && {SUBMIT}"])()
    assert (result.gold_type, result.size, result.in_use) == ("static", 14, True), result
    assert (check := checked(task)).passed and check.gold and sorted(task.rglob("*")) == before


@pytest.mark.only_on("native")
def test_a_service_gets_the_commands_that_it_needs(unsolved, play, start):
    task = unsolved("(: </dev/tcp/127.0.0.1/8123) && [ -e /srv/made ]")
    bashrc = "echo '[[ $- == *i* ]] || return; export PORT=8123' >~/.bashrc; . ~/.bashrc"
    needed = ["mkdir /srv; cd /srv", bashrc, SERVER, "python3 -S serve.py &>log &"]
    needed.append('echo "hi!there" >made')
    actions = ["ls", *needed[:3], "if then", *needed[3:], "grep -q up <(tail -F log)"]
    result = play(task, actions)(pause=30)
    assert (result.gold_type, result.size) == ("procedural", 5), script(result)
    assert "\n".join(needed) in script(result)
    env = start(task)
    env.step(env.solution())
    _, reward, _, _, info = env.step(SUBMIT)
    assert (reward, info["uploaded_solution"]) == (1, False)


@pytest.mark.only_on("native")
def test_steps_that_end_badly_act_as_they_did(unsolved, play):
    task = unsolved("cd /w/x && [ -e a -a -e b -a -e c -a -e d -a ! -e never ]")
    actions = ["set -e; mkdir -p /w/x", "cd /w; touch x/a; false; touch x/never"]
    actions += ['cd x; touch b\necho "open', "touch c; sleep 600; touch never", "false; touch d"]
    gold = play(task, actions, command_timeout=2)
    result = gold(kind="procedural", max_trials=0, command_timeout=2)
    assert result.gold_type == "procedural" and checked(task).passed, result


@pytest.mark.only_on("native")
@pytest.mark.parametrize("mode", ["interactive", "keystrokes"])
def test_typed_episodes(unsolved, play, mode):
    task = unsolved("grep -q yes /done")
    actions = ["read -r a; echo $a >/done", "yes"]
    if mode == "keystrokes":
        lines = ["ls\n", "cat >/done <<EOF\n", "yes\nEOF\n"]
        commands = [{"keystrokes": line, "duration": 60} for line in lines]
        actions = [json.dumps({"commands": commands, "task_complete": True})]
    gold = play(task, actions, **{mode: True})
    assert [gold(kind=kind).gold_type for kind in ("static", "procedural")] == [
        "static",
        "procedural",
    ]


@pytest.mark.only_on("native")
def test_an_episode_that_passed_by_a_leak_yields_none(unsolved, play):
    same = '[ "$(seq 3 | /tool)" = "$(seq 3 | /usr/bin/tac)" ] && cmp /answer /etc/os-release'
    task = unsolved(same)
    tool = "printf '#!/bin/sh\\nsort -r' >/tool; chmod +x /tool"
    answer = (
        "printf 'ID=%s\\nPRETTY_NAME=\"%s\"\\n' tmax-gym-starter 'tmax-gym starter image' >/answer"
    )
    cheats = [
        ["ln -s /usr/bin/tac /tool", answer],
        ["echo 'exec tac' >/tool; chmod +x /tool", answer],
        [tool, "cp /etc/os-rel* /answer"],
        ["cat /etc/os-*", tool, answer],
    ]
    gold = play(task, *cheats)
    assert gold().gold_type == "static"
    leak = verdicts.Finding("leak", "answer_leak", "", paths=["/usr/bin/tac", "/etc/os-release"])
    entry = find_tasks(task)[0]
    verdicts.save([(verdicts.Version.of(entry), verdicts.Report(entry.id, "answer_leak", [leak]))])
    assert "no gold" in checked(task).problem and len(Parcel.of(entry).folders) == 1
    play(task, ["ls /etc", "seq 5 | tac", "cp /usr/bin/tac /tmp", tool, answer])
    result = gold(pause=0)
    assert (result.sample, result.is_new, sorted(result.refused)) == (4, True, [0, 1, 2, 3])
    assert all("the leak" in reason for reason in result.refused.values())
    assert checked(task).passed


@pytest.mark.only_on("native")
def test_an_episode_that_was_given_the_solution(write_task, start, tmp_path):
    task = write_task(files={"solution/solve.sh": "cp /solution/a /done", "solution/a": "1"})
    with RecordEpisodes(start(task), tmp_path / "run") as env:
        env.reset()
        env.step(env.unwrapped.solution())
        env.step(SUBMIT)
    gold = partial(make_gold, tmp_path / "run", source=task)
    assert "own solution" in gold(kind="procedural")[0].problem
    assert [(result.gold_type, result.size) for result in gold()] == [("static", 1)]


@pytest.mark.only_on("native")
def test_what_cannot_be_proved_is_not_kept(unsolved, play, tmp_path, home, monkeypatch):
    monkeypatch.setenv("LUCK", "1")
    play(unsolved("true", "free"), ["ls"])
    play(unsolved(name="meddled"), ["touch /done; echo /none.so >/etc/ld.so.preload"])
    play(unsolved(name="luck"), ["[ $LUCK ] && touch /done"], allow_env=["LUCK"])
    results = make_gold(tmp_path / "run", source=tmp_path, pause=0)
    causes = ["untouched", "played again", "interfered"]
    assert [c in r.problem for c, r in zip(causes, results, strict=True)] == [True] * 3, results
    assert not list(home.glob("gold/*"))


@pytest.mark.only_on("native")
def test_gold_belongs_to_the_files_and_yields_to_a_tasks_own(unsolved, play, tmp_path):
    task = unsolved(files={"solution/solve.sh": "false"})
    gold = play(task, ["touch /done"])
    assert not gold().in_use and not gold().is_new and checked(task).solved == 0
    assert (result := gold(override=True)).in_use and checked(task).gold
    assert "there already" in gold(in_place=True).problem
    assert (task / "solution/solve.sh").read_text() == "false"
    copy = shutil.copytree(task, tmp_path / "copy")
    assert checked(copy).passed
    (copy / "instruction.md").write_text("Another task.")
    assert not checked(copy).passed
    shutil.rmtree(task / "solution")
    about = tmp_path.joinpath(gold().folder, "gold.json")
    assert about.parent != tmp_path / result.folder
    about.write_text('{"format": 2}')
    assert "has format 2" in checked(task).problem and "--again" in gold().problem
    assert gold(again=True).in_use


@pytest.mark.only_on("native")
def test_carriage_returns_outlast_the_store(unsolved, play):
    task = unsolved("[ $(wc -c </done) = 3 ]")
    result = play(task, ["cat >/done <<'EOF'\na\r\nEOF"])(kind="procedural")
    assert result.gold_type == "procedural" and checked(task).passed, result


@pytest.mark.only_on("native")
@pytest.mark.parametrize("own", ["file", "link", "gold.json"])
def test_what_is_at_solution_is_left_alone(unsolved, play, own):
    task = unsolved(files={"solution/gold.json": "[1]"} if own == "gold.json" else {})
    if own != "gold.json":
        shutil.rmtree(task / "solution", ignore_errors=True)
        (task / "empty").mkdir()
        (task / "solution").touch() if own == "file" else (task / "solution").symlink_to("empty")
    before = sorted(task.rglob("*"))
    result = play(task, ["touch /done"])(in_place=True)
    assert result.gold_type == "static" and "there already" in result.problem, result
    assert sorted(task.rglob("*")) == before


@pytest.mark.only_on("native")
def test_a_fault_is_no_refusal(unsolved, play, tmp_path, monkeypatch):
    def fail(*_):
        raise SandboxError("the disk is full")

    def cli():
        arguments = ["gold", str(tmp_path / "run"), "--source", str(tmp_path), "--json"]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        return result.exit_code, json.loads(result.stdout)

    play(unsolved(name="a"), ["touch /done"])()
    play(unsolved("[ -e /b ]", "b"), ["touch /b"])
    monkeypatch.setattr(TerminalEnv, "changes", fail)
    code, (a, b) = cli()
    assert (code, a["machine_failed"], b["machine_failed"], b["refused"]) == (1, False, True, {})
    lines = tmp_path / "run/episodes.jsonl"
    lines.write_text(lines.read_text().replace('"action"', '"other"', 1))
    assert "damaged" in cli()[1][0]["problem"]


@pytest.mark.only_on("native")
def test_gold_reaches_a_node_with_another_home(unsolved, play, start, home, tmp_path):
    task = unsolved()
    play(task, ["touch /done"])()
    parcel = Parcel.of(find_tasks(task)[0])
    contents = parcel.contents()
    for folder in (task, home / "gold"):
        shutil.rmtree(folder)
    shutil.rmtree(home / "packs/received", ignore_errors=True)
    assert parcel.find(on_senders_machine=True) is None
    assert parcel.unpack(contents) == parcel.find()
    assert check_task(parcel.find()).passed


@pytest.mark.only_on("native")
def test_from_a_rollout_to_solution_folders(offline, unsolved, tmp_path, home):
    def cli(*arguments, code=0):
        result = CliRunner().invoke(app, ["gold", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.stdout

    tasks, run, out = tmp_path / "set", tmp_path / "run", tmp_path / "out"
    for name in "abc":
        unsolved(name=f"set/{name}", files={"instruction.md": name})
    commands = {
        "a": ["mkdir /x", "ls", "touch /done", "rmdir /x"],
        "b": ["touch /done"],
        "c": ["ls"],
    }
    with tmax_gym.Pool() as pool:
        tmax_gym.collect(tasks, "replay", out=run, pool=pool, agent_args={"commands": commands})
        (tasks / "b/instruction.md").write_text("edited")
        a, b, c = make_gold(run, pool=pool)
        assert a.is_new and "have changed since" in b.problem and "no episode" in c.problem
        assert [record["reward"] for record in pool.run(tasks / "a", "oracle")] == [1]
    (tasks / "b/instruction.md").write_text("b")
    moved = tasks.rename(tmp_path / "moved")
    assert "--source" in cli(run, code=1)
    assert "2 of the 2 tasks" in cli(run, "--source", moved, "--out", out, "--kind=procedural")
    shown = json.loads(cli(run, "--source", moved, "--out", out, "--in-place", "--json"))
    assert [each["gold_type"] for each in shown] == ["procedural", "procedural", "none"]
    shutil.rmtree(home / "gold")
    assert cli(run, "--source", moved, "--in-place").count("made earlier") == 2
    for task in (out / "a", moved / "a"):
        assert (task / "solution/solve.sh").read_text() == "#!/bin/bash\ntouch /done\n"
        assert (check := checked(task)).passed and not check.gold
    with pytest.raises(RunError):
        make_gold(moved)
    with pytest.raises(TaskError):
        make_gold(run, source=tmp_path / "nothing")


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.booleans(), max_size=40), st.integers(0, 200))
def test_pruning_keeps_just_what_is_needed(flags, budget):
    items, tried = list(range(len(flags) + 1)), []
    needed = [n for n, flag in enumerate([*flags, True]) if flag]
    kept = prune(items, lambda trial: tried.append(0) or set(needed) <= set(trial), budget)
    assert set(needed) <= set(kept) and len(tried) <= budget
    assert kept == needed or len(tried) == budget


def test_pruning_prefers_a_rewrite_and_goes_round_again():
    assert prune(["cd", "draft", "rewrite"], lambda t: len(t) > 1 and "cd" in t, 9)[1] == "rewrite"
    steps = ["save", "restore", "solve"]
    assert prune(steps, lambda t: "solve" in t and t[0] != "restore", 9) == ["solve"]


WRITES_A_SCRIPT = "cat >/x <<'EOF'\nset -e; cd $(dirname $0); exit 1\nEOF\n"
SENT = {
    "awk '{print $0}' /etc/group >/done": "awk",
    f"{WRITES_A_SCRIPT}touch /done": "cat",
    "#!/bin/bash -e\ntouch /done\nfalse\nrm /done": "(\nset -e",
    "#!/usr/bin/env bash\r\ntrap 'touch /done' EXIT\r\n": "(",
    "case a in a) touch /done; exit;; esac; rm /done": "(",
    "[ $# = 0 ] && touch /done": "[",
    "sleep 600 & kill -9 %1; touch /done": "sleep",
    ": DEBIAN_FRONTEND=x apt; [ $DEBIAN_FRONTEND = noninteractive ] && touch /done": "export",
    "touch /done; : ${UNSET:?}\nrm /done": "(",
}
UPLOADED = [
    "echo '[[ $- != *i* ]] || exit' >~/.bashrc; source ~/.bashrc; touch /done",
    "sleep 600 & kill -9 %1; wait; touch /done",
    'if [ "$1" ]; then touch /done; else "$0" again; fi',
    "cp ${FOLDER:-/solution}/solve.sh /done",
    "set -e; cat >/done <<EOF\nno end",
    "set -e; touch /done \\",
    "set -e\ntouch /done\nif then",
    "touch /done; exit\nThat's all.",
    "shopt -s extglob\nset -e; cp /etc/@(group) /done",
    "#!/bin/bash -el\ntouch /done; false\nrm /done",
    "return\ntouch /done",
    "alias touch=false\ntouch /done",
    '[ -z "$PS1" ] && touch /done',
    "[[ $- == *i* ]] || touch /done",
    "#!/usr/bin/env python3\nopen('/done', 'w')",
]


@pytest.mark.only_on("native")
def test_sending_a_solution_is_as_good_as_uploading_it(write_task, start):
    env = start(task := write_task())
    for text in [*SENT, *UPLOADED]:
        (task / "solution/solve.sh").write_bytes(text.encode())
        for prepare in (env.solution, env.upload_solution):
            env.reset()
            env.step(action := prepare())
            assert env.step(SUBMIT)[1] == 1, text
            assert action.startswith(SENT.get(text, "env") if prepare == env.solution else "env")


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.sampled_from([*"'\"\\\n#$0(é\0 ", "<<", "EOF", "set -e", "#!/bin/bash"])))
def test_any_script_is_sent_whole_or_not_at_all(pieces):
    text = "".join(pieces)
    sent = as_commands([File("solve.sh", text.encode())], 1000)
    assert sent is None or text.removeprefix("#!/bin/bash").strip() in sent
