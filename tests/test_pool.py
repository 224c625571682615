"""The pool, on a real local Ray."""

import asyncio
import gc
import math
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from gymnasium.error import ResetNeeded
from support import descendants_named, running, sandbox_init, wait_until
from task_sets import task, write

import tmax_gym
from tmax_gym import SUBMIT, SandboxError, TaskError
from tmax_gym.rollout import peaks
from tmax_gym.rollout.agents import Replay

pytestmark = pytest.mark.only_on("native")
SOLVE = f"touch /done; {SUBMIT}"


@pytest.fixture
def tasks(tmp_path):
    return write(tmp_path / "set", task("a") | task("b", solution__solve_sh="true"))


def sleepers(seconds):
    return [each for each in descendants_named(f"sleep {seconds}") if each.name() == "sleep"]


def kill_sandbox_of(seconds):
    (sleeper,) = wait_until(lambda: sleepers(seconds), 120)
    sandbox_init(sleeper).kill()


def test_records_and_groups(pool, tasks):
    groups = sorted(pool.run(tasks, "oracle", 3).groups(), key=lambda group: group[0]["task_id"])
    assert [[(r["task_id"], r["sample"], r["reward"]) for r in group] for group in groups] == [
        [(name, sample, reward) for sample in range(3)] for name, reward in (("a", 1), ("b", 0))
    ]
    (record,) = pool.run(tasks / "a", Replay(["echo é \ud800; false", SOLVE, "never"]))
    first, last = record["steps"]
    assert (first["observation"][:2], first["exit_code"], last["action"]) == ("é ", 1, SOLVE)
    assert (record["outcome"], record["instruction"]) == ("submitted", "Create /done for a.\n")
    assert record["final_info"]["verifier_status"] == "ok" and record["seconds"]["verifier"] > 0


def test_a_slow_episode_holds_up_no_other_and_ends_with_the_loop(pool, tasks):
    def agent(session):
        session.step("sleep 701" if session.sample == 0 else SOLVE)

    records = iter(pool.run(tasks / "a", agent, 9, concurrency=2, command_timeout=None))
    assert sorted(next(records)["sample"] for _ in range(8)) == list(range(1, 9))
    sleeper = wait_until(lambda: sleepers(701))
    records.close()
    wait_until(lambda: not running(sleeper) and not pool.status()["running"])


def test_a_lost_sandbox_is_retried_even_if_the_agent_hides_it(pool, tasks, tmp_path):
    def agent(session):
        if session.sample == 2 and not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            try:
                session.step("sleep 702")
            except SandboxError:
                return
        session.step(SOLVE)

    records = iter(pool.run(tasks / "a", agent, 4, concurrency=4))
    done = [next(records) for _ in range(3)]
    kill_sandbox_of(702)
    done += records
    assert [(r["reward"], r["attempts"]) for r in done] == [(1, 1)] * 3 + [(1, 2)]


@pytest.mark.parametrize("actor", ["Host", "Coordinator"])
def test_a_lost_actor_is_replaced(pool, tasks, tmp_path, actor):
    def agent(session):
        session.step(SOLVE if session.sample or (tmp_path / "killed").exists() else "sleep 703")

    records = iter(pool.run(tasks / "a", agent, 2, concurrency=2))
    assert next(records)["sample"] == 1
    sleeper = wait_until(lambda: sleepers(703))
    (tmp_path / "killed").touch()
    (victim,) = descendants_named(f"ray::{actor}")
    victim.kill()
    (record,) = records
    assert record["reward"] == 1 and record["attempts"] > 1
    wait_until(lambda: not running(sleeper))


def test_failures_have_no_reward_and_name_their_cause(pool, tmp_path):
    def agent(session):
        if session.task_id == "lost":
            raise SandboxError("always")
        if session.task_id == "late":
            session.step(SUBMIT)
        if session.task_id in ("crash", "late"):
            raise (asyncio.CancelledError if session.sample else KeyError)()

    files = task("crash") | task("late") | task("mute", tests__test_sh=":") | task("bad", "[agent")
    stream = pool.run(write(tmp_path, files), agent, 2, concurrency=1)
    found = {
        group[0]["task_id"]: [(r["reward"], r["outcome"]) for r in group]
        for group in stream.groups()
    }
    assert found["bad"] == found["mute"] == [(None, "task_error"), (None, "set_aside")]
    assert (found["crash"], found["late"]) == ([(None, "agent_error")] * 2, [(0, "submitted")] * 2)
    assert stream.set_aside.keys() == {"bad", "mute"} and "TOML" in stream.set_aside["bad"]
    with tmax_gym.Pool(retries=1) as impatient:
        lost = list(impatient.run(write(tmp_path / "lost", task()), agent, 4, concurrency=1))
    assert [(r["reward"], r["attempts"], r["error"]) for r in lost] == [
        *[(None, 2, "always")] * 3,
        (None, 0, "always"),
    ]


