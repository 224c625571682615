"""Times steps, resets and whole episodes through each interface, on a task with a shell verifier.

python benchmarks/interfaces.py [EPISODES, a multiple of 8]

The CPU time is the whole machine's, so run nothing else.
"""

import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import gymnasium as gym
import psutil
from timing import timed

import tmax_gym

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import cli
from task_sets import task, write

WIDTH, SAMPLES = 8, 4
ACTIONS = "touch /done", tmax_gym.SUBMIT


def cpu_seconds():
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.irq + times.softirq


@contextmanager
def row(label, count):
    started, before = time.perf_counter(), cpu_seconds()
    yield
    seconds, cpu = time.perf_counter() - started, cpu_seconds() - before
    cells = count / seconds, 1000 * seconds / count, 1000 * cpu / count
    print(f"{label:52}{cells[0]:>10.0f}{cells[1]:>10.2f}{cells[2]:>10.2f}", flush=True)


def play(env, episodes):
    """The env may be a vector."""
    width = getattr(env, "num_envs", 0)
    for _ in range(episodes // (width or 1)):
        env.reset()
        rewards = [env.step([action] * width or action)[1] for action in ACTIONS]
        assert all(rewards[-1]) if width else rewards[-1]


def after_a_second(env):
    time.sleep(1)
    return timed(env.reset)


def measure_env(name, env, episodes):
    width = getattr(env, "num_envs", 0)
    with closing(env):
        play(env, 2 * WIDTH)
        env.reset()
        with row(f"{name}: step", episodes * (width or 1)):
            for _ in range(episodes):
                env.step(["echo hi"] * width or "echo hi")
        with row(f"{name}: reset, back to back", episodes):
            for _ in range(episodes // (width or 1)):
                env.reset()
        wait = statistics.median(after_a_second(env) for _ in range(3))
        print(f"{name + ': reset after a second':62}{wait:>10.2f}")
        with row(f"{name}: episode", episodes):
            play(env, episodes)


def measure_threads(name, make, episodes):
    envs = [make() for _ in range(WIDTH)]
    with ThreadPoolExecutor(WIDTH) as threads:
        list(threads.map(play, envs, [2] * WIDTH))
        with row(f"{name} in {WIDTH} threads: episode", episodes):
            list(threads.map(play, envs, [episodes // WIDTH] * WIDTH))
    for env in envs:
        env.close()


def measure_pool(pool, work, episodes):
    one, many = work / "set/t0", work / "set"
    measure_env("lease", pool.lease(one, max_steps=None), episodes)
    measure_threads("leases", lambda: pool.lease(one), episodes)
    measure_env(f"vector env of {WIDTH}", pool.vector_env(one, WIDTH, max_steps=None), episodes)
    for label, source, samples in (
        ("one task", one, episodes),
        (f"{SAMPLES} of each", many, SAMPLES),
    ):
        with row(f"pool.run, {label}: episode", episodes):
            assert all(each["reward"] for each in pool.run(source, "oracle", samples))


def main(work, episodes):
    for number in range(episodes // SAMPLES):
        write(work / "set", task(f"t{number}"))
    (env_id,) = tmax_gym.register_tasks(work / "set/t0")
    print(f"{'':52}{'a second':>10}{'ms':>10}{'CPU ms':>10}")
    measure_env("gym.make", gym.make(env_id, max_steps=None), episodes)
    measure_threads("gym.make", lambda: gym.make(env_id), episodes)
    with tmax_gym.Pool() as pool:
        measure_pool(pool, work, episodes)
    for count in (1, 4 * episodes):
        with row(f"tmax-gym rollout -k {count}, with its start: episode", count):
            cli("rollout", work / "set/t0", "--agent=oracle", f"-k{count}", f"--out={work}/{count}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), int(sys.argv[1]) if sys.argv[1:] else 400)
