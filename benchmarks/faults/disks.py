"""Full disks."""

import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count

from machine import PAID, SOLVE, expect, filled, recovers, shell

from tmax_gym import read_run

MB = 1 << 20
RECORDER = """import sys, gymnasium, tmax_gym
from tmax_gym.wrappers import RecordEpisodes
env = RecordEpisodes(gymnasium.make(tmax_gym.register_tasks(sys.argv[1])[0]), sys.argv[2])
for command in sys.stdin:
    env.reset()
    env.step(command)
    try: print("reward", env.step(tmax_gym.SUBMIT)[1], flush=True)
    except tmax_gym.errors.RunError as error: print("RunError:", error, flush=True)"""


@contextmanager
def small_store(machine, options=""):
    """The disk that holds the backend's images and sandboxes."""
    with machine.disk(1500 if machine.backend == "docker" else 200, options) as disk:
        if machine.backend == "native":
            machine.variables["TMAX_GYM_SCRATCH"] = str(disk)
            yield disk
            return
        machine.stop_engine()
        shell(f"cp -a {machine.folder}/docker {disk}")
        machine.start_engine(data=disk / "docker")
        try:
            yield disk
        finally:
            machine.stop_engine()


def building(machine, step, room):
    with small_store(machine) as disk:
        machine.variables["TMAX_GYM_IMAGE_BUDGET"] = "1g"
        folder = machine.task(steps=f"RUN {step}", check="all=$(</a); ((${#all} == 30000000))")
        with filled(disk, but=room * MB):
            said = expect(machine.play(folder), "SandboxError")
        assert "is full" in said or "no space left" in said.lower(), said
        recovers(machine, folder)
    return said


def pulling(machine):
    with small_store(machine) as disk:
        folder = machine.task(machine.image(30), check="all=$(</30mb-*); ((${#all} == 30 << 20))")
        with filled(disk, but=40 * MB):
            said = expect(machine.play(folder), "SandboxError", "no space left")
        recovers(machine, folder)
    return said


def freeing(machine):
    with small_store(machine) as disk:
        recovers(machine, folder := machine.task(machine.image(9)))
        with filled(disk):
            said = expect(machine.images("remove", "--all").result(), "removed 1")
            assert not [*disk.glob("*/images-*/storage")]
        recovers(machine, folder)
    return said


def playing(machine, when):
    with small_store(machine) as disk:
        player = machine.player(machine.task(check='[ "$(</done)" = whole ]'))
        expect(player.send("echo whole >/done").answer(), PAID)
        if when == "step":
            player.send("read -t 4 -u 9 9<> <(:); echo whole >/done")
            time.sleep(2)
        with filled(disk):
            if when == "reset":
                player.send("echo whole >/done")
            said = expect(player.answer(), "SandboxError")
        assert "is full" in said or "no space left" in said.lower(), said
        expect(player.send("echo whole >/done").answer(), PAID)
        player.result()
    return said


def out_of_files(machine):
    with small_store(machine, "-N 2000") as disk:
        player = machine.player(machine.task())
        expect(player.send().answer(), PAID)
        player.send(f"read -t 3 -u 9 9<> <(:); {SOLVE}; read -t 3 -u 9 9<> <(:)")
        time.sleep(1.5)
        (disk / "many").mkdir()
        with suppress(OSError):
            for number in count():
                (disk / f"many/{number}").touch()
        time.sleep(3)
        shell(f"rm -r {disk}/many")
        said = expect(player.answer(), "SandboxError", "is full")
        expect(player.send().answer(), PAID)
        player.result()
    return said


def rollout(machine):
    with machine.disk(8) as disk:
        arguments = "rollout", machine.task(), "--agent=oracle", "-k40", f"--out={disk}/run"
        for room in (0, 2048, 30_000):
            with filled(disk, but=room):
                said = expect(machine.cli(*arguments), "cannot write", "no space left")
        kept = len([*read_run(disk / "run")])
        machine.cli(*arguments)
        found = sorted((record["sample"], record["reward"]) for record in read_run(disk / "run"))
        assert kept and found == [(sample, 1) for sample in range(40)], found
    return f"{said}. {kept} records were kept, and the same command made them 40"


def recording(machine):
    with machine.disk(8) as disk:
        player = machine.start(sys.executable, "-c", RECORDER, machine.task(), disk / "run")
        expect(player.send().answer(), PAID)
        with filled(disk, but=1024):
            said = expect(player.send(f"printf %9000s; {SOLVE}").answer(), "no space left")
        expect(player.send().answer(), PAID)
        assert [(r["sample"], r["reward"]) for r in read_run(disk / "run")] == [(0, 1), (1, 1)]
    return said


def exporting(machine):
    with machine.disk(8) as disk:
        (disk / "images.tar").write_text("older")
        arguments = "export", machine.task(machine.image(9)), "--only-tasks", "--out"
        said = expect(machine.images(*arguments, disk / "images.tar").result(), "no space left")
        assert [path.read_text() for path in disk.glob("images*")] == ["older"]
    return said


WRITE = "printf %30000000s >/a"
CASES = {
    **{
        f"full disk, {what}, {backend}": case
        for backend in ("native", "docker")
        for what, case in {
            "pull": pulling,
            "a build's step fails": partial(building, step=WRITE, room=28),
            "a build's step hides it": partial(
                building, step=f"{WRITE} 2>&- || {{ read -t 0.5 <> <(:); : >/a; }}", room=28
            ),
            "reset": partial(playing, when="reset"),
            "step": partial(playing, when="step"),
        }.items()
    },
    "full disk, storing a build's step": partial(building, step=WRITE, room=55),
    "full disk, no more files in a step": out_of_files,
    "full disk, images remove": freeing,
    "full disk, images export": exporting,
    "full disk, rollout's run": rollout,
    "full disk, RecordEpisodes": recording,
}