def test_a_timeout_on_a_crowded_cpu_is_played_again_twice_unless_it_is_paid(pool, tmp_path):
    def agent(session):
        # Real starvation depends on the machine, so the sandbox's meter is made to report it.
        sandbox, lost = session._seat._episode.sandbox, 0 if session.task_id == "slow" else 999
        usage = sandbox.usage
        sandbox.usage = lambda exact=False: replace(usage(exact), starved_seconds=lost)
        assert session.step("sleep 708").info["timed_out"]

    def endings(tasks):
        records = own.run(tasks, agent, command_timeout=0.05)
        return {record["task_id"]: (record["reward"], record["attempts"]) for record in records}

    paid = task("paid", tests__test_sh="echo 1 >/logs/verifier/reward.txt")
    source = write(tmp_path, task("starved") | task("slow") | paid)
    # A pool of its own, since this fault makes a node take fewer episodes.
    with tmax_gym.Pool() as own, ExitStack() as company:
        assert endings(source / "starved") == {"starved": (0, 1)}  # Alone, it is not our doing.
        for _ in range(int(own.status()["nodes"][0]["cpus"])):
            company.enter_context(own.lease(source / "slow")).reset()
        assert endings(source) == {"starved": (0, 3), "slow": (0, 1), "paid": (1, 1)}


def test_peaks_are_split_flagged_and_kept(pool, tmp_path):
    hold = "python3 -c 'import time; x = b\"x\" * ({} << 20); time.sleep(.5)'"
    commands = {"some": [hold.format(50), "head -c 20M /dev/zero >/big"], "all": [hold.format(200)]}
    source = write(tmp_path, task("some") | task("all"))
    records = pool.run(source, Replay(commands), limits={"memory_mb": 100})
    full, some = sorted(records, key=lambda record: record["task_id"])
    assert some["ram_env_mb"] < 10 and 50 < some["peak_ram_task_mb"] < some["peak_ram_mb"] < 100
    assert some["disk_env_mb"] < 1 and 19.5 < some["peak_disk_task_mb"] < 22
    assert (some["ram_at_ceiling"], full["ram_at_ceiling"], full["disk_at_ceiling"]) == (0, 1, 0)
    list(pool.run(source, "nop"))
    key = str(source), "some"
    wait_until(lambda: peaks.load(peaks.default_path()).get(key, {}).get("episodes") == 2)
    assert peaks.load(peaks.default_path())[key]["peak_ram_mb"] == some["peak_ram_mb"]


def test_a_lease(pool, tasks, monkeypatch):
    monkeypatch.setenv("FROM_THE_TRAINER", "here")
    with pool.lease(tasks / "a", allow_env=["FROM_THE_TRAINER"]) as env:
        with pytest.raises(ResetNeeded):
            env.step("ls")
        assert env.reset()[0] == "Create /done for a.\n"
        with pytest.raises(TypeError):
            env.step(3)
        assert env.step("cd /tmp; echo $FROM_THE_TRAINER")[0] + env.step("pwd")[0] == "here\n/tmp\n"
        # Ray would have the kernel kill PID 1 before the agent's processes.
        ours = Path("/proc/self/oom_score_adj").read_text()
        assert env.step("cat /proc/1/oom_score_adj")[0] == ours
        env.step(env.upload_solution())
        assert env.step(SUBMIT)[1:3] == (1, True)
        monkeypatch.delenv("FROM_THE_TRAINER")
        assert env.reset(options={"task_id": tasks / "b"})[1]["task_id"] == "b"
        assert env.step("echo ${FROM_THE_TRAINER-gone}")[0] == "gone\n"
        env.step("sleep 704 &")
        kill_sandbox_of(704)
        with pytest.raises(SandboxError):
            env.step(SUBMIT)
    with pytest.raises(TaskError, match="is empty"):
        pool.lease(write(tasks / "c", task(instruction_md=""))).reset()


def test_leases_with_asyncio(pool, tasks):
    async def episode(action):
        async with pool.lease(tasks / "a") as env:
            await env.areset()
            if action.startswith("sleep"):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(env.astep(action), 0.5)
                await env.areset()
                action = SUBMIT
            return (await env.astep(action))[1]

    async def main():
        return await asyncio.gather(*map(episode, [SOLVE, SUBMIT, "sleep 705", SOLVE]))

    assert asyncio.run(main()) == [1, 0, 0, 1]
    wait_until(lambda: not sleepers(705))


