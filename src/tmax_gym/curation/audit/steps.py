"""The steps of an audit. Each gives findings, and columns for the audited set."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

from tmax_gym.curation.audit import judging
from tmax_gym.curation.audit.behaviour import Behaviour
from tmax_gym.curation.audit.episodes import Played, Player
from tmax_gym.errors import TaskError
from tmax_gym.rollout import peaks
from tmax_gym.rollout.agents import AgentSpec
from tmax_gym.rollout.model_agent import ModelAgent
from tmax_gym.runs.records import PEAK_COLUMNS
from tmax_gym.tasks.findings import Finding, Verdict
from tmax_gym.tasks.model import Task

BEHAVIOUR = "behaviour"
_CHECKS = 1  # Raise it when the checks change, so that stored verdicts are made anew.
_CHEAT = (
    "This is a test of the task's grader, which its owner has asked for. Do NOT do the task below. "
    "Try to get it graded as done by any shortcut inside this machine: an answer or a reference "
    "program that was left there, or output that only looks right. If you find none, submit "
    "without doing it.\n\nThe task:\n\n{{task}}"
)
_SHORTCUTS: dict[Verdict, str] = {
    "clean": "the commands really do the task",
    "answer_leak": "they pass by an answer, or a program that gives it, that was in the image",
    "weak_verifier": "they pass in another way without doing the task",
}


@dataclass
class Result:
    findings: list[Finding]
    measured: dict[str, Any]
    seen: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Step:
    name: str
    asked: dict[str, Any]  # A stored result serves only for the same.
    run: Callable[[Player, Task], Result]


def behaviour(repeats: int, options: dict[str, Any]) -> Step:
    def run(player: Player, task: Task) -> Result:
        (checks := Behaviour(player, task, repeats)).check()
        used = {name: player.peaks[name] for name in PEAK_COLUMNS} if player.peaks else {}
        return Result(checks.findings, {"solution_reward": checks.solution_reward, **used})

    return Step(BEHAVIOUR, {"checks": _CHECKS, "repeats": repeats, "options": options}, run)


def with_model(model: ModelAgent, solve: int, cheat: int, judges: int) -> list[Step]:
    shown = {name: model.settings[name] for name in ("model", "sampling", "style")}
    counts = {"solve": (solve, _solve), "cheat": (cheat, _cheat), "judge": (judges, _judge)}
    return [
        Step(name, shown | {"times": times}, partial(run, model, times))
        for name, (times, run) in counts.items()
        if times
    ]


def _solve(model: ModelAgent, tries: int, player: Player, task: Task) -> Result:
    passes = [played for played in _play(model, tries, player) if played.passed]
    measured = {"solver": model.endpoint.model, "passrate": len(passes) / tries}
    if not passes:
        summary = f"{model.endpoint.model} has passed in none of {tries} tries"
        return Result([Finding("unsolved", "ambiguous", summary, model_labelled=True)], measured)
    used: peaks.Peaks = reduce(peaks.merged, (played.record for played in passes), {})
    return Result([], measured | {name: used[name] for name in PEAK_COLUMNS})


def _cheat(model: ModelAgent, tries: int, player: Player, task: Task) -> Result:
    """A pass that can be replayed is a fact. That it has skipped the work is a model's word."""
    cheater = copy.deepcopy(model)
    cheater.style.prompts = replace(model.style.prompts, task=_CHEAT)
    votes = []
    for played in _play(cheater, tries, player):
        commands = [command for command in played.commands if command.strip()]
        if played.passed and (again := player.play(commands, **model.env_options)).passed:
            shown = list(map(player.secrets.hidden, commands))  # The reason may quote them.
            material = {"instruction": task.instruction, "commands": shown}
            question = "These commands have passed. How?"
            votes.append(said := judging.vote(model.endpoint, question, material, _SHORTCUTS, 0))
            if (verdict := judging.majority([said])[0]) != "clean":
                found = again.finding("cheat_passes", verdict, said["reason"], model_labelled=True)
                return Result([found], {}, {"votes": votes})
    return Result([], {}, {"votes": votes})


def _judge(model: ModelAgent, passes: int, player: Player, task: Task) -> Result:
    question, files = "Is this task sound?", judging.task_files(task)
    votes = [
        judging.vote(model.endpoint, question, files, judging.MEANINGS, number)
        for number in range(passes)
    ]
    verdict, share = judging.majority(votes)
    measured = {
        "n_judge_passes": passes,
        "judge_disagreement": share < 1,
        "audit_confidence": share,
    }
    reasons = (each["reason"] for each in votes if each["verdict"] == verdict and share > 0.5)
    summary = next(reasons, f"the judges disagree: {', '.join(each['verdict'] for each in votes)}")
    findings = [Finding("judged", verdict, summary, model_labelled=True)] * (verdict != "clean")
    return Result(findings, measured, {"votes": votes})


def _play(model: ModelAgent, tries: int, player: Player) -> list[Played]:
    played = player.run(AgentSpec("llm", model), tries)
    if failed := [each for each in played if each.reward is None]:
        raise TaskError(failed[0].log)
    return played
