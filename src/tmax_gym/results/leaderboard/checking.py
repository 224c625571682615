"""Finds what the leaderboard would refuse in a submission, whoever has made it."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from uuid import UUID

from tmax_gym.errors import RunError
from tmax_gym.results.leaderboard import files, metadata
from tmax_gym.results.leaderboard.atif_schema import atif_fault, first_fault
from tmax_gym.results.leaderboard.files import CONFIG, NESTING, RESULT, TRAJECTORY
from tmax_gym.results.leaderboard.jobs import ENVIRONMENT, NO_CHECKSUM
from tmax_gym.results.leaderboard.keys import Keys
from tmax_gym.results.leaderboard.metadata import METADATA
from tmax_gym.results.leaderboard.result_schema import TrialResult
from tmax_gym.results.trials.model import at, items_at, number
from tmax_gym.results.trials.of_jobs import OURS, config_overrides

TASKS, TRIALS = 89, 5  # Terminal-Bench 2.0's, and how often each must be run.
SCANNED = "harborframework", "harbor-framework", "laude-institute", "tbench.ai"
_MOST_LINES, _AROUND = 5, 50
_EXPORT = "`tmax-gym export --format leaderboard`"
_FIXES = {
    "layout": f"Nest it as <agent>__<model>/<job>/<trial>, as {_EXPORT} does.",
    "metadata": f"Edit {METADATA}. docs/leaderboard.md has an example.",
    "files": "Copy it from the job again, or run the trial again.",
    "override": "Run again without it. `rollout --benchmark` keeps each task's own limits.",
    "trials": f"Run it with -k {TRIALS}, or add a job with more trials.",
    "tasks": "Run the whole benchmark. For another benchmark, give its size with --tasks.",
    "incomplete": "Finish the run, and hand in every trial, also those that failed.",
    "duplicate": "Remove the copy.",
    "checksum": "Run the tasks unchanged, and export where `tmax-gym tasks add` has added them.",
    "trajectory": f"The agent must write {TRAJECTORY} in ATIF. `export --to-atif` converts a chat.",
    "solution": "Submit an agent that is not given the solution.",
    "scanned": "Do not edit the log. If the agent has not reached the benchmark's site or "
    "repository, upload with --force and explain it in the pull request.",
    "key": f"Hide it, as {_EXPORT} does.",
    "link": "Remove it, or put the file in its place.",
    "stray": "Move it out of the submission.",
}


@dataclass(frozen=True)
class Finding:
    rule: str
    file: str  # Relative to the submission.
    problem: str
    fix: str


@dataclass
class Checked:
    folder: str  # The submission's own.
    jobs: int = 0
    trials: int = 0
    tasks: int = 0
    findings: list[Finding] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.findings


def check_submission(folder: str | os.PathLike[str], tasks: int = TASKS) -> Checked:
    """`folder` is the submission, or lies above it. Raises RunError if it cannot be read."""
    try:
        return _Check(_submission_in(Path(folder).expanduser())).run(tasks)
    except OSError as error:
        raise RunError(f"cannot read {error.filename}: {error.strerror}") from None


def _submission_in(folder: Path) -> Path:
    parts = NESTING.split("/")
    for nested in (folder.joinpath(*parts[depth:]) for depth in range(len(parts))):
        if nested.is_dir():
            found = [path for path in nested.iterdir() if path.is_dir()]
            break
    else:
        found = [path.parent for path in folder.glob(f"*/{METADATA}")]
    if (folder / METADATA).exists() or not found:
        return folder.resolve()
    if len(found) > 1:
        raise RunError(f"{folder} holds {len(found):,} submissions. Name one, such as {min(found)}")
    return found[0].resolve()


def _is_job(path: Path) -> bool:
    return (path / CONFIG).exists() and not (path / "agent").exists() and files.holds_trials(path)


class _Check:
    def __init__(self, top: Path) -> None:
        self._top, self._checked, self._keys = top, Checked(str(top)), Keys()
        self._ids: dict[UUID, str] = {}
        self._trials: dict[tuple[str, str], list[str]] = defaultdict(list)  # By task and player.
        self._checksums: dict[str, dict[str, str]] = defaultdict(dict)

    def run(self, tasks: int) -> Checked:
        if not re.fullmatch(r".+__.+", self._top.name):
            self._add("layout", ".", f"its name is {self._top.name}, not <agent>__<model>")
        jobs = list(self._jobs())
        self._metadata()
        for job in jobs:
            self._job(job)
        if not jobs:
            self._add("layout", ".", "it holds no job")
        for (task, _), trials in sorted(self._trials.items()):
            if len(trials) < TRIALS:
                self._add(
                    "trials", trials[0], f"{task} has {len(trials)} of the {TRIALS} trials needed"
                )
        for task, checksums in sorted(self._checksums.items()):
            if len(checksums) > 1:
                self._add(
                    "checksum", max(checksums.values()), f"{task} was run in several versions"
                )
        self._checked.jobs, self._checked.tasks = len(jobs), len(self._checksums)
        if jobs and self._checked.tasks != tasks:
            self._add("tasks", ".", f"its count of tasks is {self._checked.tasks:,}, not {tasks:,}")
        self._checked.findings.sort(key=lambda finding: list(_FIXES).index(finding.rule))
        return self._checked

    def _jobs(self) -> Iterator[str]:
        """Each as the start of a path. Trials in the wrong place are still checked."""
        paths = sorted(self._top.iterdir())
        folders = [p for p in paths if p.is_dir() and not p.is_symlink() and p.name[0] != "."]
        jobs = list(filter(files.holds_trials, folders))
        loose = [path for path in folders if path not in jobs and files.is_trial(path)]
        for path in loose:
            self._add("layout", path.name, "a trial lies directly in the submission, not in a job")
        if loose:
            yield ""
        for path in [] if loose else paths:
            if path.is_symlink():
                self._add("link", path.name, "it is a link")
            elif path not in jobs and path.name != METADATA:
                self._add("stray", path.name, f"it is neither {METADATA} nor a job with trials")
        for job in jobs:
            folders = [path for path in sorted(job.iterdir()) if not path.is_symlink()]
            inner = [f"{job.name}/{path.name}/" for path in folders if _is_job(path)]
            for name in inner:
                self._add("layout", name, "a job lies in a folder, not directly in the submission")
            yield from inner or [f"{job.name}/"]

    def _metadata(self) -> None:
        if (path := self._top / METADATA).is_symlink() or not path.is_file():
            return self._add("metadata", METADATA, "it is missing")
        try:
            for fault in metadata.faults(metadata.read_metadata(path)):
                self._add("metadata", METADATA, fault)
        except ValueError as error:
            self._add("metadata", METADATA, str(error))
        self._scan("", METADATA)

    def _job(self, job: str) -> None:
        listing = files.list_job(self._top / job)
        for path, why in sorted(listing.left_out.items()):
            if job or (path != METADATA and path.count("/") != 1):  # Else another rule has told.
                self._add("link" if why == files.LINK else "stray", job + path, f"it is {why}")
        by_trial: dict[str, set[str]] = defaultdict(set)
        for path in listing.files:
            self._scan(job, path)
            trial, _, name = path.rpartition("/") if "/" not in path else path.partition("/")
            by_trial[trial].add(name)
        own = by_trial.pop("", set())
        if job:
            self._overrides(job + CONFIG, self._read(job, CONFIG, own))
            planned = number(at(self._read(job, RESULT, own), "n_total_trials")) or 0
            if planned > len(by_trial):
                self._add(
                    "incomplete",
                    job + RESULT,
                    f"{len(by_trial):,} of its {planned:,} trials are here",
                )
        for trial, names in by_trial.items():
            if job or not files.holds_trials(self._top / trial):
                self._trial(f"{job}{trial}/", names)

    def _trial(self, trial: str, names: set[str]) -> None:
        config, given = self._read(trial, CONFIG, names), self._read(trial, RESULT, names)
        told = self._overrides(trial + CONFIG, config)
        self._overrides(trial + RESULT, at(given, "config"), told)
        if names <= set(files.SETTINGS):
            self._add("files", trial, "it has none of the trial's logs")
        if given is None:
            return
        if fault := first_fault(TrialResult, given):
            return self._add("files", trial + RESULT, f"it is no result of a trial: {fault}")
        result = TrialResult.model_validate(given)
        if result.id and (first := self._ids.setdefault(result.id, trial)) != trial:
            return self._add("duplicate", trial, f"it is the same trial as {first}")
        self._checked.trials += 1
        player = f"{result.agent_info.name} {at(given, 'agent_info', 'model_info', 'name')}"
        self._trials[result.task_name, player].append(trial)
        self._checksums[result.task_name][result.task_checksum] = trial + RESULT
        if result.task_checksum.startswith(NO_CHECKSUM):
            self._add("checksum", trial + RESULT, "it lacks Harbor's checksum of its task")
        had_solution = at(given, "agent_result", "metadata", OURS, "given_solution")
        if had_solution or result.agent_info.name == "oracle":
            self._add("solution", trial + RESULT, "its agent was given the task's solution")
        rewards = (result.verifier_result and result.verifier_result.rewards) or {}
        if rewards.get("reward", max(rewards.values(), default=0)) > 0:
            steps = (f"steps/{at(step, 'step_name')}/" for step in items_at(given, "step_results"))
            for place in list(steps) or [""]:
                self._trajectory(trial, place + TRAJECTORY, names)

    def _trajectory(self, trial: str, name: str, names: set[str]) -> None:
        if name not in names:
            return self._add(
                "trajectory", trial + name, "the trial has passed, and this is missing"
            )
        try:
            fault = atif_fault(self._parse(trial + name))
        except ValueError as error:
            fault = str(error)
        if fault:
            self._add(
                "trajectory", trial + name, f"the trial has passed, and this is not ATIF: {fault}"
            )

    def _overrides(self, path: str, config: object, told: object = None) -> dict[str, Any]:
        found = config_overrides(config)
        if at(config, "environment", "import_path") == ENVIRONMENT:
            ours = at(config, "environment", "kwargs", "overrides")
            found |= ours if isinstance(ours, dict) else {"options": "unknown"}
        for name, value in found.items():
            if at(told, name) != value:
                self._add("override", path, f"{name} is {json.dumps(value):.200}")
        return found

    def _scan(self, job: str, path: str) -> None:
        data = files.read_file(self._top / job / path)
        if (hidden := self._keys.hidden(path, data)) != data:
            self._add("key", job + path, "it holds a key or a token")
        lower = hidden.lower() if files.is_agent_log(path) else b""
        for word in SCANNED:
            if (first := lower.find(word.encode())) >= 0:
                lines = [n for n, line in enumerate(lower.split(b"\n"), 1) if word.encode() in line]
                shown = ", ".join(map(str, lines[:_MOST_LINES]))
                more = f" and {len(lines) - _MOST_LINES:,} more" * (len(lines) > _MOST_LINES)
                around = hidden[max(0, first - _AROUND) : first + len(word) + _AROUND]
                excerpt = " ".join(around.decode(errors="replace").split())
                self._add("scanned", job + path, f"{word} is on line {shown}{more}: {excerpt}")

    def _read(self, folder: str, name: str, names: set[str]) -> dict[str, Any] | None:
        try:
            if name not in names:
                raise ValueError("it is missing")
            if isinstance(found := self._parse(folder + name), dict):
                return found
            raise ValueError("it is no JSON object")
        except ValueError as error:
            self._add("files", folder + name, str(error))
            return None

    def _parse(self, path: str) -> object:
        """As strictly as Harbor does."""
        try:
            return json.loads(files.read_file(self._top / path).decode())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is not JSON in plain UTF-8: {error}") from None

    def _add(self, rule: str, file: str, problem: str) -> None:
        self._checked.findings.append(Finding(rule, file, problem, _FIXES[rule]))
