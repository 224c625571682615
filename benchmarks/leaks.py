"""Runs many graded episodes, and shows what they leave. Run nothing else in the same home.

python benchmarks/leaks.py [EPISODES]
"""

import os
import sys
import time
from pathlib import Path

import gymnasium as gym
import psutil

import tmax_gym
from tmax_gym.host import paths
from tmax_gym.sandbox.backends import get_backend

MESS = "mkdir -p /a/b /dev/shm/c; seq 9999 >/a/b/f; sleep 999 & (sleep 999 &)"


def show(label):
    me = psutil.Process()
    helpers = me.children(recursive=True)
    pids = [me.pid, *(helper.pid for helper in helpers)]
    row = {
        "caller MB": round(me.memory_info().rss / 2**20, 1),
        "helpers MB": round(sum(helper.memory_info().rss for helper in helpers) / 2**20, 1),
        "descriptors": sum(psutil.Process(pid).num_fds() for pid in pids),
        "processes": len(helpers),
        "mounts": sum(Path(f"/proc/{pid}/mounts").read_text().count("tmax") for pid in pids),
        "cgroups": sum("tmax-gym-" in top for top, _, _ in os.walk("/sys/fs/cgroup")),
        "files": len(list((paths.scratch() / "sandboxes").rglob("*"))),
    }
    print(f"{label:>14}: {row}", flush=True)


def main(episodes="1000"):
    env = gym.make("tmax/hello-world", network="public")
    for number in range(1, int(episodes) + 1):
        env.reset()
        env.step(MESS)
        if solve := number % 2:
            env.step("echo 'Hello, world!' >hello.txt")
        assert env.step(tmax_gym.SUBMIT)[1] == solve
        if number == 10 or number % (int(episodes) // 4) == 0:
            time.sleep(1)
            show(f"{number} episodes")
    env.close()
    time.sleep(1)
    show("env closed")
    get_backend().close()  # As when the program exits.
    show("at exit")


if __name__ == "__main__":
    main(*sys.argv[1:])
