"""On Docker too, nothing stays behind, nothing else is touched, and no reward is invented."""

import gc
import signal
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
from support import running, wait_until

from tmax_gym import SUBMIT, SandboxError
from tmax_gym.envs.env import TerminalEnv
from tmax_gym.images.recipes import STARTER_RECIPE
from tmax_gym.sandbox.docker import session
from tmax_gym.sandbox.protocol import Membership, Process, SandboxSpec

pytestmark = pytest.mark.only_on("docker")

OWNER = """
import gymnasium, os, tmax_gym
env = gymnasium.make("tmax/hello-world", backend="docker")
env.reset()
env.step("sleep 777 &")
"""


def sandbox_processes(containers):
    found = []
    for process in psutil.process_iter():
        with suppress(OSError):
            cgroups = Path(f"/proc/{process.pid}/cgroup").read_text()
            found += [process] * any(container.id in cgroups for container in containers)
    return running(found)


@pytest.fixture
def ours(engine, backend):
    """Lists the containers that carry our label, of which there are none at first."""
    client = engine.client()

    def ours(role=""):
        label = f"tmax-gym.role={role}" if role else "tmax-gym.owner"
        return client.containers.list(all=True, filters={"label": label}, ignore_removed=True)

    # An earlier test's next sandbox may only now begin to start, and so open the backend again.
    wait_until(lambda: backend.close() or not ours())
    return ours


@pytest.mark.parametrize(
    "script",
    [
        "print(flush=True); env.step('sleep 999')",
        "os.fork() and print(flush=True); input()",
        "print(flush=True)\nwhile True: env.reset()",
    ],
    ids=["in a step", "with a forked child", "amid resets"],
)
def test_containers_die_with_their_owner(ours, python, engine, start, script):
    owner = python(OWNER + script)
    owner.stdout.readline()
    time.sleep(0.3)
    processes = sandbox_processes(ours())
    assert processes
    owner.send_signal(signal.SIGKILL)
    wait_until(lambda: not running(processes) and not sandbox_processes(ours()), 5)
    start().close()  # What was made but never started goes at the next start.
    wait_until(lambda: [c.labels["tmax-gym.role"] for c in ours()] == ["keeper"])


def test_an_owner_that_exits_without_closing_has_cleaned_up(ours, python, engine):
    assert python(OWNER).wait() == 0
    assert not ours()
    assert [volume.name[:14] for volume in engine.client().volumes.list()] == ["tmax-gym-gate-"]


def test_the_next_start_sweeps_only_what_dead_owners_left(ours, python, engine, start):
    bystander, client = start(spare=True), engine.client()
    wait_until(lambda: len(ours()) == 3)
    before = set(ours())
    image = ours("sandbox")[0].image
    labels = {"tmax-gym.owner": "0" * 12, "tmax-gym.role": "sandbox"}
    strangers = [client.containers.create(image, "true", labels=each) for each in ({}, labels)]
    owner = python(OWNER + "print(flush=True); input()")
    owner.stdout.readline()
    owner.send_signal(signal.SIGSTOP)
    (keeper,) = set(ours("keeper")) - before
    keeper.kill()
    owner.kill()
    assert python(OWNER).wait() == 0
    wait_until(lambda: set(ours()) == before | {strangers[1]})
    assert bystander.step("echo ok")[0] == "ok\n"
    for stranger in strangers:
        stranger.remove()


def test_a_running_keeper_sweeps_too(ours, engine, backend, monkeypatch):
    monkeypatch.setattr(session, "_SWEEP_SECONDS", 0.2)
    keeper = backend._live_session()
    (own,) = ours()
    for owner in "ab":  # The second cannot be the first sweep's.
        labels = {"tmax-gym.owner": owner, "tmax-gym.role": "sandbox"}
        engine.client().api.create_container(
            own.image.id, "true", name=f"tmax-gym-{owner}-", labels=labels
        )
        wait_until(lambda: ours() == [own])
    own.kill()
    assert "the Docker engine has stopped" in keeper.last_words()


@pytest.mark.parametrize("victim", ["sandbox", "keeper"])
@pytest.mark.parametrize("moment", ["step", "grading"])
def test_a_container_killed_from_outside_is_an_error(ours, start, write_task, victim, moment):
    env = start(write_task(test="sleep 998; echo 0 >/logs/verifier/reward.txt"), spare=True)
    wait_until(lambda: [c.status for c in ours()] == ["running"] * 3)
    killer = threading.Timer(0.5, lambda: [container.kill() for container in ours(victim)])
    killer.start()
    with pytest.raises(SandboxError):
        env.step(SUBMIT if moment == "grading" else "sleep 2")
    killer.join()
    env.reset()
    assert env.step("echo ok")[0] == "ok\n"
    env.close()
    wait_until(lambda: len(ours()) == 1)


def test_a_lost_side_service_is_an_error(ours, start, write_task):
    text = "services: {db: {image: tmax-gym-starter, command: sleep 555}}"
    env = start(write_task(files={"environment/docker-compose.yaml": text}))
    for container in ours("sandbox"):
        if container.attrs["Args"][-1] == "555" and container.status == "running":
            container.kill()
    with pytest.raises(SandboxError, match="killed from outside"):
        env.step(SUBMIT)


def test_a_group_that_is_starting_does_not_reopen_a_closed_backend(ours, backend):
    image = backend.images.ensure(STARTER_RECIPE, "starter")
    spec = SandboxSpec(image, Process(["sleep", "99"]), membership=Membership("group"))
    with closing(backend.start(spec)):
        backend.close()
        with pytest.raises(SandboxError, match="closed"):
            backend.start(spec)
    assert not ours()


def test_episodes_leave_nothing_and_need_no_exec(ours, engine, write_task):
    env, began = TerminalEnv(write_task(), backend="docker", network="public"), time.time()

    def leftovers(episodes):
        for _ in range(episodes):
            env.reset()
            assert env.step(f"sleep 777 & touch /done; {SUBMIT}")[1] == 1
        env.close()
        time.sleep(1)
        wait_until(lambda: len(ours()) == 1)
        keeper = psutil.Process(ours("keeper")[0].attrs["State"]["Pid"])
        wait_until(lambda: keeper.num_threads() == 3 and not keeper.children())
        gc.collect()
        return keeper.num_fds(), threading.active_count()

    first, second = leftovers(2), leftovers(10)
    assert second[0] == first[0] and second[1] <= first[1]
    events = engine.client().events(int(began), int(time.time()), decode=True)
    actions = {event["Action"].partition(":")[0] for event in events}
    assert "start" in actions and "exec_create" not in actions
