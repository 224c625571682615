"""A recorded episode, as far as gold needs it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tmax_gym.runs.records import Record
from tmax_gym.tasks.model import SUBMIT_MARKER
from tmax_gym.tasks.solutions import own_code
from tmax_gym.terminal.terminus import parse_action

_SUBMITS = rf"""echo +(["']?){SUBMIT_MARKER}\1"""
_SUBMITS_LAST = rf"(?:(?:;|&&|\A)\s*+|\n[^\S\n]*+){_SUBMITS}\s*\Z"
_AMPERSAND = re.compile(r"(?<![&<>|\\])&(?![&>\w])")


class NoGoldError(Exception):
    """This episode yields none. The message completes "it ..."."""


@dataclass(frozen=True)
class Step:
    action: str
    observation: str = ""
    seconds: float = 0
    failed: bool = False
    timed_out: bool = False
    ends_shell: bool = False
    waiting: bool = False  # A program is still running, and gets the next action.
    keys: Sequence[tuple[str, float]] | None = None  # Of keystroke mode, with their durations.

    @property
    def text(self) -> str:
        return self.action if self.keys is None else "".join(keys for keys, _ in self.keys)

    @property
    def starts_job(self) -> bool:
        return bool(_AMPERSAND.search(own_code(self.text) or self.text))

    def rewritten(self, pattern: str, new: str) -> "Step":
        keys = self.keys and [(re.sub(pattern, new, text), time) for text, time in self.keys]
        return replace(self, action=re.sub(pattern, new, self.action), keys=keys)


@dataclass(frozen=True)
class Episode:
    sample: int
    instruction: str
    mode: str
    steps: Sequence[Step]  # None of them submits.
    was_given_solution: bool
    interference: Sequence[str]

    @classmethod
    def of(cls, record: Record) -> "Episode":
        mode = record.get("reset_info", {}).get("mode", "commands")
        steps = [_step(entry, mode) for entry in record.get("steps", ())]
        if steps and record.get("outcome") == "submitted":
            steps[-1] = steps[-1].rewritten(_SUBMITS_LAST, "")
            steps[-1] = steps[-1].rewritten(_SUBMITS, ":")
            steps = steps if steps[-1].text.strip() else steps[:-1]
        return cls(
            record["sample"],
            record.get("instruction", ""),
            mode,
            steps,
            bool(record.get("uploaded_solution")),
            record.get("final_info", {}).get("interference") or (),
        )

    @property
    def rank(self) -> tuple[object, ...]:
        """The lowest is the most likely to yield gold, and soonest."""
        timeouts = sum(step.timed_out for step in self.steps)
        return self.was_given_solution, timeouts, len(self.steps), self.sample


def _step(entry: Mapping[str, Any], mode: str) -> Step:
    keys = None
    if mode == "keystrokes":
        keys = [(c.keystrokes, c.duration) for c in parse_action(entry["action"]).commands]
    return Step(
        entry["action"].replace("\0", ""),
        entry.get("observation", ""),
        entry.get("seconds") or 0,
        bool(entry.get("exit_code")),
        bool(entry.get("timed_out")),
        bool(entry.get("shell_restarted")),
        bool(entry.get("waiting")),
        keys,
    )
