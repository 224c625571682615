"""The same behaviour for other users and on other kinds of machine."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import copy_images

from tmax_gym.host import paths, tools

TESTS = Path(__file__).parent
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
CLI = [sys.executable, "-m", "tmax_gym"]
SMALL_INTERNET = [sys.executable, TESTS / "small_internet.py"]
ALL_CASES = os.environ.get("ALL_CASES")

pytestmark = [pytest.mark.only_on("native"), pytest.mark.usefixtures("as_root")]


def run(*command, **env):
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return result.stdout


def with_mounts(script):
    return ["unshare", "--mount", "sh", "-ec", f'{script}; exec "$@"', "sh"]


@pytest.fixture(scope="module")
def user_home():
    with tempfile.TemporaryDirectory(prefix="tmax-gym-user-", dir="/var/tmp") as home:
        yield home


@pytest.fixture(params=["subordinate", "single"])
def user(request, user_home):
    return [sys.executable, TESTS / "ordinary_user.py", request.param, user_home]


def test_the_demo_passes_for_an_ordinary_user(user):
    assert json.loads(run(*user, *CLI, "demo", "--json"))["reward"] == 1
    findings = {found["topic"]: found for found in json.loads(run(*user, *CLI, "doctor", "--json"))}
    assert findings["network"]["status"] == "ok"
    assert ("usermod" in findings["user ids"]["fix"]) == ("single" in user)


def test_sandboxes_work_for_an_ordinary_user(user):
    files = [
        "conformance",
        "users",
        *["limits", "grading", "tricks", "guards", "honest_rewards", "cleanup", "compose"]
        * ("subordinate" in user),
    ]
    tests = (TESTS / f"test_{name}.py" for name in files)
    assert " passed" in run(*user, *PYTEST, *tests, IS_A_REPEAT="1")
    run(*user, *CLI, "check", "starter" if ALL_CASES or "single" in user else "fix-permissions")


def test_the_network_for_root(start, home):
    start()  # The starter image cannot be made where there is no way out.
    run(*SMALL_INTERNET, *PYTEST, TESTS / "network_cases.py", TMAX_GYM_TEST_HOME=str(home))


def test_the_network_for_an_ordinary_user(user):
    run(*user, *CLI, "images", "build", "hello-world")
    run(*SMALL_INTERNET, *user, *PYTEST, TESTS / "network_cases.py")


FORKS_BESIDE_A_STALLED_KEEPER = """import os, psutil
from contextlib import ExitStack
from tmax_gym.sandbox import backends, conformance
from tmax_gym.tasks.model import Limits
threads = "import _thread as t, time; [t.start_new(time.sleep, (99,)) for _ in range(5000)]"
with ExitStack() as cleanup:
    bench = conformance.Bench(backends.get_backend("native"), cleanup)
    sandbox = bench.start(limits=Limits(processes=64))
    (keeper,) = psutil.Process().children()[0].children()
    keeper.suspend()
    cleanup.callback(keeper.resume)
    os.write(sandbox.terminal, f"python3 -Sc '{threads}'; echo status $?\\n".encode())
    print(conformance.read_until(sandbox, "status 1"))"""


def test_root_without_cgroups(start, home):
    start()
    pid_max = Path("/proc/sys/kernel/pid_max").read_text()
    hidden = with_mounts("mount -t tmpfs none /sys/fs/cgroup")
    assert "memory sampled" in run(*hidden, *CLI, "doctor")
    assert Path("/proc/sys/kernel/pid_max").read_text() == pid_max
    if tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 14):
        shown = run(*hidden, sys.executable, "-c", FORKS_BESIDE_A_STALLED_KEEPER)
        assert "can't start new thread" in shown
    # On a busy machine it gets far before it is stopped, and stalls every other test meanwhile.
    choice = [] if ALL_CASES else ["-k", "not fork_bomb"]
    run(*hidden, *PYTEST, *choice, TESTS / "test_conformance.py", TMAX_GYM_TEST_HOME=str(home))


def test_a_home_that_cannot_hold_an_overlay(tmp_path, start):
    # The home is itself on an overlay. A local disk of the test's own is at /var/tmp.
    for name in ("lower", "upper", "work", "home", "disk"):
        (tmp_path / name).mkdir()
    start()
    copy_images(paths.scratch(), tmp_path / "disk/tmax-gym-0")
    options = f"lowerdir={tmp_path}/lower,upperdir={tmp_path}/upper,workdir={tmp_path}/work"
    mounts = f"mount -t overlay -o {options} none {tmp_path}/home"
    mounts += f"; mount --bind {tmp_path}/disk /var/tmp"
    result = run(*with_mounts(mounts), *CLI, "demo", "--json", TMAX_GYM_HOME=f"{tmp_path}/home")
    assert json.loads(result)["reward"] == 1
    assert (tmp_path / "disk/tmax-gym-0/sandboxes").exists()
    shutil.rmtree(tmp_path / "disk")


def test_a_full_scratch_disk_is_blamed_on_who_filled_it(tmp_path, start):
    script = """import gymnasium, os, tmax_gym
env = gymnasium.make("tmax/hello-world", limits={"disk_mb": 9000})
env.reset()
env.step("echo 'Hello, world!' >hello.txt")
_, reward, _, _, info = env.step("cat /dev/zero >/big")
print(reward, info["outcome"])
env.close()
tmax_gym.sandbox.backends.get_backend().close()
env.reset()
room = os.statvfs("/mnt")
other = os.open("/mnt/other", os.O_CREAT | os.O_RDWR)
os.posix_fallocate(other, 0, room.f_bavail * room.f_frsize - 2**26)
try: env.step("cat /dev/zero >/big"); env.step(tmax_gym.SUBMIT)
except tmax_gym.SandboxError as error: print(error)"""
    small_disk = f"truncate -s 2500M {tmp_path}/disk; mkfs.ext4 -q {tmp_path}/disk"
    small_disk += f"; mount -o loop {tmp_path}/disk /mnt"
    start()
    small_disk += f"; mkdir /mnt/tmax-gym-0; cp -a {paths.scratch()}/images-* /mnt/tmax-gym-0"
    shown = run(*with_mounts(small_disk), sys.executable, "-c", script, TMAX_GYM_SCRATCH="/mnt")
    (tmp_path / "disk").unlink()
    assert "1.0 disk_limit" in shown and "is full" in shown


def test_doctor_explains_a_masked_proc(user):
    masked = with_mounts("mount --bind /dev/null /proc/uptime")
    result = subprocess.run([*masked, *user, *CLI, "doctor"], capture_output=True, text=True)
    assert result.returncode == 1 and "procMount: Unmasked" in result.stdout


def test_installed_programs_are_accepted(tmp_path, monkeypatch):
    ours = tools.find_tools()
    monkeypatch.setenv("PATH", f"{ours.crun.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("TMAX_GYM_HOME", str(tmp_path))
    assert tools.find_tools() == ours and not list(tmp_path.iterdir())
