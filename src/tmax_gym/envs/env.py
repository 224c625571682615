"""The Gymnasium env."""

import json
import shlex
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import gymnasium as gym
from gymnasium.error import ResetNeeded

from tmax_gym.envs.episode import Episode
from tmax_gym.envs.options import MAX_TEXT_CHARS, parse_options
from tmax_gym.envs.spaces import AnyText
from tmax_gym.envs.stage import Around, Stage, TaskReference, load
from tmax_gym.envs.transcript import Transcript
from tmax_gym.sandbox.protocol import Change, Process
from tmax_gym.tasks import variables
from tmax_gym.tasks.files import File, read_script_folder
from tmax_gym.tasks.model import Task
from tmax_gym.tasks.solutions import as_commands

_SOLUTION_FOLDER = "/solution"
_parsed: set[int] = set()  # The hashes of solutions, so that each costs a process only once.


def check_action(action: object) -> None:
    if not isinstance(action, str):
        raise TypeError(f"an action is a shell command as a str, not {type(action).__name__}")
    if len(action) > MAX_TEXT_CHARS:
        raise ValueError(f"an action has at most {MAX_TEXT_CHARS:,} characters")


class BaseEnv(gym.Env[str, str]):
    """An action is a shell command, and the observation is what it printed.

    `reset` and `step` raise TaskError or SandboxError for a fault that is not the agent's. The
    episode is then over, without a reward, and `reset` starts another.
    """

    metadata: dict[str, Any] = {"render_modes": ["ansi", "human"], "render_fps": 4}  # noqa: RUF012
    task: Task  # That of the latest episode.

    def __init__(self, render_mode: str | None, options: dict[str, Any]) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise ValueError(f'render_mode must be "ansi", "human" or None, not {render_mode!r}')
        self.render_mode = render_mode
        self.options = parse_options(options)
        self.observation_space = AnyText(MAX_TEXT_CHARS)
        self.action_space = AnyText(MAX_TEXT_CHARS)
        self._episode: Episode | None = None
        self._transcript = Transcript(render_mode)

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        check_action(action)
        episode = self._running_episode()
        try:
            step = episode.step(action)
        except BaseException:
            # Ctrl-C must leave nothing running, and what spoilt this sandbox may spoil the next.
            self.close()
            raise
        if step.terminated:
            self._end_episode()
        self._transcript.add(action, step)
        return step.output, step.reward, step.terminated, step.truncated, step.info

    def solution(self) -> str:
        """The action that solves the task: its solution's own commands, where those suffice."""
        files = read_script_folder(self.task.solution_script)
        may_send = self.options.mode == "commands" and not self.task.solution.env
        commands = as_commands(files, MAX_TEXT_CHARS, self._parses) if may_send else None
        return self.upload_solution(files) if commands is None else commands

    def upload_solution(self, files: Sequence[File] = ()) -> str:
        """Copy the task's solution, or those files, in. Returns the action that runs solve.sh."""
        files = files or read_script_folder(self.task.solution_script)
        env = {"DEBIAN_FRONTEND": "noninteractive"}  # As Harbor's oracle has it.
        env |= variables.resolve(self.task.solution.env, self.options.allow_env)
        (episode := self._running_episode()).has_solution = True
        episode.sandbox.put(_SOLUTION_FOLDER, files)
        assignments = [f"{name}={value}" for name, value in env.items()]
        command = shlex.join(["env", *assignments, "bash", "-c", f"{_SOLUTION_FOLDER}/solve.sh"])
        if self.options.keystrokes:
            return json.dumps({"keystrokes": f"{command}\n", "duration": 60})
        return command

    def changes(self, max_bytes: int) -> Sequence[Change] | None:
        """See `Sandbox.changes`. Those of the main service, so far."""
        return self._running_episode().sandbox.changes(max_bytes)

    def render(self) -> Any:
        """With "ansi", the episode's transcript. With "human", it is printed as it grows."""
        return self._transcript.text() if self.render_mode == "ansi" else None

    def close(self) -> None:
        self._end_episode()

    def _begin(
        self, stage: Stage, again: bool, around_grading: Around = nullcontext
    ) -> tuple[str, dict[str, Any]]:
        try:
            self._episode, instruction, info = stage.begin(again, around_grading)
        except BaseException:
            self.close()  # Prepare anew next time: the image may be gone.
            raise
        self.task = stage.task()
        self._transcript.begin(instruction)
        return instruction, info

    def _parses(self, commands: str) -> bool:
        check, key = Process(["bash", "-nc", commands]), hash(commands)
        if key not in _parsed and self._running_episode().sandbox.run(check, 30).exit_code == 0:
            _parsed.add(key)
        return key in _parsed

    def _running_episode(self) -> Episode:
        if self._episode is None:
            raise ResetNeeded("no episode is running: call reset() first")
        return self._episode

    def _end_episode(self) -> None:
        if episode := self._episode:
            self._episode = None
            episode.close()


class TerminalEnv(BaseEnv):
    """The same task at each reset."""

    def __init__(self, task: TaskReference, render_mode: str | None = None, **options: Any) -> None:
        super().__init__(render_mode, options)
        self.task = load(task, self.options)
        self._stage: Stage | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        if options:
            raise ValueError(f"reset takes no options, but got {', '.join(options)}")
        self._end_episode()
        task = self.task
        self._stage = self._stage or Stage(lambda: task, self.options)
        return self._begin(self._stage, again=True)

    def close(self) -> None:
        super().close()
        if stage := self._stage:
            self._stage = None
            stage.close()
