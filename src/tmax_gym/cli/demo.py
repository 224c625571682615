import time
from typing import Annotated

import typer

from tmax_gym.cli.options import Backend, BackendOption, Json
from tmax_gym.cli.printing import print_json, say


def demo(
    task: Annotated[
        str, typer.Argument(help="A task with a solution or gold.")
    ] = "starter#hello-world",
    backend: BackendOption = Backend.auto,
    as_json: Json = False,
) -> None:
    """Solve a starter task in view, and print its reward, peaks and timings."""
    from tmax_gym.envs.env import TerminalEnv
    from tmax_gym.envs.registration import find_task
    from tmax_gym.tasks.model import SUBMIT

    timings: dict[str, float] = {}
    last = time.perf_counter()

    def lap(name: str) -> None:
        nonlocal last
        timings[name], last = round((time.perf_counter() - last) * 1000, 2), time.perf_counter()

    entry, render_mode = find_task(task), None if as_json else "human"
    with TerminalEnv(entry, render_mode, backend=backend.value, command_timeout=None) as env:
        env.reset()
        lap("first_reset")
        action = env.upload_solution()
        env.step("cat /solution/solve.sh")
        lap("look")
        _, reward, ended, _, info = env.step(action)
        lap("solution")
        if not ended:
            _, reward, _, _, info = env.step(SUBMIT)
        lap("grading")
    with TerminalEnv(entry, backend=backend.value) as env:
        env.reset()
        time.sleep(1)  # An episode's length, in which the next sandbox gets ready.
        lap("wait")
        env.reset()
        lap("next_reset")
        for _ in range(50):
            env.step("echo hi")
        lap("steps")
    timings["step"] = round(timings.pop("steps") / 50, 3)
    del timings["look"], timings["wait"]
    result = {"task_id": env.task.id, "reward": reward}
    result |= {key: info[key] for key in ("outcome", "peak_ram_mb", "peak_disk_mb")}
    if as_json:
        print_json(result | {"timings_ms": timings})
    else:
        say(f"\nreward     {reward:g}")
        say(f"peak RAM   {info['peak_ram_mb']} MB\npeak disk  {info['peak_disk_mb']} MB")
        laps = (f"{name.replace('_', ' ')} {ms:,g} ms" for name, ms in timings.items())
        say("timings    " + ", ".join(laps))
    raise typer.Exit(reward != 1)
