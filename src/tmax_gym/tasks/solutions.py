"""A task's solution as commands that an agent could have sent."""

import os
import posixpath
import re
from collections.abc import Callable, Sequence

from tmax_gym.tasks.files import File

# Most .bashrc files return at once unless the shell is interactive, as the agent's is.
READS_BASHRC = re.compile(r"(?m)(?:^|[\s;&|({])(?:source|\.) +\S*(?:bashrc|profile)\b")
HEREDOC = re.compile(r"""(?<!<)<<(-?)[ \t]*+(['"\\]?)(?P<end>[A-Za-z_][\w.-]*)""")
AS_AGENTS_SHELL = "#!/usr/bin/env -S bash --norc +H +o history -i"
# -m asks for job control, which the agent's shell has. `set` cannot stand in for -l or -i.
_BASH = re.compile(r"#! ?[\w/]*/(?:env +)?bash(?: +-m| +(-[aefuvx]+))? *")
_FOLDER = re.compile(r"(?<![\w.}/])(?<!\w-)/solution(?![\w.-])")
_SINGLE_QUOTED = re.compile(r"""\\.|"(?:[^"\\]|\\[\s\S])*+"|(?<!\S)#.*|('[^']*+')""")
# What only a file has, and what acts on the agent's own shell even from a subshell.
_NEEDS_A_FILE = re.compile(
    r"(?m)BASH_SOURCE|(?<!\\)\$\{?(?:0|-|PS1)|^[ \t]*+(?:alias|shopt)\b|^return\b"
    r"|\bkill\b.{0,20}\$\$"
)
# What would change or end the agent's own shell, or acts otherwise in an interactive one.
_NEEDS_SUBSHELL = re.compile(
    r"(?m)(?:^|[;&|{()]|\b(?:then|else|do))[ \t]*+(?:set +[-+]|(?:exit|exec|trap|ulimit|wait)\b)"
    r"|\bsetsid\b|:\?"
)


def as_commands(
    files: Sequence[File], max_chars: int, parses: Callable[[str], bool] = lambda _: True
) -> str | None:
    """Of a solution's folder. None if it needs its files, or a program other than bash.

    A script runs up to its first syntax error, but of a subshell with one nothing runs. So that
    is sent only if it `parses`.
    """
    data = next(file.data for file in files if file.path == "solve.sh") or b""
    others = (posixpath.basename(file.path) for file in files if file.path != "solve.sh")
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return None
    first, _, rest = text.partition("\n")
    if first == AS_AGENTS_SHELL:
        text = rest
    elif text.startswith("#!"):
        if not (shebang := _BASH.fullmatch(first)):
            return None
        text = f"set {shebang[1]}\n{rest}" if shebang[1] else rest
    code = own_code(text)
    if code is None or "\0" in text or _FOLDER.search(text) or _NEEDS_A_FILE.search(code):
        return None
    differs_there = first != AS_AGENTS_SHELL and READS_BASHRC.search(code)
    if differs_there or any(os.fsencode(name) in data for name in others):
        return None
    text = text.strip("\n")
    if re.search(r"\b(apt|apt-get|dpkg)\b", text) and "export DEBIAN_FRONTEND=" not in text:
        text = f"export DEBIAN_FRONTEND=noninteractive\n{text}"  # As Harbor's oracle has it.
    if _NEEDS_SUBSHELL.search(code):
        if re.search(r"\bkill\b.{0,20}%", code):  # There it would hit the subshell too.
            return None
        if not parses(text := f"(\n{text}\n)"):
            return None
    return text if len(text) <= max_chars else None


def own_code(script: str) -> str | None:
    """Without the text that it only passes on. None if its end could swallow what follows."""
    code: list[str] = []
    open_ones: list[tuple[str, str, str]] = []
    for line in script.split("\n"):
        if not open_ones:
            code.append(line)
            open_ones = [] if line.lstrip().startswith("#") else HEREDOC.findall(line)
            continue
        strips_tabs, quote, end = open_ones[0]
        if (line.lstrip("\t") if strips_tabs else line) == end:
            del open_ones[0]
        elif not quote:
            code += re.findall(r"(?<!\\)\$\{?(?:0|BASH_SOURCE)", line)
    if open_ones or script.rstrip("\n").endswith("\\"):
        return None
    return _SINGLE_QUOTED.sub(lambda found: "''" if found[1] else found[0], "\n".join(code))
