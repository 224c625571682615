"""The CPU that grading takes, in the caller, the keeper and the sandbox together.

    python benchmarks/grading_cpu.py [EPISODES] [TASK_FOLDER...]

It is the difference between native episodes that are submitted and ones that are dropped. By
default for hello-world, as it is and on an image without bytecode. Unless a task was graded before,
"first" has no memo, "next 4" includes making one, and "later" has it.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from tmax_gym import SUBMIT
from tmax_gym.envs.env import TerminalEnv
from tmax_gym.sandbox.backends import get_backend
from tmax_gym.tasks.model import STARTER_TASKS

STRIPPED = "FROM tmax-gym-starter\nRUN find /usr/lib -name '*.pyc' -delete\n"


def cpu_ms(task, episodes, submits):
    before = sum(os.times()[:4])
    with TerminalEnv(task, backend="native", network="none") as env:
        for _ in range(episodes):
            env.reset()
            if env.task.solution_script.exists():
                env.step(env.solution())
            if submits:
                assert env.step(SUBMIT)[4]["verifier_status"] == "ok"
    get_backend("native").close()  # A process is counted once it has been waited for.
    return (sum(os.times()[:4]) - before) * 1000 / episodes


def without_bytecode(task, folder):
    copy = shutil.copytree(task, folder / "no-bytecode")
    lines = (copy / "task.toml").read_text().splitlines(keepends=True)
    (copy / "task.toml").write_text("".join(one for one in lines if "docker_image" not in one))
    (copy / "environment").mkdir(exist_ok=True)
    (copy / "environment/Dockerfile").write_text(STRIPPED)
    return copy


def main(episodes=30, *tasks):
    print(f"{'CPU ms a grading':24}{'first':>8}{'next 4':>8}{'later':>8}")
    with tempfile.TemporaryDirectory() as folder:
        hello = STARTER_TASKS / "hello-world"
        for task in map(Path, tasks or (hello, without_bytecode(hello, Path(folder)))):
            cpu_ms(task, 1, submits=False)  # Builds the image.
            costs = (cpu_ms(task, n, True) - cpu_ms(task, n, False) for n in (1, 4, int(episodes)))
            print(f"{task.name:24}" + "".join(f"{cost:8.0f}" for cost in costs))


if __name__ == "__main__":
    main(*sys.argv[1:])
