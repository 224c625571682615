"""Fills a run folder from the pool, and takes up where an earlier try has stopped."""

import os
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tmax_gym.envs.options import require_counts
from tmax_gym.envs.registration import Sources
from tmax_gym.errors import RunError, SandboxError, TaskError
from tmax_gym.host.progress import report
from tmax_gym.rollout.agents import AgentSpec
from tmax_gym.rollout.choosing import tasks_to_play
from tmax_gym.rollout.modes import mode_settings
from tmax_gym.rollout.parcels import Parcel
from tmax_gym.runs import lines
from tmax_gym.runs.folder import TASKS, Run, read_about
from tmax_gym.runs.records import Record
from tmax_gym.tasks.filters import Where

if TYPE_CHECKING:
    from tmax_gym.rollout.pool import Pool

    PoolOrArguments = Pool | Mapping[str, Any] | None

_PROGRESS_SECONDS, _LOGGED_PROGRESS_SECONDS = 0.5, 10


@dataclass
class Summary:
    """Of the whole run, with what it held before."""

    total: int
    episodes: int = 0
    scored: int = 0
    mean_reward: float | None = None  # Of those that have one.
    outcomes: Counter[str] = field(default_factory=Counter)
    failed_tasks: dict[str, str] = field(default_factory=dict)  # The first cause for each.
    set_aside: list[str] = field(default_factory=list)  # By this call.
    mode: str = "training"
    overrides: dict[str, Any] = field(default_factory=dict)

    def add(self, record: Record) -> None:
        self.episodes += 1
        self.outcomes[record.get("outcome", "")] += 1
        if (reward := record.get("reward")) is None:
            self.failed_tasks.setdefault(record["task_id"], record.get("error", "")[-2000:])
        else:
            self.scored += 1
            mean = self.mean_reward or 0.0
            self.mean_reward = mean + (reward - mean) / self.scored

    def __str__(self) -> str:
        mean = "-" if self.mean_reward is None else f"{self.mean_reward:.3f}"
        failed = f"{self.episodes - self.scored:,} without a reward"
        return f"{self.episodes:,} of {self.total:,} episodes, mean reward {mean}, {failed}"


def collect(
    tasks: Sources,
    agent: str | Callable[..., Any],
    samples: int = 1,
    *,
    out: str | os.PathLike[str],
    pool: "PoolOrArguments" = None,
    where: Where = None,
    agent_args: Mapping[str, Any] = {},
    concurrency: int | None = None,
    retry_failed: bool = False,
    **options: Any,
) -> Summary:
    """As `Pool.run`, into the folder `out`. `pool` may be the arguments of one to start if need be.

    Raises RunError if another process is writing there, or if it was begun with other settings.
    """
    require_counts(1, samples=samples, concurrency=concurrency)
    spec = AgentSpec.of(agent, agent_args)
    options = spec.with_its_options(options)
    folder = Path(out).expanduser()
    begun, left_out = set(), []
    with suppress(OSError, RunError):  # Opening the run names the cause.
        begun = {row["task_id"] for row, _ in lines.rows(folder / TASKS, "task_id")}
        left_out = read_about(folder)["settings"].get("left_out", [])
    entries, left_out = tasks_to_play(tasks, where, options, begun, left_out)
    if not entries:
        raise TaskError("no task was found")
    settings = {"agent": spec.name, "agent_args": spec.shown_arguments, "samples": samples}
    settings |= {"left_out": left_out} if left_out else {}
    summary, done, digests = Summary(len(entries) * samples), defaultdict(set), {}
    settings |= (of_mode := mode_settings(entries, options))
    summary.mode, summary.overrides = of_mode["mode"], of_mode["overrides"]
    tried: dict[tuple[str, int], int] = {}
    with ExitStack() as stack:
        run = stack.enter_context(Run.open(folder, settings, entries))
        for record in run.records():
            if retry_failed and record.get("reward") is None:
                tried[record["task_id"], record["sample"]] = record.get("attempts") or 0
                continue
            summary.add(record)
            done[record["task_id"]].add(record["sample"])
            if record.get("reward") is not None and record.get("task_digest"):
                digests[record["task_id"]] = record["task_digest"]
        for entry in entries:
            if entry.id in digests and Parcel.of(entry).digest != digests[entry.id]:
                raise RunError(f"the files of {entry.id} have changed since {out} has scored it")
        run.resume(drop_failed=retry_failed)

        def missing(task_id: str) -> list[int]:
            return [sample for sample in range(samples) if sample not in done.get(task_id, ())]

        if any(missing(entry.id) for entry in entries):
            pool = stack.enter_context(one_pool(pool))
            stream = pool.run(entries, spec, missing, concurrency=concurrency, **options)
            stack.enter_context(_showing(summary, pool))
            for record in stream:
                record["attempts"] += tried.pop((record["task_id"], record["sample"]), 0)
                run.add(record)
                summary.add(record)
            summary.set_aside = sorted(stream.set_aside)
    return summary


@contextmanager
def one_pool(pool: "PoolOrArguments") -> Iterator["Pool"]:
    """That pool, or else one that is started with those arguments, and closed afterwards."""
    if pool is None or isinstance(pool, Mapping):
        from tmax_gym.rollout.pool import Pool

        with Pool(**pool or {}) as started:
            yield started
    else:
        yield pool


@contextmanager
def _showing(summary: Summary, pool: "Pool") -> Iterator[None]:
    """On a terminal, one line that is written over."""
    is_live, stop = sys.stderr.isatty(), threading.Event()
    before, started = summary.episodes, time.monotonic()

    def show() -> None:
        while not stop.wait(_PROGRESS_SECONDS if is_live else _LOGGED_PROGRESS_SECONDS):
            rate = (summary.episodes - before) / (time.monotonic() - started)
            line = f"{summary}, {rate:.1f}/s"
            with suppress(SandboxError):
                line += f", {pool.status()['running']} running"
            if is_live:
                print(f"\x1b[K{line}", end="\r", file=sys.stderr, flush=True)
            else:
                report(line)

    (thread := threading.Thread(target=show, daemon=True)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        print("\x1b[K" * is_live, end="", file=sys.stderr)
