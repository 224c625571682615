"""Keeps what a verifier's Python would compile anew in every sandbox.

One memo holds pytest and the guard for an image, and one the tests and their libraries for a task.
Both are made in a sandbox of their own, which runs nothing but the image's files and ours.
"""

import hashlib
import shlex
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache

from tmax_gym.errors import TmaxGymError
from tmax_gym.grading.controls import Memory
from tmax_gym.grading.running import INSIDE, run_tests
from tmax_gym.grading.script import Script
from tmax_gym.images import derived
from tmax_gym.sandbox.protocol import TESTS_FOLDER, Process, SandboxSpec
from tmax_gym.stacks.blueprint import Blueprint
from tmax_gym.tasks.files import File
from tmax_gym.tasks.model import ARTIFACTS_FOLDER, MAIN, Task

# Each is made once the gradings without it have lost about the time that it takes to make.
GRADINGS_WITHOUT = {"image.memo": 4, "task.memo": 16}
_MOST_BYTES = 32 << 20
_SECONDS = 60
_SAMPLE = b"def test_passes(): pass\ndef test_fails(): assert ['a', 1] == ['b', 1]\n"
_FILL = (
    "from tmax_gym_guard.filling import fill; "
    f"fill('{TESTS_FOLDER}/given', '{TESTS_FOLDER}/test_sample.py', '{ARTIFACTS_FOLDER}')"
)

_gradings: Memory[float] = Memory()  # Without each memo. Negative once we have tried to make it.


class Memos:
    """For one run of a verifier."""

    def __init__(
        self, blueprint: Blueprint, task: Task, settings: Process, tests: Sequence[File]
    ) -> None:
        self._backend, self._spec = blueprint.backend, blueprint.parts[MAIN].spec
        self._task, self._settings = task, settings
        self._sources = [file for file in tests if file.data is None or file.path.endswith(".py")]
        self._missing: list[str] = []

    def files(self, python: str) -> list[File]:
        """Those for the image's Python of that name. One that is due is made now."""
        key, names = self._spec.image.key, self._names(python)
        found = {kind: derived.read(key, name) for kind, name in names.items()}
        missing = {kind: name for kind, name in names.items() if found[kind] is None}
        counts = {kind: _gradings.recall(hash(name)) or 0 for kind, name in missing.items()}
        self._missing = list(missing.values())
        if any(count >= GRADINGS_WITHOUT[kind] for kind, count in counts.items()):
            self._add(-float("inf"))
            with suppress(TmaxGymError):  # The grading itself will tell if that is a real fault.
                for file in self._make(python, _as_files(found)):
                    kind = file.path.rpartition("/")[2]
                    if kind in missing and file.data and len(file.data) <= _MOST_BYTES:
                        derived.write(key, missing[kind], file.data)
                        found[kind] = file.data
        return _as_files(found)

    def count(self, compiled_much: bool) -> None:
        """Call after the run. An agent can bring the making forward, and no more than that."""
        self._add(max(GRADINGS_WITHOUT.values()) if compiled_much else 1)

    def _add(self, gradings: float) -> None:
        for key in map(hash, self._missing):
            _gradings.keep(key, (_gradings.recall(key) or 0) + gradings)

    def _names(self, python: str) -> dict[str, str]:
        # A task's variables can make a Python run anything, so they are part of the name.
        run = repr((self._spec.image.key, python, self._settings))
        digest = hashlib.sha256(_guard_digest() + run.encode())
        of_image = digest.hexdigest()
        digest.update(repr(self._sources).encode())
        return {"image.memo": of_image, "task.memo": digest.hexdigest()}

    def _make(self, python: str, known: Sequence[File]) -> Sequence[File]:
        script = f"cd {TESTS_FOLDER}; {shlex.quote(python)} -c {shlex.quote(_FILL)}"
        tests = [
            File("test.sh", script.encode(), 0o755),
            File("test_sample.py", _SAMPLE),
            File("given", None, 0o755),
            *(replace(file, path=f"given/{file.path}") for file in self._sources),
        ]
        verifier = replace(self._task.verifier, timeout=_SECONDS)
        task = replace(self._task, instruction="", verifier=verifier)
        filler = File("tmax_gym_guard/filling.py", (INSIDE / "filling.py").read_bytes())
        idle = replace(self._settings, argv=["bash", "-pc", "read"])
        spec = SandboxSpec(self._spec.image, idle, self._spec.limits)
        with closing(self._backend.start(spec)) as sandbox:
            script_read, extras = Script.read(tests[:1]), [*known, filler]
            attempt = run_tests(
                sandbox, task, self._settings, tests, script_read, True, lambda _: extras
            )
            return sandbox.get(ARTIFACTS_FOLDER) if attempt.result.exit_code == 0 else []


def _as_files(memos: dict[str, bytes | None]) -> list[File]:
    return [File(name, data) for name, data in memos.items() if data]


@cache
def _guard_digest() -> bytes:
    """It covers the format of a memo."""
    sources = (path.read_bytes() for path in sorted(INSIDE.glob("*.py")))
    return hashlib.sha256(b"".join(sources)).digest()
