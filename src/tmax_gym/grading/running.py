"""Runs a task's tests once, out of the agent's reach."""

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from tmax_gym.grading.attempt import COLLECTED, SCRIPT, Attempt
from tmax_gym.grading.script import Script, names_in
from tmax_gym.grading.toolbox import GUARD_FOLDER, TOOLS_FOLDER, Toolbox, wanted_names
from tmax_gym.sandbox.protocol import (
    DEFAULT_PATH,
    SUPPORT_FOLDER,
    TESTS_FOLDER,
    VERIFIER_LOGS_FOLDER,
    Private,
    Process,
    Sandbox,
)
from tmax_gym.tasks.files import File
from tmax_gym.tasks.model import Task

_NO_IMAGE = b"[tmax-gym: the image's own files are out of reach, so the sandbox's tools ran]\n"
INSIDE = Path(__file__).parent / "inside"
# Through a shell, as Harbor does it. With -p, that leaves BASH_ENV to the script's shell.
_PLAINLY = f"[[ -x {SCRIPT} ]] || chmod +x {SCRIPT} 2>&- || exec bash {SCRIPT}; {SCRIPT}"
# Every dynamic loader reads this file, and has no switch against it.
_PRELOADS = "/etc/ld.so.preload"
# Without $SHELL, bash asks the name service, which loads whatever library /etc names. The witness
# knows ours by its spelling, and takes it away again.
_ANY_SHELL = "/bin/./bash"


def run_tests(
    sandbox: Sandbox,
    task: Task,
    settings: Process,
    tests: Sequence[File],
    script: Script,
    guarded: bool,
    extras_for: Callable[[str], Sequence[File]],
) -> Attempt:
    """Unless `guarded`, Python and pytest are the sandbox's, and only the witness is ours.

    `extras_for` gives more files for the guard's folder, by the name of the image's Python.
    """
    search_path, named = settings.env.get("PATH", DEFAULT_PATH), names_in(task.instruction)
    programs = sandbox.programs(wanted_names(script, search_path), search_path)
    toolbox = Toolbox(programs, script, named, with_python=guarded)
    extras = extras_for(toolbox.python) if toolbox.python else ()
    shell = [_shell_start(), *toolbox.shell_lines()]
    if own := shlex.quote(settings.env["BASH_ENV"]) if "BASH_ENV" in settings.env else "":
        shell.append(f"[[ ! -f {own} ]] || source {own}")
    switches = {
        "guard": guarded,
        "installs": script.installed,
        "pays": script.pays_from_python,
        "data": script.has_data,
    }
    support = [
        *toolbox.files(),
        *_guard_files(),
        *(replace(file, path=f"python/{file.path}") for file in extras),
        _lines("shell.bash", shell),
        _lines("named", named),
        _lines("installed", script.installed),
        _lines("switches", (name for name, is_on in switches.items() if is_on)),
    ]
    start = toolbox.command(script.interpreter[0]) if script.interpreter else None
    argv = [*start, *script.interpreter[1:], SCRIPT] if start else ["bash", "-pc", _PLAINLY]
    process = replace(settings, argv=argv, env=_variables(settings.env, script, guarded))
    private = Private(
        {TESTS_FOLDER: tests, VERIFIER_LOGS_FOLDER: [], SUPPORT_FOLDER: support},
        collect=COLLECTED,
        blanks=[_PRELOADS] * (Path(_PRELOADS).name not in named),
        sealed=[TOOLS_FOLDER, *[GUARD_FOLDER] * bool(extras)],
    )
    result = sandbox.run(process, task.verifier.timeout or float("inf"), private)
    if result.started and not programs:
        result = replace(result, output=_NO_IMAGE + result.output)
    return Attempt(result, script, toolbox.replaced)


def _variables(given: Mapping[str, str], script: Script, guarded: bool) -> dict[str, str]:
    env = {**given, "BASH_ENV": f"{SUPPORT_FOLDER}/shell.bash"}
    if not script.reads_path:
        env["PATH"] = f"{TOOLS_FOLDER}:{given.get('PATH', DEFAULT_PATH)}"
    if script.mentions_pytest or not guarded:  # For a Python that is not in the toolbox.
        env["PYTHONPATH"] = ":".join(filter(None, (GUARD_FOLDER, given.get("PYTHONPATH"))))
    if "SHELL" not in (*given, *script.words):
        env["SHELL"] = _ANY_SHELL
    return env


def _lines(name: str, lines: Iterable[str]) -> File:
    return File(name, "\n".join(lines).encode(errors="surrogateescape"))


@cache
def _shell_start() -> str:
    return (INSIDE / "shell.bash").read_text()


@cache
def _guard_files() -> list[File]:
    """Its folders are open to all, so that the first Python can leave bytecode for the next."""
    modules = {path.name: path.read_bytes() for path in INSIDE.glob("*.py")}
    del modules["filling.py"]
    return [
        File("empty", b""),
        *(File(f"python/{name}", None, 0o777) for name in ("", "encodings", "tmax_gym_guard")),
        File("python/encodings/__init__.py", modules.pop("first_import.py")),
        *(File(f"python/tmax_gym_guard/{name}", data) for name, data in modules.items()),
    ]
