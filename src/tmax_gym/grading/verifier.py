"""Grades a live sandbox."""

import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Literal

from tmax_gym.errors import SandboxError, TaskError
from tmax_gym.grading.reward import REWARD_JSON, REWARD_TEXT, NoRewardError, read_reward
from tmax_gym.host.progress import printable
from tmax_gym.sandbox.protocol import (
    TESTS_FOLDER,
    VERIFIER_LOGS_FOLDER,
    Private,
    Process,
    Result,
    Sandbox,
)
from tmax_gym.tasks.files import read_script_folder
from tmax_gym.tasks.model import Task
from tmax_gym.terminal.output import Output

_LOG_CHARS = 100_000
# Tmax's set-up scripts ignore errors, so a failed download can leave an image without its runner.
_NO_PYTEST = re.compile(r"No module named pytest$|(python3?|pytest): command not found$", re.M)
_PYTEST_RAN = re.compile(r"\d+ (passed|failed|errors?)\b.* in \d")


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
        self._timeout = task.verifier.timeout or float("inf")
        self._works_untouched = False
        read_script_folder(task.test_script)  # Fail now, not after the policy has done its work.

    def grade(self, sandbox: Sandbox) -> Grade:
        """Raises TaskError if the verifier gives no reward, on an untouched sandbox as well.

        If it fails only here, the agent broke it, and that scores 0: an error would let an agent
        turn a failure into an episode that does not count.
        """
        result = self._run(sandbox)
        if not _started(result):
            # Only a sandbox started now can show that the machine is still able to start one.
            self._require_untouched_to_work()
            result = self._run(sandbox)
        grade = self._read(result)
        if grade.status != "ok" and not self._works_untouched:
            self._require_untouched_to_work()
        return grade

    def _require_untouched_to_work(self) -> None:
        with closing(self._start_untouched()) as untouched:
            result = self._run(untouched)
        control = self._read(result)
        if not _started(result):
            raise SandboxError(f"the verifier starts in no sandbox: {printable(control.log)}")
        if control.status != "ok":
            raise TaskError(
                f"the verifier of {self._task.id} {control.problem}, on an untouched sandbox "
                f"too. Its log ends:\n{printable(control.log[-2000:])}"
            )
        self._works_untouched = True

    def _run(self, sandbox: Sandbox) -> Result:
        folders = {
            TESTS_FOLDER: read_script_folder(self._task.test_script),
            VERIFIER_LOGS_FOLDER: [],
        }
        private = Private(folders, collect=[REWARD_JSON, REWARD_TEXT])
        return sandbox.run(self._process, self._timeout, private)

    def _read(self, result: Result) -> Grade:
        output = Output(_LOG_CHARS)
        output.feed(result.output)
        log = output.text()
        if result.timed_out:
            return Grade(0.0, "timeout", log, f"ran past its limit of {self._timeout:g} s")
        try:
            reward = read_reward(result.collected)
        except NoRewardError as error:
            return Grade(0.0, "no_reward", log, str(error))
        if reward == 0 and _NO_PYTEST.search(log) and not _PYTEST_RAN.search(log):
            return Grade(0.0, "no_reward", log, "wrote 0 because pytest is missing")
        return Grade(reward, "ok", log)


def _started(result: Result) -> bool:
    return result.timed_out or result.exit_code is not None
