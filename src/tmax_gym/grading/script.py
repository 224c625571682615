"""What a verifier's own text says about how it works."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass

from tmax_gym.tasks.files import File

_LARGEST_SOURCE = 1 << 20
_MOST_WORDS = 500
_COMMENT = re.compile(r"^[^\S\n]*+#.*", re.MULTILINE)
_WORD = re.compile(r"[\w/][\w./+-]*", re.ASCII)
_INSTALLING = re.compile(r"(?m)^.*\b(install|uvx?|pipx|poetry|pdm|tox|nox|apk add)\b.*")
_OWN_PATH = re.compile(r"(?m)^.*\bPATH=.*")


@dataclass(frozen=True)
class Script:
    source: bytes  # Of test.sh.
    interpreter: Sequence[str]  # The program of its #! line, and that line's argument.
    words: Sequence[str]  # Any of which may be a program that it runs.
    installed: frozenset[str]  # The words of the lines on which it installs something.
    mentions_pytest: bool
    pays_from_python: bool
    has_data: bool  # Files beside its code.
    reads_path: bool  # It looks at $PATH for more than to extend it.
    hands_over: bool  # Its shell may be replaced by another program.
    reward_files: frozenset[str]  # Those that it names.

    @classmethod
    def read(cls, files: Sequence[File]) -> "Script":
        sources = {f.path: f.data for f in files if f.data and len(f.data) <= _LARGEST_SOURCE}
        scripts = (data for path, data in sources.items() if path.endswith((".sh", ".bash")))
        text = b"\n".join(scripts).decode(errors="replace").replace("\\\n", " ")
        text = _COMMENT.sub("", text)
        python = b"\n".join(data for path, data in sources.items() if path.endswith(".py"))
        installs = " ".join(line[0] for line in _INSTALLING.finditer(text))
        everything = text.encode() + python
        return cls(
            source=sources.get("test.sh", b""),
            interpreter=_interpreter(sources.get("test.sh", b"")),
            words=list(dict.fromkeys(_WORD.findall(text)))[:_MOST_WORDS],
            installed=frozenset(_WORD.findall(installs.lower().replace("_", "-"))),
            mentions_pytest=b"pytest" in everything or b"py.test" in everything,
            pays_from_python=bool(re.search(rb"reward\.(txt|json)", python)) or "<<" in text,
            has_data=any(f.data and not f.path.endswith((".sh", ".py")) for f in files),
            reads_path=bool(re.search(r"\bPATH\b", _OWN_PATH.sub("", text))),
            hands_over=bool(re.search(r"\bexec\s+[^\s\d<>&{]", text)),
            reward_files=frozenset(
                name for name in ("reward.txt", "reward.json") if name.encode() in everything
            ),
        )


def names_in(instruction: str) -> set[str]:
    """The programs and files that a task may be about."""
    paths = [word.rstrip("./") for word in _WORD.findall(instruction)]
    return {"/".join(path.split("/")[-parts:]) for path in paths for parts in (1, 2)}


def _interpreter(script: bytes) -> list[str]:
    if not script.startswith(b"#!"):
        return ["bash"]
    words = script.partition(b"\n")[0][2:].decode(errors="replace").strip().split(maxsplit=1)
    return words[1:] if words and posixpath.basename(words[0]) == "env" else words
