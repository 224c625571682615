"""Works on several tasks at once, without Ray."""

import os
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from queue import SimpleQueue
from typing import TypeVar

Result = TypeVar("Result")


def usable_cpus() -> int:
    """Under Slurm, those of the job."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def in_threads(jobs: Iterator[Callable[[], Result]], count: int) -> Generator[Result, None, None]:
    """Unlike an executor, it reads no further ahead than it works, and Ctrl-C waits for none."""
    finished = SimpleQueue[Result | BaseException | None]()
    turn, stop = threading.Lock(), threading.Event()

    def work() -> None:
        try:
            while not stop.is_set():
                with turn:
                    job = next(jobs, None)
                if not job:
                    break
                finished.put(job())
        except BaseException as error:
            finished.put(error)
        finished.put(None)

    for _ in range(count):
        threading.Thread(target=work, daemon=True).start()
    try:
        for _ in range(count):
            for result in iter(finished.get, None):
                if isinstance(result, BaseException):
                    raise result
                yield result
    finally:
        stop.set()
