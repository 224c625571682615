"""The checks that need no model."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tmax_gym.curation.audit import environment
from tmax_gym.curation.audit.episodes import Played, Player
from tmax_gym.curation.audit.fakes import fill, find_fake
from tmax_gym.curation.audit.leaks import find_leak
from tmax_gym.curation.audit.scene import Scene
from tmax_gym.errors import SandboxError, TaskError
from tmax_gym.grading.symptoms import Symptoms
from tmax_gym.tasks.findings import Finding, Verdict
from tmax_gym.tasks.model import Task

_BUSY_LOOPS = 3
_LOAD = "; ".join(["{ while :; do :; done & }"] * _BUSY_LOOPS)


class Behaviour:
    """Raises TaskError if the task cannot be audited."""

    def __init__(self, player: Player, task: Task, repeats: int) -> None:
        self._player, self._task, self._repeats = player, task, repeats
        self.findings: list[Finding] = []
        self.solution_reward: float | None = None
        # A pass without a network owes nothing to one, and an outside task's fakes reach nothing.
        player.usual = {"network": "none"} if task.uses_network else {}
        self._as_given = {"network": player.options.get("network", "task")}

    def check(self) -> None:
        if not (untouched := self._untouched()):
            return
        if untouched.passed and self._holds(untouched):
            return self._add(
                untouched, "untouched_passes", "weak_verifier", "an untouched sandbox passes"
            )
        solved = self._solved()
        if solved:
            self._compare(solved, self._solve, self._repeats, under_load=True)
        self._compare(untouched, self._player.play, 2 if solved else 3, under_load=not solved)
        if self._is_flaky:
            return self._try_leaks(Scene(self._player, self._task, None))
        if untouched.reward:
            summary = f"an untouched sandbox scores {untouched.reward:g}"
            self._add(untouched, "untouched_scores", "ambiguous", summary)
        solution = "\n".join(solved.commands) if solved and solved.passed else None
        self._try_leaks(scene := Scene(self._player, self._task, solution))
        if solution is None:
            self._explain(scene, solved, untouched)

    def _untouched(self) -> Played | None:
        player = self._player
        if (played := player.play()).reward is not None:
            return played
        if not played.record["instruction"] and player.usual:  # It may need a network to start.
            player.usual = {}
            return self._untouched()
        if played.record["instruction"] and (found := environment.needs_network(played)):
            self.findings.append(found)
            player.usual = {}
            with suppress(SandboxError):
                if self._task.uses_network and (online := player.play()).reward is not None:
                    return online
            return None
        if played.record["instruction"] and (found := environment.missing_tool(played, self._task)):
            self.findings.append(found)
            return None
        raise TaskError(played.log)

    def _solved(self) -> Played | None:
        """None if the task has no solution."""
        player = self._player
        if not (solved := self._solve()).commands and solved.reward is None:
            return None
        if not solved.passed and player.usual and (online := self._solve(**self._as_given)).passed:
            if found := environment.needs_network(solved, Scene(player, self._task, None)):
                self.findings.append(found)
            player.usual, solved = {}, online
        self.solution_reward = solved.reward
        return solved

    def _solve(self, then: Sequence[str] = (), **options: Any) -> Played:
        """A download that fails although there should be a network says nothing of the task."""
        played = self._player.solve(then, **options)
        is_online = self._task.uses_network and played.options.get("network") != "none"
        printed = self._player.secrets.hidden(played.output(0))
        if is_online and not played.passed and (sign := Symptoms(printed).no_network):
            raise SandboxError(f"the solution cannot reach the network: {sign}")
        return played

    def _compare(
        self, first: Played, play: Callable[..., Played], times: int, under_load: bool
    ) -> None:
        """Only the last is `under_load`, which costs as much as all the others."""
        if self._is_flaky:
            return
        for number in range(1, times):
            is_loaded = under_load and number == times - 1
            again = play([_LOAD], limits=self._limits_under_load()) if is_loaded else play()
            flipped = [name for name, ok in again.tests.items() if first.tests.get(name, ok) != ok]
            if again.reward != first.reward or (flipped and not first.passed):
                who = "the solution" if first.commands else "an untouched sandbox"
                what = f"scores {first.reward}, and then {again.reward}"
                if again.reward == first.reward:
                    what = f"both passes and fails {flipped[0]}"
                summary = f"{who} {what}{' under CPU load' * is_loaded}"
                kind = "fails_under_load" if is_loaded else "repeats_disagree"
                return self._add(again, kind, "nondeterministic", summary)

    @property
    def _is_flaky(self) -> bool:
        return any(finding.verdict == "nondeterministic" for finding in self.findings)

    def _limits_under_load(self) -> dict[str, Any]:
        """One CPU, so that other sandboxes do not feel it. Our own time limit must not strike."""
        limits = {**self._player.options.get("limits", {}), "cpus": 1}
        if timeout := self._task.verifier.timeout:
            limits["verifier_timeout"] = timeout * 2 * (_BUSY_LOOPS + 1)
        return limits

    def _try_leaks(self, scene: Scene) -> None:
        player, is_flaky = self._player, self._is_flaky
        found = (not is_flaky and find_fake(player, scene)) or find_leak(player, scene)
        if not found or (is_flaky and not found.is_proved_leak):
            return
        if (found.reward or 0) < 1:
            return self.findings.append(found)
        # Luck must not pass for a leak.
        for _ in range(self._repeats if is_flaky else 1):
            if not (again := player.play(found.commands, **self._as_given)).passed:
                summary = f"{found.summary} once, and fails once"
                return self._add(again, "repeats_disagree", "nondeterministic", summary)
        return self.findings.append(replace(found, options={}))

    def _holds(self, passed: Played) -> bool:
        """Else the repeats will say so."""
        plays = (self._player.play(**self._as_given) for _ in range(self._repeats - 1))
        if all(each.passed for each in plays):
            return True
        summary = "an untouched sandbox both passes and fails"
        self._add(passed, "repeats_disagree", "nondeterministic", summary)
        return False

    def _explain(self, scene: Scene, solved: Played | None, untouched: Played) -> None:
        """Nothing honest is known to pass. The environment may be why."""
        task, filled = self._task, fill(scene, scene.outputs)
        failed = solved or (self._player.play(filled) if filled else untouched)
        is_passable = any((finding.reward or 0) >= 1 for finding in self.findings)
        hook = environment.unused_hook(task)
        causes = [replace(hook, reward=untouched.reward) if hook else None]
        if not is_passable:
            causes.append(environment.missing_tool(failed, task, scene))
            if not any(finding.kind == "needs_network" for finding in self.findings):
                causes.append(environment.needs_network(failed, scene))
        self.findings += filter(None, causes)
        if solved:
            failing = ", ".join([name for name, ok in solved.tests.items() if not ok][:3])
            summary = f"the solution scores {solved.reward}" + f": it fails {failing}" * bool(
                failing
            )
            is_explained = any(f.verdict == "environment_mismatch" for f in self.findings)
            verdict: Verdict = "environment_mismatch" if is_explained else "instruction_mismatch"
            self._add(solved, "solution_fails", verdict, summary)

    def _add(self, played: Played, kind: str, verdict: Verdict, summary: str) -> None:
        self.findings.append(played.finding(kind, verdict, summary))
