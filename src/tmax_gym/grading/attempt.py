"""What one run of a verifier has left behind, and what that shows."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from tmax_gym.grading.reward import REWARD_JSON, REWARD_TEXT
from tmax_gym.grading.script import Script
from tmax_gym.grading.symptoms import Symptoms
from tmax_gym.sandbox.protocol import (
    SUPPORT_FOLDER,
    TESTS_FOLDER,
    VERIFIER_LOGS_FOLDER,
    Program,
    Result,
)
from tmax_gym.terminal.output import as_text

# See the folder `inside` for what writes these.
_NOTES, _TESTS, _WRITTEN, _LATER = (
    f"{SUPPORT_FOLDER}/{name}" for name in ("notes", "tests", "written", "later")
)
SCRIPT = f"{TESTS_FOLDER}/test.sh"
COLLECTED = (SCRIPT, REWARD_JSON, REWARD_TEXT, _NOTES, _TESTS, _WRITTEN, _LATER)

_LOG_CHARS = 100_000
_OUTCOMES = {"passed", "failed", "skipped", "error"}
_RUNNER = {"pytest", "python", "python3"}


class Attempt:
    def __init__(self, result: Result, script: Script, replaced: Sequence[Program] = ()) -> None:
        self.result, self.script, self._replaced = result, script, replaced
        self.log = as_text(result.output, _LOG_CHARS)
        self.symptoms = Symptoms(self.log)
        self._notes: dict[str, list[str]] = defaultdict(list)
        for kind, detail in self._rows(_NOTES):
            self._notes[kind].append(detail)

    @cached_property
    def tests(self) -> dict[str, str]:
        return {name: outcome for outcome, name in self._rows(_TESTS) if outcome in _OUTCOMES}

    @property
    def reward_files(self) -> dict[str, bytes]:
        """By path. What the script's shell wrote last stands, if it started nothing afterwards."""
        collected = self.result.collected
        files = {path: collected[path] for path in (REWARD_JSON, REWARD_TEXT) if path in collected}
        is_last_word = collected.get(_LATER) == b"" and not self.script.hands_over
        return files | self.shell_wrote if is_last_word else files

    @cached_property
    def shell_wrote(self) -> dict[str, bytes]:
        header, _, text = self.result.collected.get(_WRITTEN, b"").partition(b"\n")
        name, _, position = header.decode(errors="replace").partition(" ")
        path = f"{VERIFIER_LOGS_FOLDER}/{name}"
        is_whole = path in (REWARD_JSON, REWARD_TEXT) and position == str(len(text))
        return {path: text} if is_whole else {}

    @property
    def was_rewritten(self) -> bool:
        """A shell reads its script as it goes."""
        source = self.script.source
        return bool(source) and self.result.collected.get(SCRIPT, source) != source

    @property
    def is_witnessed(self) -> bool:
        return "session" in self._notes

    @property
    def was_cut_short(self) -> bool:
        return self.is_witnessed and "finished" not in self._notes

    @property
    def has_failures(self) -> bool:
        return "failing" in self._notes

    @property
    def compiled_much(self) -> bool:
        """As where an image lacks bytecode."""
        return "compiled" in self._notes

    @property
    def doubts(self) -> frozenset[str]:
        """Where pytest's account differs from what the witness saw."""
        return frozenset(self._notes.get("forged", ()))

    @property
    def missed_pytest(self) -> bool:
        return self.script.mentions_pytest and not (self.is_witnessed or self.symptoms.pytest_ran)

    @property
    def is_wanting(self) -> bool:
        """The runner, or a module or plug-in that the tests need, is missing or broken."""
        if "wanting" in self._notes or self.is_witnessed:
            return "wanting" in self._notes
        return bool("called" in self._notes or self.symptoms.import_failed or self._runner_fault)

    @property
    def has_withheld(self) -> bool:
        """Whether the agent's own Python might have done otherwise."""
        return bool(self._replaced) or "withheld" in self._notes or "package" in self._notes

    @property
    def interference(self) -> list[str]:
        programs = [program.changed_at for program in self._replaced if not program.reinstalled]
        paths = [*programs, *self.result.blanked, *self._notes.get("withheld", ())]
        found = [f"ignored the change to {path[:300]}" for path in dict.fromkeys(paths)]
        return found + [
            f"ignored a later write to {posixpath.basename(path)}"
            for path, data in self.reward_files.items()
            if data != self.result.collected.get(path)
        ]

    @cached_property
    def failed_download(self) -> str:
        """The line that tells of it, if that is why the tests could not run."""
        symptoms = self.symptoms
        missing = {name.lower().replace("_", "-") for name in symptoms.missing_modules}
        if not self.script.mentions_pytest:
            missing |= symptoms.missing_commands
        is_stuck = self.missed_pytest or not (self.reward_files or self.is_witnessed)
        return symptoms.failed_download if is_stuck or missing & self.script.installed else ""

    @property
    def obstacle(self) -> str:
        """Why the tests never started, if the log or the witness tells."""
        symptoms = self.symptoms
        if self.failed_download:
            return f"a download failed ({self.failed_download})"
        if any(outcome != "error" for outcome in self.tests.values()):
            return ""
        if symptoms.missing_test_file:
            return f"{symptoms.missing_test_file} is missing"
        if self.is_witnessed or symptoms.pytest_ran:
            return self._notes.get("broken", [""])[0]
        if self._runner_fault:
            return self._runner_fault
        if self.missed_pytest and (tools := symptoms.missing_commands & self.script.installed):
            return f"{min(tools)} is missing"
        # A conftest.py may import what the agent was to write.
        return "pytest does not start" * ("called" in self._notes and not symptoms.conftest_failed)

    @property
    def _runner_fault(self) -> str:
        if missing := _RUNNER & (self.symptoms.missing_modules | self.symptoms.missing_commands):
            return f"{'pytest' if self.missed_pytest else min(missing)} is missing"
        if self.missed_pytest and self.symptoms.crash:
            return f"Python does not start ({self.symptoms.crash})"
        return "Python does not start" * (
            "starting" in self._notes and "started" not in self._notes
        )

    def _rows(self, path: str) -> list[tuple[str, str]]:
        lines = self.result.collected.get(path, b"").decode(errors="replace").split("\n")[:-1]
        return [(first, rest) for first, _, rest in (line.partition(" ") for line in lines)]
