"""Times `tasks add` for each kind of local source, and what a full catalogue adds to start-up.

python benchmarks/catalogue.py FOLDER_OF_TASKS [COUNT]
"""

import itertools
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from timing import timed_process

import tmax_gym
from tmax_gym.tasks import catalogue

COMMAND = [sys.executable, "-m", "tmax_gym", "tasks"]


def copy_tasks(source, count, target):
    """Goes round the source as often as it takes. Each copy is named after its folder."""
    folders = (config.parent for config in sorted(source.glob("*/task.toml")))
    for number, folder in zip(range(count), itertools.cycle(folders)):
        config = shutil.copytree(folder, target / f"task-{number}") / "task.toml"
        config.write_text(re.sub(r"(?m)^name = .*", "", config.read_text()))


def time_adds(work, source, count):
    copy_tasks(source, count, folder := work / "tasks")
    subprocess.run(["tar", "-czf", "tasks.tar.gz", "tasks"], cwd=work, check=True)
    subprocess.run(
        [sys.executable, "-m", "zipfile", "-c", "tasks.zip", "tasks"], cwd=work, check=True
    )
    timed_process(*COMMAND, "pack", folder, "--out", work / "tasks.parquet")
    for name in ("tasks", "tasks.tar.gz", "tasks.zip", "tasks.parquet"):
        env = os.environ | {"TMAX_GYM_HOME": str(work / f"home-{name}")}
        seconds, memory = timed_process(*COMMAND, "add", work / name, env=env)
        print(f"add {count:,} tasks from {name}: {seconds:.1f} s, {memory:.0f} MB", flush=True)


def time_imports(entries):
    scripts = "import gymnasium", "import gymnasium, tmax_gym; gymnasium.make('tmax/task-7')"
    for count in (15_000, 150_000):
        numbered = zip(range(count), itertools.cycle(entries))
        catalogue.add([replace(entry, id=f"task-{number}") for number, entry in numbered])
        pairs = [
            [timed_process(sys.executable, "-c", each)[0] for each in scripts] for _ in range(11)
        ]
        alone, ours = map(statistics.median, zip(*pairs, strict=True))
        print(f"{count:,} tasks: import and make take {ours - alone:.2f} s more than {alone:.2f} s")


with tempfile.TemporaryDirectory() as name:
    os.environ["TMAX_GYM_HOME"] = f"{name}/home"
    time_adds(Path(name), Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 20_000)
    time_imports(tmax_gym.find_tasks(Path(name, "tasks.tar.gz")))
