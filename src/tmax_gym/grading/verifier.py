"""Grades an episode: in its live sandbox, or in a separate one that gets its artifacts."""

import posixpath
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Literal

from tmax_gym.errors import SandboxError, TaskError
from tmax_gym.grading import forgery
from tmax_gym.grading.artifacts import Evidence
from tmax_gym.grading.attempt import SCRIPT, Attempt
from tmax_gym.grading.controls import Control, Memory
from tmax_gym.grading.memos import Memos
from tmax_gym.grading.reward import NoRewardError, choose_reward, read_rewards
from tmax_gym.grading.running import run_tests
from tmax_gym.grading.script import Script
from tmax_gym.host.progress import printable
from tmax_gym.sandbox.protocol import Process, Result
from tmax_gym.stacks.stack import Stack
from tmax_gym.stacks.startup import Insist, must_start
from tmax_gym.tasks.files import File, read_script_folder
from tmax_gym.tasks.model import Task

_controls: Memory[Control] = Memory()
_steady_for: Memory[float] = Memory()  # Seconds that a task's side services have been seen to last.
_LONGEST_WATCH = 30


@dataclass(frozen=True)
class Grade:
    reward: float
    status: Literal["ok", "timeout", "no_reward", "skipped"]
    log: str = ""
    problem: str = ""  # Completes "the verifier ...", unless the status is "ok" or "skipped".
    rewards: Mapping[str, float] = field(default_factory=dict)  # Every value that it wrote.
    artifacts: Path | None = None
    tests: Mapping[str, str] = field(default_factory=dict)  # Each one's outcome, by name.
    interference: Sequence[str] = ()


