"""Times a step that prints 100 MB, beside the same command on a bare terminal.

python benchmarks/flood.py
"""

import os
import pty
import resource
import subprocess
from contextlib import suppress

import gymnasium as gym
from timing import timed

import tmax_gym  # noqa: F401

SOURCES = {
    "Lines of 80 characters": "yes " + "x" * 79,
    "Lines of 2": "yes",
    "One line": "cat /dev/zero | tr '\\0' x",
    "Coloured lines": r"yes $'\e[32mok\e[0m tests/test_something.py::test_case \e[1mpassed\e[0m'",
    "A progress bar": r"yes '45% [=====>     ] 12 MB/s' | tr '\n' '\r'",
    "Chinese": "yes " + "终端" * 15,
    "Random bytes": "cat /dev/urandom",
}


def on_bare_terminal(command):
    ours, theirs = pty.openpty()
    with subprocess.Popen(["bash", "-c", command], stdout=theirs), suppress(OSError):
        os.close(theirs)
        while os.read(ours, 65536):
            pass
    os.close(ours)


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    env = gym.make("tmax/hello-world", limits={"cpus": os.cpu_count()})
    env.reset()
    size = os.environ.get("SIZE", "100M")
    print(
        f"{'Seconds':24}{'bare':>8}{'step':>8}{'ratio':>8}{'peak MB':>10} ({peak_mb():.0f} before)"
    )
    for name, source in SOURCES.items():
        command = f"{source} | head -c {size}"
        bare, ours = (timed(run, command) / 1000 for run in (on_bare_terminal, env.step))
        print(f"{name:24}{bare:8.2f}{ours:8.2f}{ours / bare:8.1f}{peak_mb():10.0f}", flush=True)


if __name__ == "__main__":
    main()