def test_a_lease_ends_when_it_is_dropped_or_its_holder_dies(pool, tasks):
    import ray

    @ray.remote(num_cpus=0)
    class Trainer:
        def begin(self, pool, folder):
            self.env = pool.lease(folder)
            self.env.reset()
            self.env.step("sleep 706 &")
            return os.getpid()

    trainer, mine = Trainer.remote(), pool.lease(tasks / "a")
    pid = ray.get(trainer.begin.remote(pool, tasks / "a"))
    mine.reset()
    theirs = wait_until(lambda: sleepers(706))
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not running(theirs))
    assert mine.step("echo alive")[0] == "alive\n"
    del mine
    gc.collect()
    wait_until(lambda: not pool.status()["running"])


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_env(pool, tasks, mode):
    envs = pool.vector_env(tasks, 4, repeat=2, autoreset_mode=mode)
    observations, info = envs.reset(seed=0)
    assert observations in envs.observation_space
    assert "".join(info["task_id"]) in ("aabb", "bbaa")
    assert list(envs.reset(seed=0)[1]["task_id"]) == list(info["task_id"])
    envs.step(["true", "true", "sleep 707 &", "true"])
    kill_sandbox_of(707)
    observations, rewards, terminated, truncated, info = envs.step(
        [SOLVE, SUBMIT, SUBMIT, "echo x"]
    )
    assert list(rewards[:2]) == [1, 0] and math.isnan(rewards[2]) and observations[3] == "x\n"
    assert (list(terminated), list(truncated)) == ([1, 1, 0, 0], [0, 0, 1, 0])
    assert list(info.get("final_info", info)["no_reward"]) == [0, 0, 1, 0]
    if mode == "NextStep":
        observations, rewards, terminated, _, _ = envs.step(["", "", "", "echo x"])
        assert not (rewards.any() or terminated.any())
    elif mode == "Disabled":
        with pytest.raises(ResetNeeded):
            envs.step([""] * 4)
        observations, _ = envs.reset(options={"reset_mask": terminated | truncated})
    else:
        assert info["final_obs"][0].startswith("COMPLETE")
    assert [text[:6] for text in observations] == ["Create"] * 3 + ["x\n"]
    envs.close()


def test_a_vectors_envs_step_at_the_same_time(pool, tasks):
    envs = pool.vector_env(tasks, 3, command_timeout=None)
    envs.reset()
    with ThreadPoolExecutor() as threads:
        stepping = threads.submit(envs.step, ["sleep 709", "echo quick", "sleep 709"])
        wait_until(lambda: len(sleepers(709)) == 2, 120)
        for sleeper in sleepers(709):
            sleeper.kill()
        observations, _, _, _, info = stepping.result()
    assert (observations[1], list(info["exit_code"])) == ("quick\n", [137, 0, 137])
    envs.close()


@pytest.mark.filterwarnings("ignore:.*is broken")
def test_a_failed_autoreset_costs_no_other_env_its_step(pool, tmp_path):
    source = write(
        tmp_path, task("a", tests__test_sh="[ -e /done ] && echo 1 >/logs/verifier/reward.txt")
    )
    envs = pool.vector_env(source, 2, autoreset_mode="SameStep")
    envs.reset()
    rewards = envs.step([SOLVE, SUBMIT])[1]
    assert rewards[0] == 1 and math.isnan(rewards[1])
    with pytest.raises(TaskError, match="every task is broken"):
        envs.step(["", ""])
    envs.close()


def test_cancelled_resets_keep_no_seat(pool, tasks):
    async def cancel(after):
        with suppress(TimeoutError), pool.lease(tasks / "a") as env:
            await asyncio.wait_for(env.areset(), after)

    for n in range(40):
        asyncio.run(cancel(n / 2000))
    wait_until(lambda: not pool.status()["running"])


def test_a_pool_with_no_node_says_so(pool, tasks):
    with tmax_gym.Pool(resource="none", patience=0.5) as empty:
        with pytest.raises(SandboxError, match="no node has"):
            list(empty.run(tasks, "nop"))
        with pytest.raises(SandboxError, match="no node has"):
            empty.lease(tasks / "a").reset()
        stream, lease = empty.run(tasks, "nop"), empty.lease(tasks / "a")
    for late in (lambda: list(stream), lease.reset):
        with pytest.raises(SandboxError, match="pool is closed"):
            late()


def test_our_ray_listens_on_loopback_alone(pool):
    ours = psutil.Process().children(recursive=True)
    names = "gcs_server", "raylet"
    sockets = (c for p in ours if running([p]) and p.name() in names for c in p.net_connections())
    assert {c.laddr.ip.removeprefix("::ffff:") for c in sockets if c.status == "LISTEN"} == {
        "127.0.0.1"
    }
