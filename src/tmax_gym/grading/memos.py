"""Keeps what a verifier's Python would compile anew in every sandbox.

One memo holds pytest and the guard for an image, and one the tests and their libraries for a task.
Both are made in a sandbox of their own, which runs nothing but the image's files and ours.
"""

import hashlib
import math
import posixpath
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
DUE_AFTER = {"image.memo": 5, "task.memo": 16}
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
        self._python = ""
        self._found: list[File] = []
        self._missing: dict[str, str] = {}  # The name in the store, by that in the sandbox.

    def files(self, python: str) -> list[File]:
        """Those that there are for the image's Python of that name."""
        self._python = python
        for kind, name in self._names().items():
            if data := derived.read(self._spec.image.key, name):
                self._found.append(File(kind, data))
            else:
                self._missing[kind] = name
        return self._found

    def make_if_due(self, compiled_much: bool) -> None:
        """After the tests, so that they start no later. An agent can only bring this forward."""
        is_due = False
        for kind, name in self._missing.items():
            count = _gradings.keep(hash(name), (_gradings.recall(hash(name)) or 0) + 1)
            is_due |= count >= (2 if compiled_much else DUE_AFTER[kind])
        if not is_due:
            return
        for name in self._missing.values():
            _gradings.keep(hash(name), -math.inf)
        with suppress(TmaxGymError):  # Grading does without, and tells of real faults itself.
            for file in self._make():
                name = self._missing.get(posixpath.basename(file.path), "")
                if name and file.data and len(file.data) <= _MOST_BYTES:
                    derived.write(self._spec.image.key, name, file.data)

    def _names(self) -> dict[str, str]:
        # A task's variables can make a Python run anything, so they are part of the name.
        run = repr((self._spec.image.key, self._python, self._settings))
        digest = hashlib.sha256(_guard_digest() + run.encode())
        of_image = digest.hexdigest()
        for file in self._sources:
            digest.update(f"{file.path!r} {len(file.data or b'')} ".encode() + (file.data or b""))
        return {"image.memo": f"image-{of_image}", "task.memo": f"task-{digest.hexdigest()}"}

    def _make(self) -> Sequence[File]:
        script = f"cd {TESTS_FOLDER}; {shlex.quote(self._python)} -c {shlex.quote(_FILL)}"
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
            script_read, extras = Script.read(tests[:1]), [*self._found, filler]
            attempt = run_tests(
                sandbox, task, self._settings, tests, script_read, True, lambda _: extras
            )
            return sandbox.get(ARTIFACTS_FOLDER) if attempt.result.exit_code == 0 else []


@cache
def _guard_digest() -> bytes:
    """It covers the format of a memo."""
    sources = (path.read_bytes() for path in sorted(INSIDE.glob("*.py")))
    return hashlib.sha256(b"".join(sources)).digest()
