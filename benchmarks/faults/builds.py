"""Builds whose scripts go on after an error, and builds that take too much."""

import os
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from machine import expect, recovers, shell
from support import copy_images, wait_until

HUNGRY = "x=$(printf %150000000s); read -t 2 -u 9 9<> <(:); : >/made"
RESETS = """import sys, gymnasium, tmax_gym
for folder in sys.argv[1:]:
    with gymnasium.make(tmax_gym.register_tasks(folder)[0]) as env:
        env.reset()
print("all played")"""


def losing_a_download(machine):
    """There is no network. Neither the task nor another with the same step may get the image."""
    copy_images(machine.folder / "home/scratch", machine.work / "tmax-gym-0")
    step = "RUN git clone http://packages.invalid/tool /tool; true\n"
    first = machine.task("tmax-gym-starter", step)
    second = machine.task("tmax-gym-starter", "")
    text = (first / "environment/Dockerfile").read_text()
    (second / "environment/Dockerfile").write_text(f"{text}RUN true")
    for folder in (first, second):
        said = expect(machine.play(folder), "SandboxError", "a download failed")
    recovers(machine, first, TMAX_GYM_KEEP_SUSPECT_BUILDS="1")
    return said


@contextmanager
def little_memory(megabytes):
    """A prefix for commands, as of a batch job with that much."""
    root = Path("/sys/fs/cgroup")
    is_v1 = (root / "memory").is_dir()
    group = root / ("memory" * is_v1) / f"tmax-gym-faults-{os.getpid()}"
    group.mkdir()
    try:
        (group / ("memory.limit_in_bytes" if is_v1 else "memory.max")).write_text(f"{megabytes}M")
        yield "sh", "-c", f'echo 0 >{group}/cgroup.procs; exec "$@"', "sh"
    finally:
        wait_until(lambda: not (group / "cgroup.procs").read_text())
        shell(f"rmdir {group}")


def short_of_memory(machine):
    folder = machine.task(steps=f"RUN /bin/bash -c '{HUNGRY}'; true", check="[ -e /made ]")
    with little_memory(280) as prefix:
        said = expect(machine.images("pull", folder, prefix=prefix).result(), "FAILED", "memory")
    recovers(machine, folder)
    return said


def over_its_memory(machine):
    folder = machine.task(steps=f"RUN {HUNGRY}", check="[ -e /made ]")
    said = expect(machine.play(folder, TMAX_GYM_BUILD_MEMORY="100m"), "SandboxError", "memory")
    recovers(machine, folder)
    return said


def sizes_that_vary(machine):
    """Every twelfth image is far larger than the others."""
    budget, peak, done = 150, 0, threading.Event()
    steps = [f"RUN printf %{4 if n % 12 else 18}000000s >/a" for n in range(12, 49)]
    base = machine.image()
    folders = [machine.task(base, step) for step in steps]

    def sample():
        nonlocal peak
        while not done.wait(0.1):
            blocks = {}
            for folder, _, files in os.walk(machine.work / "tmax-gym-0/images-root"):
                for name in (".", *files):
                    with suppress(OSError):
                        status = os.lstat(f"{folder}/{name}")
                        blocks[status.st_ino] = status.st_blocks
            peak = max(peak, sum(blocks.values()) >> 11)

    threading.Thread(target=sample, daemon=True).start()
    try:
        script = sys.executable, "-c", RESETS, *folders
        expect(machine.start(*script, TMAX_GYM_IMAGE_BUDGET=f"{budget}m").result(), "all played")
    finally:
        done.set()
    assert 0.6 * budget < peak <= budget, peak
    return f"The images took at most {peak} of {budget} MB"


CASES = {
    "build loses a download, native": losing_a_download,
    "build loses a download, docker": losing_a_download,
    "build on a machine short of memory": short_of_memory,
    "build over its memory limit": over_its_memory,
    "budget, with images of varying size": sizes_that_vary,
}
