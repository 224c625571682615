"""SIGKILL at each stage. Most stages are hit at several moments."""

import json
import random
import signal
import tarfile
import time
from contextlib import suppress
from functools import partial

import psutil
from machine import PAID, SOLVE, expect, find, recovers
from support import descendants_named, running, wait_until
from task_sets import task, write

from tmax_gym import read_run

ROUNDS = 4
STEPS = "\n".join(f"RUN printf %3000000s >/{name}" for name in "abc")
WHOLE = "all=$(</a)$(</b)$(</c); ((${#all} == 9000000))"
WAIT = "read -t {} -u 9 9<> <(:)"
random.seed(0)


def kill(process, word, victim, within):
    """Kills `process`, or else the one with that word, soon after the latter has appeared."""
    found = wait_until(lambda: process.poll() is not None or find(word, process.pid), 120)
    time.sleep(random.uniform(0, within))
    family = []
    with suppress(psutil.Error, AttributeError):
        family = psutil.Process(process.pid).children(recursive=True)
        if victim == "caller":
            process.kill()
        else:
            (find(word, process.pid) or found).kill()
    said = process.result()
    wait_until(lambda: not running(family), 20)
    assert process.returncode in (0, -9) or "killed" in said, said
    return said if process.returncode == 1 else "it ends" if process.returncode else ""


def told(results):
    hits = [*filter(None, results)]
    assert hits, "no kill came in time"
    return f"{len(hits)} kills, then it works. {hits[0]}"


def installing(machine, victim):
    machine.variables["TMAX_GYM_HOME"] = str(machine.work / "home")
    pull = machine.images("pull", folder := machine.task())
    wait_until(lambda: [*machine.work.glob("home/tools-*.downloads/packages/*/bin")], 200)
    said = kill(pull, "host.conda", victim, 0)
    # The registry is out of reach from here, so this shows no more than that buildah runs.
    expect(machine.images("pull", folder).result(), "connection refused")
    assert not [*machine.work.glob("home/*.downloads")]
    return told([said])


def making(machine, victim, word, within):
    def once():
        image = machine.image(9 * ("pull" in word))
        if "pull" in word:
            folder = machine.task(image, check="all=$(</9mb-*); ((${#all} == 9 << 20))")
        else:
            folder = machine.task(image, STEPS, WHOLE)
        said = kill(machine.images("pull", folder), word, victim, within)
        note = next(machine.work.glob("*/images-*/failures/*.json"), None)
        assert not (note and json.loads(note.read_text())["tasks_fault"]), said
        recovers(machine, folder)
        return said

    results = [once() for _ in range(ROUNDS)]
    assert not [*machine.work.glob("*/images-*/work/*")]
    return told(results)


def importing(machine, victim):
    folder, archive = machine.task(steps=STEPS, check=WHOLE), machine.work / "images.tar"
    machine.images("export", folder, "--only-tasks", "--out", archive).result()
    machine.registry.refusals = 10**6

    def once():
        machine.images("remove", "--all").result()
        said = kill(machine.images("import", archive), " pull ", victim, 0.3)
        machine.images("import", archive).result()
        expect(machine.play(folder), PAID)
        return said

    return told([once() for _ in range(ROUNDS)])


def removing(machine, victim, everything):
    folder = machine.task(steps=STEPS, check=WHOLE)

    def once():
        recovers(machine, folder)
        if everything:
            return kill(machine.images("remove", "--all"), "rm -rf", victim, 0.02)
        evicting = machine.images("pull", machine.task(), TMAX_GYM_IMAGE_BUDGET="1m")
        return kill(evicting, " rmi ", victim, 0.1) or "it goes on"

    results = [once() for _ in range(ROUNDS)]
    recovers(machine, folder)
    return told(results)


