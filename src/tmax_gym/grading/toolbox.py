"""Makes a verifier run the image's programs, whatever the agent has put in their place.

Each gets a small script, or a link, in a private folder that leads the search path. Nothing is
laid over the sandbox's files, so the tests see those as the agent left them.
"""

import posixpath
import re
import shlex
from collections.abc import Sequence

from tmax_gym.grading.script import Script
from tmax_gym.sandbox.protocol import IMAGE_FOLDER, SUPPORT_FOLDER, TESTS_FOLDER, Program
from tmax_gym.tasks.files import File

TOOLS_FOLDER = f"{SUPPORT_FOLDER}/bin"
GUARD_FOLDER = f"{SUPPORT_FOLDER}/python"
_GUARDABLE_PYTHON = re.compile(r"python3\.([7-9]|1[0-5])[a-z]*")
# A #! line has room for one argument, and the kernel adds the script's own path as the next. So
# this script's path is also the library path of the loader that it names: `lib`, then /sys.
_LAUNCHER = "lib:/sys"
_WITH_GUARD = f"PYTHONPATH={GUARD_FOLDER}${{PYTHONPATH:+:$PYTHONPATH}}"
# These look for nothing beside their own path. A link will do, and that saves starting a bash.
_SELF_CONTAINED = {
    *("cat", "chmod", "cp", "cut", "date", "echo", "grep", "head", "ls", "mkdir", "mv", "printf"),
    *("rm", "sleep", "tail", "tee", "test", "touch", "tr", "true", "wc"),
}


def wanted_names(script: Script, search_path: str) -> list[str]:
    folders = {"", *search_path.split(":")}

    def may_be_tool(word: str) -> bool:
        return posixpath.dirname(word) in folders or (word[0] == "/" and _is_python(word))

    return list(
        dict.fromkeys(["bash", *script.interpreter[:1], *filter(may_be_tool, script.words)])
    )


class Toolbox:
    def __init__(
        self, programs: Sequence[Program], script: Script, named: set[str], with_python: bool
    ) -> None:
        """`named` is what the task may be about. Without `with_python`, Python is the agent's."""
        self._script, self._named, self._with_python = script, named, with_python
        self._bash = next((p for p in programs if p.name == "bash" and not p.interpreter), None)
        self._tools = {p.name: p for p in programs if self._bash and self._is_protected(p)}

    @property
    def replaced(self) -> list[Program]:
        """Those that the agent has removed, replaced or shadowed."""
        return [program for program in self._tools.values() if program.changed_at]

    @property
    def python(self) -> str:
        """The name of the first guarded Python that the script runs, if there is one."""
        programs = (tool.interpreter or tool for tool in self._tools.values())
        return next((program.name for program in programs if _is_guardable(program)), "")

    def command(self, name: str) -> list[str] | None:
        """How to start one of them from outside."""
        if not (program := self._tools.get(name)):
            return None
        return _with_own_libraries(program) if _is_bash(program) else [_place(name)]

    def files(self) -> list[File]:
        """For SUPPORT_FOLDER."""
        files = [File("bin", None, 0o755)]
        if not (bash := self._bash):
            return files
        first_line = f"#!{IMAGE_FOLDER}{bash.file}"
        if bash.loader:
            launcher = f"#!{IMAGE_FOLDER}{bash.loader} --library-path\n"
            files += [
                File("lib", None, link=IMAGE_FOLDER + posixpath.dirname(bash.loader)),
                File(posixpath.dirname(_LAUNCHER), None, 0o755),
                File(_LAUNCHER, launcher.encode(), 0o755),
            ]
            first_line = f"#!{SUPPORT_FOLDER}/{_LAUNCHER} {IMAGE_FOLDER}{bash.file}"
        for name, program in self._tools.items():
            path = _place(name).removeprefix(f"{SUPPORT_FOLDER}/")
            if name in _SELF_CONTAINED and not program.interpreter:
                files.append(File(path, None, link=IMAGE_FOLDER + program.file))
            else:
                text = f"{first_line}\n{_shim(program)}\n".encode(errors="surrogateescape")
                files.append(File(path, text, 0o755))
        return files

    def shell_lines(self) -> list[str]:
        """For the verifier's own bash: what a search path cannot do."""
        lines = []
        for name in self._tools:
            if "/" in name:
                lines.append(f'{name}() {{ {_place(name)} "$@"; }}')
            elif self._script.reads_path:
                lines.append(f"hash -p {_place(name)} {name}")
        return lines

    def _is_protected(self, program: Program) -> bool:
        runs_on = program.interpreter or program
        if _is_python(runs_on.name) or _is_python(runs_on.file):
            if not (self._with_python and _is_python(runs_on.file)):
                return False
            if program is runs_on:
                return True
        elif program.interpreter:
            return False  # Such a script is more often the task's subject than the verifier's tool.
        elif _is_bash(program) or program.name in self._script.interpreter:
            return True
        if self._script.installed and not (program.changed_at or runs_on.changed_at):
            return False  # The verifier may install a newer one.
        name = posixpath.basename(program.name)
        # With pytest, the checks are in the tests, and the system's programs only start those.
        only_starts = name == "pytest" or posixpath.dirname(program.path) in ("/bin", "/usr/bin")
        return name not in self._named or (only_starts and self._script.mentions_pytest)


