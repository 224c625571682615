"""A task is sound if an untouched sandbox scores 0 and its solution scores 1."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from tmax_gym.curation.threads import in_threads, usable_cpus
from tmax_gym.envs.env import TerminalEnv
from tmax_gym.errors import TmaxGymError
from tmax_gym.tasks.entries import Entry
from tmax_gym.tasks.model import SUBMIT


@dataclass
class Check:
    task_id: str
    passed: bool = False
    untouched: float | None = None
    solved: float | None = None
    problem: str = ""
    gold: bool = False  # The solution is gold from the store, not the task's own.


def check_tasks(
    entries: Sequence[Entry], concurrency: int | None = None, **options: Any
) -> Iterator[Check]:
    """In their order. By default one for each CPU at a time, so that none slows another."""

    def numbered(number: int) -> tuple[int, Check]:
        return number, check_task(entries[number], **options)

    jobs = (partial(numbered, number) for number in range(len(entries)))
    early: dict[int, Check] = {}
    with closing(in_threads(jobs, concurrency or usable_cpus())) as finished:
        for number in range(len(entries)):
            while number not in early:
                early.update([next(finished)])
            yield early.pop(number)


def check_task(entry: Entry, **options: Any) -> Check:
    """`options` are those of `gym.make`. A fault is reported in the result, not raised."""
    check = Check(entry.id)
    try:
        # A solution is one command, so only the task's own time limit applies to it.
        with TerminalEnv(entry, **{"command_timeout": None, **options}) as env:
            _check(env, check)
    except TmaxGymError as error:
        check.problem = f"{type(error).__name__}: {error}"
    return check


def _check(env: TerminalEnv, check: Check) -> None:
    env.reset()
    check.untouched = env.step(SUBMIT)[1]
    if check.untouched != 0:
        check.problem = f"an untouched sandbox scores {check.untouched:g}"
    if not (script := env.task.solution_script).exists():
        check.problem = check.problem or "there is no solution/solve.sh, and no gold"
        return
    check.gold = script.parent != env.task.folder / "solution"
    env.reset()
    output, check.solved, ended, _, info = env.step(env.upload_solution())
    exit_code = info["exit_code"]
    if not ended:
        _, check.solved, _, _, info = env.step(SUBMIT)
    if check.solved != 1 and not check.problem:
        check.problem = (
            f"the solution scores {check.solved:g} (exit code {exit_code}). It printed:\n"
            f"{output[-1000:]}\nThe verifier's log ends:\n{info['verifier_log'][-2000:]}"
        )
    check.passed = not check.problem