def playing(machine, victim, stage):
    """An episode gets its right reward or an error, and the next one plays."""
    slow = WAIT.format(3.21)
    folder = machine.task(check=f"{{ [ ! -e /slow ] || /bin/bash -c '{slow}; :'; }}")
    player = machine.player(folder)
    expect(player.send().answer(), PAID)
    keeper = find("native.keeper", player.pid)
    if machine.backend == "docker":
        (container,) = machine.client.containers.list(filters={"label": "tmax-gym.role=keeper"})
        keeper = psutil.Process(container.attrs["State"]["Pid"])
    commands = {"step": f"{SOLVE}; /bin/bash -c '{slow}; :'", "grading": f"{SOLVE}; : >/slow"}
    for _ in range(20 if stage == "reset" else 1):
        player.send(commands.get(stage, SOLVE))
    if stage == "reset":
        player.answer()
    else:
        wait_until(lambda: any(slow in " ".join(p.info["cmdline"] or ()) for p in processes()), 60)
    if victim == "both":
        player.send_signal(signal.SIGSTOP)  # Or it would start another keeper.
    if victim != "caller":
        keeper.kill()
    if victim == "keeper":
        answers = {player.answer() for _ in range(19 if stage == "reset" else 1)} - {PAID}
        said = [expect(answer, "SandboxError") for answer in answers]
        expect(player.send().answer(), PAID)
        player.result()
    else:
        player.kill()
        wait_until(lambda: not running([keeper]), 30)
        said = []
        expect(machine.play(folder), PAID)
    assert not [*machine.work.glob("*/sandboxes/*")]
    assert machine.backend == "native" or not machine.client.containers.list(all=True)
    return f"{''.join(said[:1])} The next episode is paid, and nothing is left"


def processes():
    return psutil.process_iter(["cmdline"])


def writing_the_run(machine):
    run, folder = machine.work / "run", machine.task()
    arguments = "rollout", folder, "--agent=oracle", "-k60", f"--out={run}"
    for least in (5, 25):
        driver = machine.start_cli(*arguments)
        wait_until(lambda: count_lines(run / "episodes.jsonl") >= least, 200)  # noqa: B023
        family = psutil.Process(driver.pid).children(recursive=True)
        agents = descendants_named("Agent", driver.pid)  # Ray's two take minutes to give up.
        driver.kill()
        for agent in agents:
            agent.kill()
        wait_until(lambda: not running(family), 120)  # noqa: B023
    machine.cli(*arguments)
    assert sorted((r["sample"], r["reward"]) for r in read_run(run)) == [(n, 1) for n in range(60)]
    return "2 kills, then 60 records, each once and right"


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def adding_tasks(machine):
    machine.variables["TMAX_GYM_HOME"] = str(home := machine.work / "home")
    files = {path: text for n in range(1000) for path, text in task(f"t{n}").items()}
    with tarfile.open(archive := machine.work / "set.tar", "w") as tar:
        tar.add(write(machine.work / "set", files), "set")

    def listed():
        return len(json.loads(machine.cli("tasks", "list", "--json")))

    before = listed()
    for draft in ("packs/*/pack.draft", "catalogue.draft"):
        adder = machine.start_cli("tasks", "add", archive)
        while adder.poll() is None and not [*home.glob(draft)]:
            time.sleep(0.001)
        adder.kill()
        assert listed() - before in (0, 1000)
    machine.cli("tasks", "add", archive)
    assert listed() == before + 1000 and not [*home.rglob("*.draft")]
    return "2 kills, each with all of the tasks added or none. Then it works"


CASES = {
    **{
        f"kill {v}, installing tools": partial(installing, victim=v)
        for v in ("caller", "installer")
    },
    **{
        f"kill {victim}, {stage}": partial(case, victim=victim, **options)
        for stage, case, options in [
            ("pull", making, {"word": " pull ", "within": 0.4}),
            ("build", making, {"word": " build ", "within": 1.5}),
            ("import", importing, {}),
            ("eviction", removing, {"everything": False}),
        ]
        for victim in ("caller", "buildah")
    },
    "kill caller, images remove --all": partial(removing, victim="caller", everything=True),
    **{
        f"kill {victim}, {stage}, {backend}": partial(playing, victim=victim, stage=stage)
        for backend in ("native", "docker")
        for stage in ("reset", "step", "grading")
        for victim in ("caller", "keeper", "both")
    },
    "kill caller, writing the run": writing_the_run,
    "kill caller, adding tasks": adding_tasks,
}
