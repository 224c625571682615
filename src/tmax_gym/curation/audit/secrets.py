"""Keeps what `allow_env` lets a sandbox see out of reports, which are stored and shared."""

import re
from collections.abc import Collection
from dataclasses import replace

from tmax_gym.tasks import variables
from tmax_gym.tasks.findings import Finding

# Such as "1", "true" or a folder. To hide those would garble every finding.
_NO_SECRET = re.compile(r"(?s).{0,5}|(/[a-z0-9_.:-]*)+")
# These may be printed alone: a URL's login, and a line or what lies between quotes.
_LOGIN = re.compile(r"""(?<=://)[^\s/:@]+(?=@)|(?<=:)[^\s/@]+(?=@)""")
_WORD = re.compile(r"""[^\s'"\\]{12,}""")


class Secrets:
    def __init__(self, allowed: Collection[str]) -> None:
        values = variables.visible(allowed)
        parts = (part for v in values.values() for part in _LOGIN.findall(v) + _WORD.findall(v))
        marks = dict.fromkeys(parts, "[hidden]") | {v: f"${{{name}}}" for name, v in values.items()}
        self._marks = {text: mark for text, mark in marks.items() if not _NO_SECRET.fullmatch(text)}
        longest_first = sorted(self._marks, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def hidden(self, text: str) -> str:
        """A value becomes `${NAME}`."""
        return self._pattern.sub(lambda found: self._marks[found[0]], text)

    def hidden_in(self, finding: Finding) -> Finding:
        return replace(
            finding,
            summary=self.hidden(finding.summary),
            commands=list(map(self.hidden, finding.commands)),
            paths=list(map(self.hidden, finding.paths)),
        )
