"""Grades a live sandbox."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Literal

from tmax_gym.errors import TaskError
from tmax_gym.grading.reward import REWARD_JSON, REWARD_TEXT, NoRewardError, read_reward
from tmax_gym.host.progress import printable
from tmax_gym.sandbox.protocol import TESTS_FOLDER, VERIFIER_LOGS_FOLDER, Private, Process, Sandbox
from tmax_gym.tasks.files import read_script_folder
from tmax_gym.tasks.model import Task
from tmax_gym.terminal.output import Output

_LOG_CHARS = 100_000
_TRIES_TO_START = 3


@dataclass(frozen=True)
class Grade:
    reward: float
    status: Literal["ok", "timeout", "no_reward", "skipped"]
    log: str = ""
    problem: str = ""  # Completes "the verifier ...", unless the status is "ok" or "skipped".


class Verifier:
    def __init__(self, task: Task, settings: Process, start_untouched: Callable[[], Sandbox]):
        """`settings` gives the verifier's folder, variables and user."""
        self._task, self._start_untouched = task, start_untouched
        # Through a shell, as Harbor does it, so that a script needs no #! line.
        self._process = replace(settings, argv=["bash", "-c", f"{TESTS_FOLDER}/test.sh"])
        self._works_untouched = False

    def grade(self, sandbox: Sandbox) -> Grade:
        """Raises TaskError if the verifier gives no reward, on an untouched sandbox as well.

        If it fails only here, the agent broke it, and that scores 0: an error would let an agent
        turn a failure into an episode that does not count.
        """
        grade = self._run(sandbox)
        if grade.status != "ok" and not self._works_untouched:
            with closing(self._start_untouched()) as untouched:
                control = self._run(untouched)
            if control.status != "ok":
                raise TaskError(
                    f"the verifier of {self._task.id} {control.problem}, on an untouched sandbox "
                    f"too. Its log ends:\n{printable(control.log[-2000:])}"
                )
            self._works_untouched = True
        return grade

    def _run(self, sandbox: Sandbox) -> Grade:
        tests = read_script_folder(self._task.test_script)
        private = Private(
            {TESTS_FOLDER: tests, VERIFIER_LOGS_FOLDER: []}, [REWARD_JSON, REWARD_TEXT]
        )
        timeout = self._task.verifier.timeout or float("inf")
        for _ in range(_TRIES_TO_START):
            result = sandbox.run(self._process, timeout, private)
            if result.timed_out or result.exit_code is not None:
                break
        output = Output(_LOG_CHARS)
        output.feed(result.output)
        log = output.text()
        if result.timed_out:
            return Grade(0.0, "timeout", log, f"ran past its limit of {timeout:g} s")
        try:
            return Grade(read_reward(result.collected), "ok", log)
        except NoRewardError as error:
            return Grade(0.0, "no_reward", log, str(error))