@dataclass
class Verifier:
    task: Task
    settings: Process  # Its folder, variables and user.
    start_untouched: Callable[[], Stack]
    start_separate: Callable[[], Stack] | None = None
    reward_key: str | None = None
    artifacts_folder: Path | None = None
    setting: str = ""  # Whatever else a control depends on, such as the images.

    def __post_init__(self) -> None:
        self._tests()  # Fail now, not after the policy has done its work.

    def grade(self, stack: Stack) -> Grade:
        """Raises TaskError or SandboxError only for what also happens on an untouched sandbox.

        What fails only here is the agent's doing, and scores 0: an error would let an agent turn
        a failure into an episode that does not count.
        """
        evidence = self._gather(stack, self._insist)
        grade = self._settle(partial(self._attempt, stack, evidence, self._insist))
        if grade.reward < 1 and (seconds := stack.seconds_to_casualty()) is not None:
            self._require_steady_services(seconds)
        saved = (
            evidence.save(self.artifacts_folder, self.task.id) if self.artifacts_folder else None
        )
        notes = "".join(f"[tmax-gym: {note.strip()}]\n" for note in evidence.notes)
        return replace(grade, log=notes + grade.log, artifacts=saved)

    def _settle(self, run: Callable[[bool], Attempt]) -> Grade:
        control = cache(lambda: _controls.recall(self._key()) or self._run_control()[0])
        grade = self._judge(attempt := run(True), control)
        if grade.reward <= 0 and attempt.failed_download:
            self._require_working()  # Only a control run now can speak for the network.
            grade = self._judge(attempt := run(True), control)
        # Where the image's Python cannot run the tests, the agent's is part of the solution.
        may_need_agents = grade.reward < 1 and attempt.is_wanting and attempt.has_withheld
        if may_need_agents and control().is_wanting:
            grade = max(self._judge(run(False), control), grade, key=attrgetter("reward"))
        if grade.status != "ok":
            known = _controls.recall(self._key())
            if not (known and known.works):
                self._require_working()
        return grade

    def _judge(self, attempt: Attempt, control: Callable[[], Control]) -> Grade:
        foreign = forgery.foreign_files(attempt, control)
        grade = self._read(attempt, foreign)
        found = attempt.interference
        found += [f"ignored {posixpath.basename(p)}, which is not the verifier's" for p in foreign]
        if grade.reward > 0 and (why := forgery.objection(attempt, grade.reward, control)):
            grade = Grade(0.0, "no_reward", grade.log, "was tampered with")
            found.append(f"ignored the reward: {why}")
        elif doubts := attempt.doubts and attempt.doubts - control().doubts:
            found.append(f"doubted the tests' outcomes: {min(doubts)}")  # Shaping pays for those.
        return replace(grade, tests=attempt.tests, interference=found)

    def _read(self, attempt: Attempt, ignored: Sequence[str] = ()) -> Grade:
        if attempt.result.timed_out:
            problem = f"ran past its limit of {self.task.verifier.timeout:g} s"
            return Grade(0.0, "timeout", attempt.log, problem)
        files = {path: data for path, data in attempt.reward_files.items() if path not in ignored}
        try:
            rewards = read_rewards(files)
            reward = choose_reward(rewards, self.reward_key)
        except NoRewardError as error:
            cause = f", because {attempt.obstacle}" if attempt.obstacle else ""
            return Grade(0.0, "no_reward", attempt.log, f"{error}{cause}")
        if reward == 0 and attempt.obstacle:
            return Grade(0.0, "no_reward", attempt.log, f"wrote 0 because {attempt.obstacle}")
        return Grade(reward, "ok", attempt.log, rewards=rewards)

    def _run_control(self) -> tuple[Control, Attempt]:
        with closing(self._untouched()) as untouched:
            evidence = self._gather(untouched, must_start)
            attempt = self._attempt(untouched, evidence, must_start, True)
        control = Control.of(attempt, works=self._read(attempt).status == "ok")
        return _controls.keep(self._key(), control), attempt

    def _require_working(self) -> None:
        control, attempt = self._run_control()
        if control.works:
            return
        problem = printable(self._read(attempt).problem)
        fault = f"the verifier of {self.task.id} {problem}, on an untouched sandbox too"
        log = f"Its log ends:\n{printable(attempt.log[-2000:])}"
        if not (attempt.failed_download and attempt.symptoms.no_network):
            raise TaskError(f"{fault}. {log}")
        if not self._has_network:
            raise TaskError(f"{fault}. It needs a network, and is given none. {log}")
        raise SandboxError(
            f"{fault}. The task needs the network, and this machine's does not reach "
            f"that far. For a proxy or mirror, pass allow_hosts and allow_env. {log}"
        )

    def _require_steady_services(self, seconds: float) -> None:
        seconds = min(2 * seconds + 1, _LONGEST_WATCH)
        with closing(self._untouched()) as untouched:  # A restart may have failed on the machine.
            if seconds > (_steady_for.recall(self._key()) or 0):
                untouched.require_steady(seconds)
                _steady_for.keep(self._key(), 2 * seconds)

    def _untouched(self) -> Stack:
        try:
            return self.start_untouched()
        except TaskError as error:
            raise SandboxError(f"{self.task.id} has started before, but not now: {error}") from None

    def _insist(self, start: Callable[[], Result]) -> Result:
        if not (result := start()).started:
            self._run_control()  # Only a sandbox started now can show that the machine is able to.
            return start()
        return result

    def _gather(self, stack: Stack, insist: Insist) -> Evidence:
        if self.task.hooks:
            stack.set_network(None)
        with_files = bool(self.start_separate or self.artifacts_folder)
        return Evidence.gather(self.task, stack, with_files, insist)

    def _attempt(self, stack: Stack, evidence: Evidence, insist: Insist, guarded: bool) -> Attempt:
        tests = self._tests()
        if not self.start_separate:
            return self._run_in(stack, tests, Script.read(tests), insist, guarded)
        with closing(self.start_separate()) as separate:
            script = Script.read(tests or separate.main.get(SCRIPT))
            evidence.deliver(separate, insist)
            attempt = self._run_in(separate, tests, script, insist, guarded)
            separate.usage()  # Raises if one of its services was lost.
        return attempt

    def _run_in(
        self, stack: Stack, tests: list[File], script: Script, insist: Insist, guarded: bool
    ) -> Attempt:
        stack.set_network(self.task.verifier.network)
        attempts: list[Attempt] = []

        def run() -> Result:
            memos = Memos(stack.blueprint, self.task, self.settings, tests)
            attempts.append(
                run_tests(stack.main, self.task, self.settings, tests, script, guarded, memos.files)
            )
            if insist is not must_start:  # A control is no sign that the task is played again.
                memos.make_if_due(attempts[-1].compiled_much)
            return attempts[-1].result

        insist(run)
        return attempts[-1]

    @property
    def _has_network(self) -> bool:
        asked, place = self.task.verifier.network, self.task.environments[-1]
        return place.network if asked is None else asked

    def _key(self) -> int:
        return hash(
            (repr(self.task), repr(self.settings), self.reward_key, self.setting, *self._tests())
        )

    def _tests(self) -> list[File]:
        return [] if self.task.tests_in_image else read_script_folder(self.task.test_script)