def _shim(program: Program) -> str:
    if program.interpreter:
        return f'{_start(program.interpreter)} {shlex.quote(IMAGE_FOLDER + program.file)} "$@"'
    exceptions = _python_exceptions(program) if _is_guardable(program) else ""
    return f'{exceptions}{_start(program)} "$@"'


def _python_exceptions(python: Program) -> str:
    """The calls for which the sandbox's own file is started."""
    name, in_place = shlex.quote(python.name), f'exec {shlex.quote(python.path)} "$@"'
    cases = [
        f'-V | --version) PATH=${{PATH#*{TOOLS_FOLDER}:}} exec {name} "$@"',
        # The guard does not load, so the image's Python would miss the sandbox's packages.
        f'-[IE]*) [[ " $* " == *" pytest "* ]] || {in_place}',
        f"-* | {TESTS_FOLDER}/*)",
    ]
    if not python.changed_at:  # A script of the sandbox's may be looked for by its command line.
        cases.append(f"?*) [[ $PWD/$1 -ef {TESTS_FOLDER}/$1 ]] || {_WITH_GUARD} {in_place}")
    return f"case $1 in {' ;; '.join(cases)} ;; esac\n"


def _start(program: Program) -> str:
    path = shlex.quote(program.path)
    *loader, file = map(shlex.quote, _with_own_libraries(program))
    if not (_is_guardable(program) or _is_bash(program)):
        return f"exec -a {path} {file}"  # Many programs must find themselves in /proc.
    if loader:
        loader[-1] = "${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}" + loader[-1]
    guard = f"TMAX_GYM_PYTHON={path} {_WITH_GUARD} "
    return f"{guard * _is_guardable(program)}exec {' '.join(loader)} {file}"


def _with_own_libraries(program: Program) -> list[str]:
    file = IMAGE_FOLDER + program.file
    if not program.loader:
        return [file]
    loader = IMAGE_FOLDER + program.loader
    folders = [f"{posixpath.dirname(posixpath.dirname(file))}/lib", posixpath.dirname(loader)]
    if folders[1].startswith(f"{folders[0]}/"):  # As the loader has it: /usr/lib/ARCH, /usr/lib.
        folders.reverse()
    return [loader, "--library-path", ":".join(folders), file]


def _is_bash(program: Program) -> bool:
    return posixpath.basename(program.name) == "bash" and not program.interpreter


def _place(name: str) -> str:
    return f"{TOOLS_FOLDER}/{name.replace('/', '%')}"


def _is_python(path: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*[a-z]?", posixpath.basename(path)))


def _is_guardable(program: Program) -> bool:
    return bool(_GUARDABLE_PYTHON.fullmatch(posixpath.basename(program.file)))
