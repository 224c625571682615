"""What idle sandboxes cost the keeper, and how soon one that wakes up meets its limit.

python benchmarks/idle.py [SANDBOXES]
"""

import os
import resource
import sys
import time
from contextlib import ExitStack

import psutil

from tmax_gym.sandbox.backends import get_backend
from tmax_gym.sandbox.conformance import Bench, read_until
from tmax_gym.tasks.model import Limits

SECONDS = 10


def cost(keeper):
    """(CPU seconds, times that a thread went to sleep.)"""
    threads = [psutil.Process(thread.id) for thread in keeper.threads()]
    return sum(keeper.cpu_times()[:2]), sum(each.num_ctx_switches().voluntary for each in threads)


def main(count=1000):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with ExitStack() as cleanup:
        bench = Bench(get_backend("native"), cleanup)
        sandboxes = [bench.start("sleep 9999 &", limits=Limits(disk_mb=8)) for _ in range(count)]
        family = psutil.Process().children(recursive=True)
        keeper = max(family, key=psutil.Process.num_threads)
        time.sleep(2)
        before = cost(keeper)
        time.sleep(SECONDS)
        cpu, wakes = (
            (now - then) / SECONDS for now, then in zip(cost(keeper), before, strict=True)
        )
        print(f"{count} idle sandboxes: {cpu:.1%} of a core, {wakes:.0f} wake-ups a second")
        waker = sandboxes[count // 2]
        os.write(waker.terminal, b"head -c 5M /dev/zero | tee /a >/b; sleep 99; echo ended $?\n")
        started = time.monotonic()
        assert "ended 137" in read_until(waker, "ended 137")
        print(f"one woke up, and was over its disk limit for {time.monotonic() - started:.2f} s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
