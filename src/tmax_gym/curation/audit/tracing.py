"""What a verifier reads, looks for, runs and calls: from a traced run, and from its text."""

import ast
import posixpath
import re
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from string import Template

from tmax_gym.curation.audit.episodes import Player
from tmax_gym.errors import SandboxError
from tmax_gym.tasks.files import File, read_script_folder, write_tree
from tmax_gym.tasks.model import Task

INTERPRETER = re.compile(r"(?:.*/)?(python[\d.]*|bash|sh|dash|node|perl|ruby|php|Rscript|lua)")
ABSOLUTE_PATH = re.compile(r"(?<![\w./:}*)~-])(?!/\w+>)/[\w.@+-]+(?:/[\w.@+-]+)*/?")
_INSIDE = Path(__file__).with_name("inside")
_PREFIXES = {"timeout", "env", "sudo", "nice", "exec", "time", "command"}
_RELATIVE_PATH = re.compile(r"(?=.*[./])(?=.*[A-Za-z])[\w.][\w.@+/-]*")
_BYTECODE = re.compile(r"__pycache__/(\w+)\.[\w.-]+\.pyc.*")
_LARGEST_TEXT = 1 << 20


@dataclass
class Trace:
    """The dicts serve as ordered sets."""

    paths: dict[str, None] = field(default_factory=dict)
    # The first call of each program or script, which is a bare name if it was looked up.
    runs: dict[str, list[str]] = field(default_factory=dict)
    hosts: dict[str, None] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)  # Of its shells.
    workdir: str = ""

    def read_log(self, log: str) -> None:
        """Of a run with the files of `inside`. Anything in the sandbox may have written to it."""
        for line in log.split("\n"):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if line.startswith("+/") or line.startswith("++"):
                    folder, _, command = line.lstrip("+").partition("\t")
                    self.workdir = self.workdir or folder
                    self._add_call(folder, shlex.split(command))
                elif line.startswith("['"):
                    kind, folder, first, *rest = map(str, ast.literal_eval(line))
                    if kind == "run":
                        self._add_call(folder, [first, *rest])
                    elif kind == "host":
                        self.hosts[first] = None
                    else:
                        self._add_path(folder, _BYTECODE.sub(r"\1.py", first))

    def read_text(self, text: str) -> None:
        """For what lies behind a check that has failed, and for a shell's redirections."""
        text = Template(text).safe_substitute(self.variables)
        for path in ABSOLUTE_PATH.findall(text):
            self._add_path("/", path.rstrip("."))
        for word in re.findall(r"""(?:< ?["']?|\(["'])([\w./+-]+)""", text):
            if self.workdir and _RELATIVE_PATH.fullmatch(word):
                self._add_path(self.workdir, word)

    def _add_path(self, folder: str, path: str) -> str:
        path = posixpath.normpath(posixpath.join(folder, path))
        if path.startswith("/") and path.isprintable():
            self.paths[path] = None
        return path

    def _add_call(self, folder: str, words: list[str]) -> None:
        while words and (words[0] in _PREFIXES or re.fullmatch(r"[\d.]+s?|\w+=.*", words[0])):
            name, is_set, value = words.pop(0).partition("=")
            if is_set:
                self.variables[name] = value
        if not words:
            return
        is_script = bool(INTERPRETER.fullmatch(words[0]))
        if is_script and words[0].endswith("sh") and words[1:2] == ["-c"]:
            for command in re.split(r"[|;&\n]+", " ".join(words[2:3])):
                with suppress(ValueError):
                    self._add_call(folder, shlex.split(command))
            return
        script = next((n for n, word in enumerate(words) if n and word[:1] != "-"), 0)
        program = script if is_script and not {"-c", "-m", "-e", "-"} & {*words[:script]} else 0
        call = [
            self._add_path(folder, word)
            if word[:1] == "/" or _RELATIVE_PATH.fullmatch(word) or (n and n == program)
            else word
            for n, word in enumerate(words)
        ]
        call[0] = call[0] if "/" in words[0] else words[0]
        self.runs.setdefault(call[program], call)


def verifier_text(task: Task) -> str:
    """With its data, as far as that is text."""
    files = [] if task.tests_in_image else read_script_folder(task.test_script)
    texts = (file.data for file in files if file.data and b"\0" not in file.data[:4096])
    return b"\n".join(text[:_LARGEST_TEXT] for text in texts).decode(errors="replace")


def traced_log(player: Player, task: Task, commands: Sequence[str]) -> str:
    """Of a copy of the task, whose test.sh runs the real one under our eyes.

    With no commands, the solution runs if there is one.
    """
    if task.tests_in_image:
        return ""
    try:
        with tempfile.TemporaryDirectory(prefix="tmax-gym-audit-") as work:
            copy = _traced_copy(task, Path(work))
            entry = replace(player.entry, folder=str(copy), pack="")
            if commands or not task.solution_script.exists():
                return player.play(commands, entry=entry).raw_log
            _copy_scripts(task.solution_script, copy / "solution")
            return player.solve(entry=entry).raw_log
    except OSError as error:
        raise SandboxError(f"cannot make a copy of {task.id}: {error}") from None


def _traced_copy(task: Task, work: Path) -> Path:
    def left_out(folder: str, names: list[str]) -> set[str]:
        return {"tests", "solution", ".git"} if Path(folder) == task.folder else set()

    copy = shutil.copytree(task.folder, work / "task", symlinks=True, ignore=left_out)
    copy.chmod(0o755)
    _copy_scripts(task.test_script, tests := copy / "tests")
    script = (tests / "test.sh").rename(tests / ".traced.sh")
    if not (text := script.read_bytes()).startswith(b"#!"):
        script.write_bytes(b"#!/bin/bash\n" + text)
    (tests / ".audit").mkdir()
    for name in ("sitecustomize.py", "trace.bash"):
        shutil.copyfile(_INSIDE / name, tests / ".audit" / name)
    shutil.copyfile(_INSIDE / "test.sh", tests / "test.sh")
    return copy


def _copy_scripts(script: Path, target: Path) -> None:
    write_tree([File("", None), *read_script_folder(script)], target)
