"""Takes each task through the steps that it still lacks, and keeps what they find."""

import json
import queue
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, get_args

from tmax_gym.curation.audit import steps
from tmax_gym.curation.audit.episodes import Player
from tmax_gym.curation.audit.steps import BEHAVIOUR, Step
from tmax_gym.envs.options import parse_options, require_counts
from tmax_gym.envs.registration import Sources, find_tasks, with_distinct_ids
from tmax_gym.envs.stage import load
from tmax_gym.errors import ModelError, TaskError, TmaxGymError
from tmax_gym.host.progress import report as say
from tmax_gym.rollout.collecting import one_pool
from tmax_gym.rollout.model_agent import ModelAgent
from tmax_gym.tasks import verdicts
from tmax_gym.tasks.filters import Where
from tmax_gym.tasks.findings import Report, Verdict
from tmax_gym.tasks.verdicts import Version

if TYPE_CHECKING:
    from tmax_gym.rollout.collecting import PoolOrArguments

_TASKS_PER_CPU = 4
_TASKS_PER_CPU_WITH_MODEL = 16  # They mostly wait for it.
_PROGRESS_SECONDS = 10
_MOST_MODEL_FAILURES = 5  # In a row.
# Each save copies the whole store, so they get rarer as it grows.
_LEAST_PAUSE, _LONGEST_PAUSE, _PAUSE_PER_SAVING = 1, 60, 50


def audit(
    tasks: Sources,
    *,
    where: Where = None,
    pool: "PoolOrArguments" = None,
    repeats: int = 6,
    model: ModelAgent | None = None,
    solve: int = 4,
    cheat: int = 2,
    judges: int = 3,
    again: bool = False,
    concurrency: int | None = None,
    **options: Any,
) -> list[Report]:
    """A report on each task. What is stored for its files is not done anew, unless `again`.

    `pool` may be the arguments of one to start if need be. `options` are those of `gym.make`.
    """
    require_counts(2, repeats=repeats)
    require_counts(0, solve=solve, cheat=cheat, judges=judges)
    require_counts(1, concurrency=concurrency)
    given = parse_options(options).model_dump(mode="json", exclude_defaults=True)
    if given.keys() & {"interactive", "keystrokes", "grade_unsubmitted", "artifacts_dir"}:
        raise ValueError("an audit sends whole commands, grades them all, and keeps no artifacts")
    if not (entries := with_distinct_ids(find_tasks(tasks, where))):
        raise TaskError("no task was found")
    plan = [steps.behaviour(repeats, given)]
    plan += steps.with_model(model, solve, cheat, judges) if model else []
    stored = verdicts.reports(entries)
    done = {
        e.id: r or Report(e.id, problem=e.problem) for e, r in zip(entries, stored, strict=True)
    }
    entries = [entry for entry in entries if not entry.problem]
    lacking = {e.id: [s for s in plan if again or _lacks(done[e.id], s)] for e in entries}
    if not (left := [entry for entry in entries if lacking[entry.id]]):
        return list(done.values())
    if len(left) < len(entries):
        say(f"{len(entries) - len(left):,} of {len(entries):,} tasks are audited already")
    with ExitStack() as stack:
        pool = stack.enter_context(one_pool(pool))
        cpus = max(1, int(sum(node["cpus"] for node in pool.status()["nodes"])))
        per_cpu = _TASKS_PER_CPU_WITH_MODEL if model else _TASKS_PER_CPU
        threads, stop = ThreadPoolExecutor(concurrency or cpus * per_cpu), threading.Event()
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        stack.callback(stop.set)
        futures = [
            threads.submit(_audit_task, Player(pool, e, given, stop), done[e.id], lacking[e.id])
            for e in left
        ]
        done |= {report.task_id: report for report in _gather(futures)}
    return list(done.values())


def counts(reports: Sequence[Report]) -> str:
    counted = Counter(report.verdict or "not audited" for report in reports)
    return ", ".join(f"{count:,} {verdict}" for verdict, count in counted.most_common())


def _lacks(report: Report, step: Step) -> bool:
    asked = json.loads(json.dumps(step.asked))
    return bool(report.steps.get(step.name, {}).get("asked") != asked)


