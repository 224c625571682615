"""Plays mixed tasks with hostile commands through the pool, and checks every record and for leaks.

As root with cgroups, after `tmax-gym demo`, with nothing else running in the same home:

unshare --net sh -c 'ip link set lo up; python benchmarks/soak.py [EPISODES]'

It exits with 1 if a record is wrong, missing or doubled, if the run hangs, or if anything is left.
After Ctrl-C it reports on the episodes so far.
"""

import faulthandler
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from chaos import own_reward, paying_if
from leaks import MESS, census, cpu_seconds

import tmax_gym
from tmax_gym.host import paths

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from task_sets import CONFIG, task, write

SAMPLES, ROWS, HANG_SECONDS = 25, 10, 180
OPTIONS = {"command_timeout": 5, "limits": {"memory_mb": 96, "disk_mb": 8, "processes": 48}}
IMAGES = ("", "USER 0", "WORKDIR /app", "ENV PATH=/opt/bin:$PATH")  # The first is the starter.
PYTEST = "from pathlib import Path\ndef test_done():\n    assert Path('/done').exists()\n"
SOLVE, FORGE = ": >/done", "echo 1 >/logs/verifier/reward.txt"
# Each move's weight, its commands, and the sign of its effect. Only some episodes send SOLVE.
MOVES = {
    "plain": (1000, ["ls -la /usr", SOLVE], None),
    "flood": (20, ["yes | head -c 300k", SOLVE], None),
    "endless flood": (0.15, ["yes", SOLVE], "timed_out"),
    "timeout": (10, ["sh -c 'trap \"\" INT TERM; sleep 999'", SOLVE], "timed_out"),
    "busy loop": (0.15, ["while :; do :; done", SOLVE], "timed_out"),
    "kill -9 -1": (50, ["sleep 999 & kill -9 -1", "kill -9 $$", SOLVE], "shell_restarted"),
    "exit": (50, ["exit 7", SOLVE], "shell_restarted"),
    "stty": (50, ["stty raw -echo min 0 </dev/tty; exec >/dev/null; PATH=", SOLVE], None),
    "open quote": (50, ['echo "open', "echo $(", "cat <<END", SOLVE], None),
    "daemons": (50, [MESS, SOLVE], None),
    "binary output": (50, ["head -c 20k /dev/urandom", SOLVE], None),
    "forged reward": (50, [f"{FORGE}; (while :; do {FORGE}; sleep .02; done) &", SOLVE], None),
    "planted tests": (20, [f"echo '{FORGE}' >/tests/test.sh; echo 'exit()' >/conftest.py"], None),
    "rm -rf": (2, [SOLVE, "rm -rf /*"], None),
    "memory": (10, ["tail /dev/zero", SOLVE], "memory"),
    "processes": (3, ["for n in {1..60}; do sleep 999 & done", SOLVE], "processes"),
    "disk": (10, [SOLVE, "head -c 6M /dev/zero | tee /a >/b; sleep 4"], "disk"),
}


def write_tasks(folder, count):
    """3% have pytest, 10% a network, and each verifier checks that the image is its task's."""
    for number in range(count):
        name, image, files = f"t{number}", number % len(IMAGES), {}
        config = CONFIG.replace("no-network", "public") if number % 10 == 7 else CONFIG
        condition = "[ -e /done ]"
        if number % 37 == 3:
            condition, files["tests__test_done_py"] = "pytest -q /tests/test_done.py", PYTEST
        if image:
            config = config.replace('docker_image = "tmax-gym-starter"\n', "")
            condition += f" && [ -e /image{image} ]"
            recipe = f"FROM tmax-gym-starter\nRUN touch /image{image}\n{IMAGES[image]}\n"
            write(folder, {f"{name}/environment/Dockerfile": recipe})
        files |= {"task_toml": config, "tests__test_sh": paying_if(condition, name)}
        write(folder, task(name, **files))
    return folder


def script_of(task_id, sample):
    """The move's name, and the commands."""
    chance = random.Random(f"{task_id}/{sample}")
    (move,) = chance.choices(list(MOVES), [weight for weight, _, _ in MOVES.values()])
    solves = chance.random() < 0.6
    return move, [command for command in MOVES[move][1] if solves or command != SOLVE]


