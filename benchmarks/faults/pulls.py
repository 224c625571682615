"""A registry that stalls, or is busy."""

import time
from functools import partial

from machine import PAID, expect, recovers

FOR_EVER = 10**6


def pulling(machine, fault, times, words=(), stalls_at=""):
    folder = machine.task(settings="build_timeout_sec = 30")
    machine.registry.stalls_at = stalls_at
    setattr(machine.registry, fault, times)
    started, said = time.monotonic(), machine.play(folder)
    seconds = time.monotonic() - started
    if times == FOR_EVER:
        expect(said, "SandboxError", *words)
        setattr(machine.registry, fault, 0)
        recovers(machine, folder)
    else:
        assert not getattr(machine.registry, fault) and expect(said, PAID)
    return f"After {seconds:.0f} s: {said}"


stalling = partial(pulling, fault="stalls", words=["stalled"])
CASES = {
    f"registry {what}, {backend}": case
    for backend in ("native", "docker")
    for what, case in {
        "answers 429 three times": partial(pulling, fault="refusals", times=3),
        "answers 429 for ever": partial(pulling, fault="refusals", times=FOR_EVER),
        "stalls once in a layer": partial(stalling, times=1, stalls_at="/blobs/"),
        "stalls for ever in a layer": partial(stalling, times=FOR_EVER, stalls_at="/blobs/"),
        "stalls for ever at the manifest": partial(
            stalling, times=FOR_EVER, stalls_at="/manifests/"
        ),
    }.items()
}
