"""Kills sandboxes, actors, a node and the driver during a run, and then checks its records.

As root, after `tmax-gym demo`, in a network namespace with no way out:

unshare --net sh -c 'ip link set lo up; python benchmarks/chaos.py'
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tmax_gym import read_run

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from ray_nodes import ray_cluster
from support import running, sandbox_init, wait_until
from task_sets import PAY_IF, task, write

TASKS, SAMPLES = 100, 20
AGENT = """def solve_even_samples(session):
    session.step("sleep 0.321")
    session.step("touch /done" if session.sample % 2 == 0 else "true")"""


def own_reward(task_id):
    """Each task pays its own, so that a record of another task's would show."""
    return float(f"0.{int(task_id[1:]):05}1")


def paying_if(condition, task_id):
    return PAY_IF.format(condition).replace("echo 1", f"echo {own_reward(task_id):f}")


def write_tasks(folder):
    for name in (f"t{n}" for n in range(TASKS)):
        write(folder, task(name, tests__test_sh=paying_if("[ -e /done ]", name)))
    return folder


def processes(cluster, start):
    found = []
    for number, node in enumerate(cluster.nodes):
        for process in cluster.processes(number) if node.poll() is None else ():
            with suppress(psutil.Error):
                found += [process] * " ".join(process.cmdline()).startswith(start)
    return found


def play(work, cluster):
    run, kills, seen = work / "run", Counter(), set()
    command = [sys.executable, "-m", "tmax_gym", "rollout", write_tasks(work / "tasks")]
    command += [f"--agent={write(work, {'agent.py': AGENT})}/agent.py:solve_even_samples"]
    command += [f"-k{SAMPLES}", f"--out={run}", f"--address={cluster.address}"]
    driver = subprocess.Popen(command, env=os.environ | cluster.variables)
    plan = {
        200: "ray::Host",
        400: "driver",
        600: "ray::Host",
        800: "node",
        1000: "ray::Coordinator",
    }
    plan |= {1200: "driver", 1400: "ray::Host", 1600: "ray::Host"}
    while driver.poll() is None:
        time.sleep(0.5)
        done = sum(1 for _ in read_run(run)) if (run / "run.json").exists() else 0
        victim = plan.pop(min(plan)) if plan and done >= min(plan) else "sleep 0.321"
        with suppress(psutil.Error, OSError, IndexError, AttributeError):
            seen.update(processes(cluster, "bash"))
            if victim == "driver":
                driver.kill()
                driver.wait()
                driver = subprocess.Popen(command, env=os.environ | cluster.variables)
            elif victim == "node":
                cluster.kill(2)
            else:
                process = random.choice(processes(cluster, victim))
                (process if victim.startswith("ray") else sandbox_init(process)).kill()
            kills["sandbox" if victim.startswith("sleep") else victim] += 1
    wait_until(lambda: not processes(cluster, "ray::Host") + processes(cluster, "ray::Coord"))
    return list(read_run(run)), kills, running(seen)


def main(work, cluster):
    for _ in range(3):
        cluster.give_starter_image(cluster.add("--num-cpus=1"))
    started = time.monotonic()
    records, kills, left = play(work, cluster)
    seconds = time.monotonic() - started
    right = sum(r["reward"] == own_reward(r["task_id"]) * (r["sample"] % 2 == 0) for r in records)
    distinct = len({(record["task_id"], record["sample"]) for record in records})
    print(f"{len(records)} records, {distinct} distinct, {right} right, {seconds:.0f} s")
    print(f"killed {dict(kills)}; processes of sandboxes left: {len(left)}")
    print("attempts", dict(Counter(record["attempts"] for record in records)))
    print("nodes", dict(Counter(record["node"] for record in records)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name, ray_cluster(Path(name)) as cluster:
        main(Path(name), cluster)
