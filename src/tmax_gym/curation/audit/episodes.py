"""Plays the episodes of one task's audit on the pool."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tmax_gym.curation.audit.secrets import Secrets
from tmax_gym.errors import ModelError, SandboxError, TaskError
from tmax_gym.rollout import peaks
from tmax_gym.rollout.agents import AgentSpec, Replay, Session
from tmax_gym.runs.records import Record
from tmax_gym.tasks.entries import Entry
from tmax_gym.tasks.findings import Finding, Verdict
from tmax_gym.tasks.model import SUBMIT

if TYPE_CHECKING:
    from tmax_gym.rollout.pool import Pool

_LONGEST_SOLUTION = 3600  # Seconds, for a task that sets no limit itself.
_sending = threading.Lock()  # An agent is pickled under a setting that is the whole process's.


def solve_then(session: Session, commands: Sequence[str]) -> None:
    Replay([session.solution(), *commands])(session)


@dataclass(frozen=True)
class Played:
    record: Record
    options: Mapping[str, Any]  # Those that the audit has added to the user's.
    secrets: Secrets

    @property
    def reward(self) -> float | None:
        """None for a fault of the task."""
        reward: float | None = self.record["reward"]
        return reward

    @property
    def passed(self) -> bool:
        return (self.reward or 0) >= 1

    @property
    def commands(self) -> list[str]:
        actions = [step["action"] for step in self.record["steps"]]
        return actions[:-1] if actions[-1:] == [SUBMIT] else actions

    @property
    def tests(self) -> dict[str, bool]:
        """Whether each has passed."""
        ran = self.record["final_info"].get("tests", ())
        return {test["name"]: test["outcome"] == "passed" for test in ran}

    @property
    def log(self) -> str:
        """Secrets are hidden before anything quotes it, and perhaps cuts one in half."""
        return self.secrets.hidden(self.raw_log)

    @property
    def raw_log(self) -> str:
        return str(self.record["final_info"].get("verifier_log", self.record["error"]))

    def output(self, step: int) -> str:
        return "".join(each["observation"] for each in self.record["steps"][step:][:1])

    def finding(self, kind: str, verdict: Verdict, summary: str, **more: Any) -> Finding:
        """That this episode shows."""
        shown = self.commands, self.reward
        uploaded = self.record["uploaded_solution"]
        return Finding(
            kind, verdict, summary, *shown, options=self.options, uploaded_solution=uploaded, **more
        )


class Player:
    """Its methods raise SandboxError and ModelError. A fault of the task is in what they return."""

    def __init__(
        self, pool: "Pool", entry: Entry, options: Mapping[str, Any], stop: threading.Event
    ) -> None:
        self._pool, self.entry, self.options, self._stop = pool, entry, options, stop
        self.secrets = Secrets(options.get("allow_env", ()))
        self.usual: dict[str, Any] = {}  # Added to the options of each episode.
        self.episodes = 0
        self.peaks: peaks.Peaks | None = None

    def play(
        self, commands: Sequence[str] = (), *, entry: Entry | None = None, **options: Any
    ) -> Played:
        return self.run(AgentSpec.of(Replay(list(commands))), 1, entry, **options)[0]

    def solve(
        self, then: Sequence[str] = (), *, entry: Entry | None = None, **options: Any
    ) -> Played:
        agent = AgentSpec.of(solve_then, {"commands": list(then)})
        return self.run(agent, 1, entry, command_timeout=_LONGEST_SOLUTION, **options)[0]

    def ask(self, command: str, after_solution: bool = False) -> str:
        """What it prints in a fresh sandbox, which is not graded."""
        options: dict[str, Any] = {"grade_unsubmitted": False, "max_output_chars": 1_000_000}
        if after_solution:
            played = self.solve([command], max_steps=2, **options)
        elif (played := self.play([command], max_steps=1, **options)).reward is None:
            raise TaskError(played.log)
        if any(step.get("timed_out") for step in played.record["steps"][after_solution:]):
            raise SandboxError("looking at the image has timed out")  # Half a look hides leaks.
        return played.output(after_solution)

    def run(
        self, agent: AgentSpec, samples: int, entry: Entry | None = None, **options: Any
    ) -> list[Played]:
        if self._stop.is_set():
            raise SandboxError("the audit was stopped")
        options, entry = self.usual | options, entry or self.entry
        # The pool sizes a source's episodes by their peaks so far, and ours do next to nothing.
        entry = replace(entry, task_set=f"audit of {entry.task_set}")
        all_options = {"benchmark_mode": False, **self.options, **options}
        with _sending:
            stream = self._pool.run([entry], agent, samples, **all_options)
        records = sorted(stream, key=lambda record: record["sample"])
        self.episodes += samples
        for record in records:
            if record["outcome"] == "model_error":
                raise ModelError(record["error"])
            if record["outcome"] in ("sandbox_error", "agent_error"):
                raise SandboxError(record["error"])
            if record["reward"] is not None:
                self.peaks = peaks.merged(self.peaks, record)
        added = {name: value for name, value in options.items() if value != self.options.get(name)}
        return [Played(record, added, self.secrets) for record in records]
