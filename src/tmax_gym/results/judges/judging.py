"""Runs a judge over cases, and puts its verdicts beside their labels."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tmax_gym.envs.registration import Sources
from tmax_gym.errors import RunError, TaskError
from tmax_gym.results.judges.cases import EVALUATION, Case, find_cases
from tmax_gym.results.judges.verdicts import LABELS, Label, as_label
from tmax_gym.rollout.collecting import collect
from tmax_gym.runs import lines
from tmax_gym.runs.folder import TASKS, read_about, read_run
from tmax_gym.runs.records import Record
from tmax_gym.tasks.filters import Where


@dataclass(frozen=True)
class Judgment:
    case: Case
    verdict: Label | None
    analysis: str = ""
    fault: str = ""  # Why the judge had no chance to give a verdict.

    @property
    def is_wrong(self) -> bool:
        return not self.fault and self.verdict != self.case.label


def judge_cases(
    cases: Sources,
    judge: Callable[..., Any],
    *,
    out: str | os.PathLike[str],
    split: str = EVALUATION,
    where: Where = None,
    **options: Any,
) -> list[Judgment]:
    """Into the run `out`, which it resumes, faults included. `options` are those of `collect`."""
    return judge_found(find_cases(cases, split, where), judge, Path(out).expanduser(), **options)


def judge_found(
    cases: Sequence[Case], judge: Callable[..., Any], out: Path, **options: Any
) -> list[Judgment]:
    entries = [case.entry for case in cases if case.label]  # Before any call is paid for.
    collect(entries, judge, out=out, **{"retry_failed": True, **options})
    return _judgments(out, cases)


def read_judgments(run: str | os.PathLike[str], cases: Sources = None) -> list[Judgment]:
    """Of any agent's run on cases. Those are looked for where they were, unless they are named."""
    read_about(folder := Path(run).expanduser())
    rows = [row for row, _ in lines.rows(folder / TASKS, "task_id")] or read_run(folder)
    sources = {row["task_id"]: row.get("task_set") for row in rows}
    try:
        found = find_cases(cases or sorted(set(filter(None, sources.values()))))
    except TaskError as error:
        raise TaskError(f"cannot find the cases of {run}, so name them: {error}") from None
    if missing := sources.keys() - {case.entry.id for case in found}:
        raise RunError(f"{run} has judged {min(missing)}, which is not among the cases")
    return _judgments(folder, [case for case in found if case.entry.id in sources])


def _judgments(run: Path, cases: Sequence[Case]) -> list[Judgment]:
    by_id, disputed = {case.entry.id: case for case in cases}, []
    found: dict[str, list[Judgment]] = defaultdict(list)
    for record in read_run(run):
        judgment = _judgment(by_id[record["task_id"]], record)
        found[record["task_id"]].append(judgment)
        if (reward := record.get("reward")) is not None and (reward >= 1) == judgment.is_wrong:
            disputed.append(record["task_id"])
    if disputed:
        warnings.warn(
            f"the rewards of {len(disputed):,} episodes, such as one of {min(disputed)}, do not "
            "follow from the verdict and the label. The figures go by those two",
            stacklevel=3,
        )
    return [
        judgment
        for name, case in by_id.items()
        for judgment in found[name] or [Judgment(case, None, fault="it was not judged yet")]
    ]


def _judgment(case: Case, record: Record) -> Judgment:
    """Our judges note their verdict. That of any other agent is known to our verifier."""
    notes, final = record.get("agent_info", {}), record.get("final_info", {})
    rewards = final.get("rewards", {})
    read_by_verifier = next((label for label in LABELS if rewards.get(f"said_{label}")), None)
    if verdict := as_label(notes.get("verdict")) or read_by_verifier:
        return Judgment(case, verdict, str(notes.get("analysis", "")))
    if record.get("reward") is None:
        return Judgment(case, None, fault=record.get("error") or "it has no reward")
    if "verdict" in notes or "said_pass" in rewards or final.get("verifier_status") != "ok":
        return Judgment(case, None)
    # Other people's verifiers tell only whether it was right.
    return Judgment(case, "pass" if (record["reward"] >= 1) == (case.label == "pass") else "fail")
