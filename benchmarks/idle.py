"""Holds many idle envs in one process, and says what each costs.

    python benchmarks/idle.py [COUNT] [NETWORK]

Memory is what the whole machine loses, so it counts the kernel's and the helpers' too.
"""

import resource
import statistics
import sys
import time

import gymnasium as gym
import psutil
from timing import timed

import tmax_gym
from tmax_gym.sandbox.backends import get_backend


def used_mb():
    memory = psutil.virtual_memory()
    return (memory.total - memory.free - memory.cached - memory.buffers + memory.slab) / 2**20


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def main(count="1000", network="none"):
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    envs = [
        gym.make("tmax/hello-world", network=network, max_steps=None) for _ in range(int(count))
    ]
    before, started = used_mb(), time.monotonic()
    for number, env in enumerate(envs):
        env.reset()
        env.step(f"number={number}")
    print(
        f"{count} envs, each with its spare sandbox, started in {time.monotonic() - started:.1f} s"
    )
    time.sleep(3)
    print(f"{(used_mb() - before) / len(envs) / 2:.2f} MB a sandbox")
    everyone = [psutil.Process(), *psutil.Process().children(recursive=True)]
    before = cpu_seconds(everyone)
    time.sleep(5)
    print(f"{(cpu_seconds(everyone) - before) / 5:.1%} of a core while idle")
    step = statistics.median(timed(env.step, "true") for env in envs)
    reset = statistics.mean(timed(envs[0].reset) for _ in range(100))
    print(f"among them, a step takes {step:.2f} ms, and a reset {reset:.1f} ms back to back")
    assert [env.step("echo $number")[0] for env in envs[1:]] == [
        f"{n}\n" for n in range(1, len(envs))
    ]
    envs[0].step("echo 'Hello, world!' >hello.txt")
    assert envs[0].step(tmax_gym.SUBMIT)[1] == 1
    started = time.monotonic()
    for env in envs:
        env.close()
    get_backend("native").close()
    print(f"removed in {time.monotonic() - started:.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