def _cannot_grade(report: Report) -> bool:
    """Then no model can pass, and none is asked to."""
    return any(f.step == BEHAVIOUR and f.reward is None for f in report.findings)


_Audited = tuple[Version | None, Report, TmaxGymError | None]


def _audit_task(player: Player, report: Report, plan: Sequence[Step]) -> _Audited:
    """A step that fails takes nothing away from what was known."""
    version = None
    try:
        task = load(player.entry, parse_options(dict(player.options)))
        version = Version.of(player.entry)
        for step in plan:
            if step.name != BEHAVIOUR and _cannot_grade(report):
                break
            started, player.episodes, player.usual = time.monotonic(), 0, {}
            result = step.run(player, task)
            seen = {"asked": step.asked, "measured": result.measured, **result.seen}
            seen |= {"episodes": player.episodes, "seconds": round(time.monotonic() - started, 2)}
            findings = [finding for finding in report.findings if finding.step != step.name]
            findings += (
                replace(player.secrets.hidden_in(f), step=step.name) for f in result.findings
            )
            report = _concluded(
                Report(task.id, None, findings, steps=report.steps | {step.name: seen})
            )
    except TmaxGymError as error:
        error.args = (player.secrets.hidden(str(error)),)
        return version, report, error
    except Exception as error:  # One odd task must not end the audit of thousands.
        return (
            version,
            report,
            TmaxGymError(player.secrets.hidden(f"the audit has failed: {error!r}")),
        )
    return version, report, None


def _concluded(report: Report) -> Report:
    """What has run outweighs what a model says."""
    measured = [step["measured"] for step in report.steps.values()]
    is_solvable = any((m.get("solution_reward") or 0) >= 1 or m.get("passrate") for m in measured)
    excused = ("unsolved", "unused_start_hook") if is_solvable else ()
    findings = sorted(
        (finding for finding in report.findings if finding.kind not in excused),
        key=lambda finding: (finding.model_labelled, get_args(Verdict).index(finding.verdict)),
    )
    if not findings:
        return replace(report, verdict="clean", findings=[])
    first = findings[0]
    return replace(
        report, verdict=first.verdict, findings=findings, model_labelled=first.model_labelled
    )


def _gather(futures: Sequence[Future[_Audited]]) -> list[Report]:
    """It saves as they finish, and also when it is interrupted."""
    unsaved: list[tuple[Version, Report]] = []
    seen: list[Report] = []
    finished: queue.SimpleQueue[Future[_Audited]] = queue.SimpleQueue()
    for future in futures:
        future.add_done_callback(finished.put)
    started = shown = save_at = time.monotonic()
    model_failures = 0
    try:
        while len(seen) < len(futures):
            with suppress(queue.Empty):
                version, report, error = finished.get(timeout=_LEAST_PAUSE).result()
                unsaved += [(version, report)] if version and report.steps else []
                seen.append(_failed(report, error) if error else report)
                model_failures = model_failures + 1 if isinstance(error, ModelError) else 0
                if model_failures >= _MOST_MODEL_FAILURES:
                    raise ModelError(
                        f"the model has failed {model_failures} tasks in a row: {error}"
                    )
            if unsaved and (now := time.monotonic()) >= save_at:
                verdicts.save(unsaved)
                unsaved.clear()
                pause = min(_PAUSE_PER_SAVING * (time.monotonic() - now), _LONGEST_PAUSE)
                save_at = now + max(_LEAST_PAUSE, pause)
            if (now := time.monotonic()) >= shown + _PROGRESS_SECONDS:
                shown, progress = now, f"audited {len(seen):,} of {len(futures):,} tasks"
                say(f"{progress} in {now - started:,.0f} s{': ' * bool(seen)}{counts(seen)}")
    finally:
        if unsaved:
            verdicts.save(unsaved)
    return seen


def _failed(report: Report, error: TmaxGymError) -> Report:
    """A defect that was found stands. "Clean" would claim more than has been checked."""
    return replace(report, verdict=report.verdict if report.findings else None, problem=str(error))