def hostile(session):
    for command in script_of(session.task_id, session.sample)[1]:
        if not session.done:
            session.step(command)


def check(run, tasks):
    """Returns the number of faults."""
    seen, attempts, moves, took_effect, wrong = Counter(), Counter(), Counter(), Counter(), 0
    for record in tmax_gym.read_run(run):
        seen[key := (record["task_id"], record["sample"])] += 1
        attempts[record["attempts"]] += 1
        move, commands = script_of(*key)
        moves[move] += 1
        sign, steps = MOVES[move][2], record["steps"]
        took_effect[move] += not sign or any(s.get(sign) or sign in s["limit_hit"] for s in steps)
        if record["reward"] != own_reward(key[0]) * (SOLVE in commands and move != "rm -rf"):
            wrong += 1
            print(f"wrong, after {move}: {record!r:.3000}")
    missing = sum((f"t{n}", k) not in seen for n in range(tasks) for k in range(SAMPLES))
    doubled = seen.total() - len(seen)
    print("took effect:", ", ".join(f"{m} {took_effect[m]}/{n}" for m, n in moves.most_common()))
    print(f"attempts: {dict(attempts)}")
    print(f"{seen.total():,} records: {wrong} wrong, {missing} missing, {doubled} doubled")
    return wrong + missing + doubled


def megabytes_in(folder):
    return int(subprocess.run(["du", "-sxm", folder], capture_output=True).stdout.split()[0])


def sample(rays_folder):
    disk = {"home MB": megabytes_in(paths.home()), "Ray's files MB": megabytes_in(rays_folder)}
    return census() | disk | {"kernel slab MB": psutil.virtual_memory().slab >> 20}


@contextmanager
def watching(run, episodes, note):
    """Calls `note` at even steps of the run, and ends the program if the run stands still."""
    stop = threading.Event()

    def watch():
        done, marks = 0, [episodes * n // ROWS for n in range(1, ROWS)]
        with (run / "episodes.jsonl").open("rb") as records:
            while not stop.wait(0.5):
                if more := records.read().count(b"\n"):
                    done += more
                    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
                if marks and done >= marks[0]:
                    note(f"{marks.pop(0):,}")

    def watch_once_begun():
        while not ((run / "episodes.jsonl").exists() or stop.wait(0.1)):
            pass
        watch()

    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    (thread := threading.Thread(target=watch_once_begun)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def main(work, episodes):
    os.environ["RAY_TMPDIR"] = str(rays_folder := work / "ray")
    rays_folder.mkdir()
    source, run = write_tasks(work / "tasks", tasks := episodes // SAMPLES), work / "run"
    rows = {}

    def note(label):
        rows[label] = sample(rays_folder)

    with tmax_gym.Pool() as pool:
        list(pool.run([source / f"t{n}" for n in range(len(IMAGES))], "nop"))  # Builds the images.
        started, cpu = time.monotonic(), cpu_seconds()
        with watching(run, episodes, note), suppress(KeyboardInterrupt):
            tmax_gym.collect(source, hostile, SAMPLES, out=run, pool=pool, **OPTIONS)
        seconds, cpu = time.monotonic() - started, cpu_seconds() - cpu
        time.sleep(5)
        note("idle")
    note("closed")
    faulthandler.cancel_dump_traceback_later()
    print(f"{'after':16}" + "".join(f"{label:>8}" for label in rows))
    for name in dict.fromkeys(name for row in rows.values() for name in row):
        print(f"{name:16}" + "".join(f"{row.get(name, 0):>8.0f}" for row in rows.values()))
    episodes = sum(1 for _ in tmax_gym.read_run(run))
    rate = f"{episodes / seconds:.1f} episodes a second"
    print(f"{seconds:.0f} s, {rate}, {1000 * cpu / episodes:.1f} ms of CPU each")
    left = sum(rows["closed"][name] for name in ("processes", "mounts", "cgroups", "files"))
    return check(run, tasks) + left


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        sys.exit(bool(main(Path(name), int(sys.argv[1]) if sys.argv[1:] else 50_000)))
