"""Times the commands that need no Ray, each on a small and a large input.

    python benchmarks/commands.py FOLDER_OF_TASKS [quick] [tasks] [runs] [check]

The folder is the large catalogue. `check` needs the starter image in TMAX_GYM_HOME, or a network.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from export import write_run

from tmax_gym.tasks import catalogue, verdicts
from tmax_gym.tasks.findings import Report


def measure(label, *arguments, times=1):
    """Prints the medians. Its children's CPU counts too."""
    walls, cpus = [], []
    for _ in range(times):
        command, quiet = [sys.executable, "-m", "tmax_gym", *arguments], subprocess.DEVNULL
        started = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=quiet, stderr=quiet).pid, 0)
        assert status == 0, command
        walls.append(time.perf_counter() - started)
        cpus.append(usage.ru_utime + usage.ru_stime)
    wall, cpu = statistics.median(walls), statistics.median(cpus)
    print(f"{label:52}{wall:7.2f} s{cpu:7.2f} s of CPU", flush=True)


def quick(work, source):
    def both(state):
        measure(f"--help, {state}", "--help", times=11)
        measure(f"tasks list, {state}", "tasks", "list", times=11)

    both("no catalogue")
    measure("tasks add, all", "tasks", "add", source)
    both(f"{len(entries := catalogue.entries()):,} tasks")
    measure("tasks list -w", "tasks", "list", "-w", "task_id=*1", times=3)
    measure("tasks list --json", "tasks", "list", "--json", times=3)
    measure("tasks show", "tasks", "show", entries[0].id, times=3)
    measure("tasks sources", "tasks", "sources", times=3)
    verdicts.save((verdicts.Version.of(entry), Report(entry.id, "clean")) for entry in entries)
    both("each audited")
    measure("tasks list -c verdict", "tasks", "list", "-c", "verdict", times=3)


def tasks(work, source):
    measure("tasks add, 8 tasks", "tasks", "add", "starter", "--prefix=few", times=3)
    measure("tasks list SOURCE, all", "tasks", "list", source)
    measure("tasks pack, all", "tasks", "pack", source, "--out", file := work / "all.parquet")
    measure("tasks add, all from parquet", "tasks", "add", file, "--prefix=packed")
    measure("tasks remove, all", "tasks", "remove", "--all")


def runs(work, source):
    for count, times in ((32, 3), (10_000, 1)):
        write_run(run := work / f"run-{count}", 10, count)
        for kind in ("sft", "rl"):
            options = f"--format={kind}", f"--out={work}/out.jsonl"
            measure(f"export {kind}, {count:,} episodes", "export", run, *options, times=times)
        measure(f"report, {count:,} episodes", "report", run, times=times)
        options = "--html", work / "page.html"
        measure(f"report --html, {count:,} episodes", "report", run, *options, times=times)


def check(work, source):
    with mock.patch.dict(os.environ, USERS_ENVIRONMENT, clear=True):
        measure("images pull, 8 tasks", "images", "pull", "starter")
        measure("check, 1 task", "check", "hello-world", times=3)
        measure("check, 8 tasks", "check", "starter")


USERS_ENVIRONMENT = dict(os.environ)
for part in sys.argv[2:] or ("quick", "tasks", "runs", "check"):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        os.environ["TMAX_GYM_HOME"] = f"{name}/home"
        globals()[part](Path(name), Path(sys.argv[1]))
