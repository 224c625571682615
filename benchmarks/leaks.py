"""Runs many graded episodes, and shows what they leave. Run nothing else in the same home.

python benchmarks/leaks.py [EPISODES]
"""

import os
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import psutil

import tmax_gym
from tmax_gym.host import paths
from tmax_gym.sandbox.backends import get_backend

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import cgroups_of, keeper_folders

# By a word in the command line. The first that fits counts.
ROLES = {"ray::Coordinator": "coordinator", "ray::Host": "host", "tmax_gym.sandbox": "keeper"}
ROLES |= {"/ray/": "Ray", "ray::": "Ray"}
MESS = "mkdir -p /a/b /dev/shm/c; seq 9999 >/a/b/f; sleep 999 & (sleep 999 &)"


def each_process(read, processes):
    for process in processes:
        with suppress(psutil.Error, OSError):
            yield read(process)


def family():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds():
    """Of this process and all below it, with those that have ended."""
    return sum(each_process(lambda process: sum(process.cpu_times()[:4]), family()))


def role_of(process):
    """Of the processes that last. A sandbox's have none."""
    command = " ".join(process.cmdline())
    if process == psutil.Process():
        return "caller"
    return next((role for sign, role in ROLES.items() if sign in command), None)


def census():
    """What this process and those below it hold now. Memory is without mapped files."""
    everyone = family()
    roles = {p: role for p, role in each_process(lambda p: (p, role_of(p)), everyone) if role}
    memory = Counter()
    for role, size in each_process(lambda p: (roles[p], p.memory_info()), roles):
        memory[role] += (size.rss - size.shared) / 2**20
    mounts = each_process(lambda p: Path(f"/proc/{p.pid}/mounts").read_text(), roles)
    cgroups = (top for folder in keeper_folders() for top in cgroups_of(folder))
    walked = os.walk(paths.scratch() / "sandboxes")
    return {f"{role} MB": round(size, 1) for role, size in memory.items()} | {
        "processes": len(everyone) - 1,
        "threads": sum(each_process(psutil.Process.num_threads, roles)),
        "descriptors": sum(each_process(psutil.Process.num_fds, roles)),
        "mounts": sum(text.count(str(paths.scratch())) for text in mounts),
        "cgroups": sum(1 for top in cgroups for _ in os.walk(top)),
        "files": sum(len(folders) + len(files) for _, folders, files in walked),
    }


def show(label):
    print(f"{label:>14}: {census()}", flush=True)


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
