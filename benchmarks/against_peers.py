"""Times steps, resets and whole episodes through `gym.make`, beside nitrobox, Docker and Harbor.

    python benchmarks/against_peers.py TASK_FOLDER [--ways ...] [--rows ...] [--json FILE]

Needs root, Python 3.12, `pip install nitrobox harbor`, a Docker engine and Compose.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from peers import DockerExec, Harbor, Nitrobox, Ours
from timing import timed

from tmax_gym.tasks.harbor import load_task

WAYS = {
    "tmax-gym": Ours,
    "with a network": partial(Ours, network="public"),
    "Docker backend": partial(Ours, backend="docker"),
    "nitrobox": Nitrobox,
    "Docker exec": DockerExec,
    "Harbor": Harbor,
}
HEREDOC, LONG_HEREDOC = (
    "cat >/tmp/f.py <<'END'\n" + "print('some line of code')\n" * lines + "END"
    for lines in (75, 3750)
)
STEPS = {
    "echo hi": "echo hi",
    "ls /usr": "ls /usr",
    "a 2 kB heredoc": HEREDOC,
    "a 100 kB heredoc": LONG_HEREDOC,
}
EPISODE = [
    *("pwd", "ls -la", "cat /etc/passwd", "ls /usr/bin | head -50", "grep -n root /etc/passwd"),
    *("mkdir -p /tmp/work", HEREDOC, "wc -l /tmp/f.py", "sed -i 's/some/any/' /tmp/f.py"),
    *("head -5 /tmp/f.py", "cp /tmp/f.py /tmp/work/", "find /tmp -name '*.py'", "echo done"),
    *("sort /etc/group", "awk -F: '{print $1}' /etc/passwd", "chmod +x /tmp/f.py", "ls -l /tmp"),
    *("tail -3 /tmp/work/f.py", "echo 'a,b' > /tmp/out.csv", "cat /tmp/out.csv"),
]
LITTER = {
    "50,000 files": "mkdir /tmp/many && cd /tmp/many && seq 50000 | xargs touch",
    "2 GB": "for n in 1 2 3 4; do head -c 512M /dev/zero >/tmp/big$n; done",
}


def steps(make, options):
    way = _started(make)
    time.sleep(1)
    for name, command in STEPS.items():
        times = []
        while len(times) < 200 and sum(times) < 3000:
            times.append(timed(way.step, command))
        yield f"Step: {name}", statistics.median(times)
    way.close()


def back_to_back(make, options):
    way = _started(make)

    def play():
        for _ in range(options.episodes):
            way.reset()
            assert way.step("echo hi") == "hi\n"
        way.close()

    yield "Reset and one command, back to back", timed(play) / options.episodes


def after_a_second(make, options):
    yield "Reset after 1 s", _reset_after(make, "true", 7)


def after_litter(make, options):
    for name, command in LITTER.items():
        yield f"Reset after {name}", _reset_after(make, command, 3)


def episodes(make, options):
    make()  # It prepares what the workers share.
    workers = 2 * os.cpu_count()
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(workers, context) as pool:
        play = partial(_play, make, manager.Barrier(workers))
        spans = list(pool.map(play, [options.episodes // workers] * workers))
    seconds = max(end for _, end in spans) - min(start for start, _ in spans)
    yield "Episode, all cores busy", 1000 * seconds / (options.episodes // workers * workers)


def _started(make):
    way = make()
    way.reset()
    assert way.step("echo hi") == "hi\n"
    return way


def _reset_after(make, command, times):
    way, times_taken = _started(make), []
    for _ in range(times):
        assert way.step(f"{command} && echo ok") == "ok\n"
        time.sleep(1)
        times_taken.append(timed(way.reset))
    way.close()
    return statistics.median(times_taken)


def _play(make, barrier, count):
    try:
        way = _started(make)
        reward = way.grade()
    finally:
        barrier.wait()
    started = time.monotonic()
    for _ in range(count):
        way.reset()
        for command in EPISODE:
            way.step(command)
        assert way.grade() == reward
    way.close()
    return started, time.monotonic()


def _make(name, task_folder, folder):
    return WAYS[name](load_task(task_folder, ()), folder)


def main():
    rows = {
        row.__name__: row for row in (steps, back_to_back, after_a_second, after_litter, episodes)
    }
    parser = argparse.ArgumentParser()
    parser.add_argument("task", type=Path)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--rows", nargs="+", choices=rows, default=list(rows))
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--json", type=Path, help="Also save the figures, for plot.py.")
    options = parser.parse_args()
    table = {}
    print(f"{'ms (times the first)':38}" + "".join(f"{name:>20}" for name in options.ways))
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        for row in options.rows:
            lines = {}
            for name in options.ways:
                if (row, name) == ("after_litter", "Harbor"):
                    continue  # It would only repeat Docker's time.
                make = partial(_make, name, options.task.resolve(), Path(folder))
                for title, milliseconds in rows[row](make, options):
                    lines.setdefault(title, {})[name] = milliseconds
            for title, line in lines.items():
                cells = (f"{ms:.2f} ({ms / line[options.ways[0]]:.1f})" for ms in line.values())
                print(f"{title:38}" + "".join(f"{cell:>20}" for cell in cells), flush=True)
            table |= lines
    if options.json:
        options.json.write_text(json.dumps(table, indent=1))


if __name__ == "__main__":
    main()
