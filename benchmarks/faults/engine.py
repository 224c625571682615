"""A Docker engine that is restarted, or killed and started again."""

from functools import partial

from kills import WAIT, processes
from machine import PAID, SOLVE, expect, recovers
from support import wait_until

SLOW = WAIT.format(12.34)


def restart(machine, how):
    machine.stop_engine(kill=how == "killed")
    machine.start_engine(*["--live-restore"] * (how == "restarted live"))


def is_slow():
    return any(SLOW in " ".join(process.info["cmdline"] or ()) for process in processes())


def playing(machine, how, stage):
    if how == "restarted live":
        restart(machine, how)
    slow = f"/bin/bash -c '{SLOW}; :'"
    player = machine.player(machine.task(check=f"{{ [ ! -e /slow ] || {slow}; }}"))
    expect(player.send().answer(), PAID)
    if stage != "idle":
        player.send(f"{slow}; {SOLVE}" if stage == "step" else f"{SOLVE}; : >/slow")
        wait_until(is_slow, 60)
    restart(machine, how)
    said = player.send().answer() if stage == "idle" else player.answer()
    assert said == PAID if stage == "idle" else expect(said, "SandboxError", "engine"), said
    expect(player.send().answer(), PAID)
    player.result()
    wait_until(lambda: not machine.client.containers.list(all=True, ignore_removed=True))
    machine.stop_engine()
    return said


def making(machine, how, stage):
    if stage == "build":
        folder = machine.task(steps=f"RUN {SLOW}; : >/made", check="[ -e /made ]")
    else:
        folder = machine.task()
        machine.registry.stalls, machine.registry.stalls_at = 1, "/blobs/"
    player = machine.player(folder).send()
    wait_until(is_slow if stage == "build" else lambda: not machine.registry.stalls, 60)
    restart(machine, how)
    said = expect(player.answer(), "SandboxError", "engine")
    recovers(machine, folder)
    return said


CASES = {
    f"docker engine {how}, {stage}": partial(
        making if stage in ("pull", "build") else playing, how=how, stage=stage
    )
    for how in ("restarted", "killed", "restarted live")
    for stage in ("idle", "step", "grading", "pull", "build")
    if how != "restarted live" or stage in ("idle", "step")
}
