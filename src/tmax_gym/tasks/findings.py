"""What an audit says of one task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

# The gravest comes first.
Verdict = Literal[
    "answer_leak",
    "weak_verifier",
    "environment_mismatch",
    "nondeterministic",
    "instruction_mismatch",
    "ambiguous",
    "clean",
]
PROVED_LEAK, FINDINGS = "proved_leak", "audit_findings"  # Columns.


@dataclass(frozen=True)
class Finding:
    kind: str
    verdict: Verdict
    summary: str
    commands: Sequence[str] = ()  # Send them to a fresh env, then SUBMIT, to get `reward`.
    reward: float | None = None
    paths: Sequence[str] = ()  # Of a leak: the files of the image that give the answer away.
    options: Mapping[str, Any] = field(default_factory=dict)  # Of `gym.make`, if it needs any.
    model_labelled: bool = False  # A model says so, and nothing that ran has shown it.
    uploaded_solution: bool = False  # The commands need `upload_solution()` before them.
    step: str = "behaviour"  # Of the audit.

    @property
    def is_proved_leak(self) -> bool:
        return self.verdict == "answer_leak" and not self.model_labelled


@dataclass
class Report:
    task_id: str
    verdict: Verdict | None = None
    findings: list[Finding] = field(default_factory=list)
    problem: str = ""  # Why there is no verdict.
    model_labelled: bool = False  # The verdict rests on such findings alone.
    steps: dict[str, Any] = field(default_factory=dict)  # What each step was asked, and has seen.

    @property
    def columns(self) -> dict[str, Any]:
        """For filters."""
        return {
            "verdict": self.verdict,
            PROVED_LEAK: any(finding.is_proved_leak for finding in self.findings),
            "model_labelled": self.model_labelled,
            "finding": sorted({finding.kind for finding in self.findings}),
        }


VERDICT_COLUMNS = frozenset(["audit_verdict", *Report("").columns])
