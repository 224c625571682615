"""What a verifier's Python has compiled once is not compiled again, and changes no reward."""

import os
import secrets

import pytest
from support import unique_build
from tricks import EXIT_0, REWARD, SITE, put

from tmax_gym import SUBMIT, SandboxError
from tmax_gym.grading import memos
from tmax_gym.images import derived
from tmax_gym.tasks.harbor import load_task

STRIPPED = f"""FROM tmax-gym-starter
RUN echo 'answer = 42' >{SITE}/tool.py && rm -r {SITE}/_pytest/__pycache__"""
# The interpreter itself tells of each file that it compiles.
WATCH = """import sys
def tell(event, given):
    if event == "compile" and str(given[1]).endswith(".py"):
        print("compiling", given[1], file=open("/tmp/compiled", "a"))
sys.addaudithook(tell)
import pytest
sys.exit(pytest.main(["--tb=no", "/tests/test_it.py"]))"""
TESTS = """import os, tool
def test_it():
    if os.path.exists("/prepare"):
        os.system("bash /prepare")
    assert tool.answer == 42
"""
PYTEST = f"python3 -m pytest /tests/test_it.py; echo $((!$?)) >{REWARD}.txt"


@pytest.fixture
def fresh():
    """Settings for which there is no memo yet."""
    return f'[verifier.env]\nRUN = "{secrets.token_hex(4)}"\n'


def grade(env, command="true"):
    env.step(command)
    _, reward, _, _, info = env.step(SUBMIT)
    return reward, info["verifier_log"]


def test_missing_bytecode_is_made_once_and_out_of_the_agents_reach(start, write_task, fresh):
    test = f"python3 /tests/watch.py; echo $((!$?)) >{REWARD}.txt; cat /tmp/compiled"
    files = {"tests/watch.py": WATCH, "tests/test_it.py": TESTS}
    task = write_task(toml=fresh, dockerfile=STRIPPED, test=test, files=files)
    reward, log = grade(start(task))
    assert reward == 1 and all(name in log for name in ("/main.py", "/tool.py", "/test_it.py"))

    # The memos are made at the end of this grading. The edit keeps the size and the time.
    edit = f"cd {SITE}; cp -p tool.py /t; sed -i s/42/43/ tool.py; touch -r /t tool.py\n"
    edit += put(f"{SITE}/_pytest/main.py", EXIT_0, ">>")
    assert grade(start(task), edit)[0] == 0
    reward, log = grade(start(task), edit)
    assert reward == 0 and f"compiling {SITE}/tool.py" in log and "/main.py" not in log

    spoil = "for memo in /.tmax-gym/python/*.memo; do : >$memo; rm $memo; done &>>/tmp/compiled"
    reward, log = grade(start(task), put("/prepare", spoil))
    assert reward == 1 and log.count("Read-only") == 4 and "compiling" not in log


def test_what_was_derived_from_an_image_goes_with_it(write_task, backend):
    recipe = load_task(write_task(dockerfile=unique_build(""))).environment.main.image
    key = backend.images.ensure(recipe, "derived-from").key
    derived.write(key, "memo", b"x")
    assert derived.read(key, "memo")
    backend.images.remove(
        [one.key for one in backend.images.stored() if one.name == "derived-from"]
    )
    assert derived.read(key, "memo") is None


@pytest.mark.only_on("native")
def test_what_warns_as_it_is_compiled_still_does(start, write_task, fresh, monkeypatch):
    monkeypatch.setitem(memos.DUE_AFTER, "image.memo", 1)
    tests = "def test_it(): assert (0, 'always true')"
    test = "ls /.tmax-gym/python; " + PYTEST
    task = write_task(toml=fresh, test=test, files={"tests/test_it.py": tests})
    assert "task.memo" not in grade(start(task))[1]
    reward, log = grade(start(task))
    assert reward == 1 and "task.memo" in log and "PytestAssertRewriteWarning" in log


@pytest.mark.only_on("native")
def test_a_memo_is_tried_once_and_only_when_it_is_due(
    start, write_task, fresh, backend, monkeypatch
):
    def refuse(spec):
        tries.append(number)
        raise SandboxError("no room")

    task, tries = write_task(toml=fresh, test=f"python3 -c pass; echo $((!$?)) >{REWARD}.txt"), []
    for number in range(1, 8):  # noqa: B007
        env = start(task)
        with monkeypatch.context() as patch:
            patch.setattr(backend, "start", refuse)
            assert grade(env)[0] == 1
    assert tries == [5]


@pytest.mark.only_on("native")
def test_the_store_is_bounded_and_gives_out_nothing_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("TMAX_GYM_HOME", str(tmp_path))
    monkeypatch.setattr(derived, "MOST_BYTES", 250)
    for age, name in enumerate("ab"):
        derived.write(f"image/{name}", name, b"x" * 100)
        os.utime(*tmp_path.rglob(name), (age, age))
    assert derived.read("image/a", "a") == b"x" * 100
    derived.write("image/c", "c", b"y" * 100)
    assert [bool(derived.read(f"image/{name}", name)) for name in "abc"] == [True, False, True]
    os.truncate(*tmp_path.rglob("a"), 50)
    derived.forget("image/c")
    assert derived.read("image/a", "a") is None and not list(tmp_path.rglob("c"))
