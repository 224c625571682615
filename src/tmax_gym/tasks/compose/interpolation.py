"""Compose's `$NAME` and `${NAME:-default}`, reading only the host variables that are allowed."""

import os
import re
from collections.abc import Collection, Mapping

from tmax_gym.errors import TaskError
from tmax_gym.tasks.variables import visible

_TOKEN = re.compile(r"\$\$|\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)(:?[-?+]|(?=\}))|\$\{|\}", re.ASCII)
_MAX_CHARS = 1 << 24


class Interpolation:
    """Raises ValueError for bad syntax, and TaskError for a variable that must be allowed."""

    def __init__(self, given: Mapping[str, str], allowed: Collection[str]) -> None:
        self.defaults: Mapping[str, str] = {}  # From the .env file.
        self.host_variables: set[str] = set()  # Each name that was sought on the host.
        self._given, self._allowed = given, allowed
        self._room = _MAX_CHARS

    def expand(self, text: str) -> str:
        expanded = self._expand(text, 0, nested=False, active=True)[0]
        self.spend(len(text))
        return expanded

    def look_up(self, name: str, has_default: bool = False) -> str | None:
        if name in self._given:
            return self._given[name]
        self.host_variables.add(name)
        if name in (values := visible(self._allowed)):
            return values[name]
        if (
            name in os.environ
            and name not in self._allowed
            and not has_default
            and name not in self.defaults
        ):
            raise TaskError(
                f"the task's compose file reads the host's variable {name}, "
                f"so pass allow_env=[{name!r}] to allow that"
            )
        return self.defaults.get(name)

    def _expand(self, text: str, position: int, nested: bool, active: bool) -> tuple[str, int]:
        """Up to the end, or the closing brace if `nested`. Unless `active`, it only skips."""
        parts = []
        while token := _TOKEN.search(text, position):
            parts.append(text[position : token.start()])
            position, (bare, braced, operator) = token.end(), token.groups()
            if token[0] == "}" and nested:
                return "".join(parts), position
            if token[0] == "${":
                raise ValueError(f"bad variable in {text!r:.80}: write $$ for a plain $")
            if not (name := bare or braced):
                parts.append(token[0][0])
                continue
            operator = operator or ""
            value = self.look_up(name, operator.endswith(("-", "+"))) if active else None
            is_set = bool(value) if operator.startswith(":") else value is not None
            if braced:
                uses_word = is_set == operator.endswith("+")
                word, position = self._expand(text, position, True, active and uses_word)
                if active and uses_word and operator.endswith("?"):
                    raise ValueError(f"the variable {name} is required: {word}")
                value = word if uses_word else "" if operator.endswith("+") else value
            self.spend(len(value or ""))
            parts.append(value or "")
        if nested:
            raise ValueError(f"a brace is left open in {text!r:.80}")
        return "".join(parts) + text[position:], len(text)

    def spend(self, count: int) -> None:
        self._room -= count
        if self._room < 0:
            raise ValueError(f"it expands to more than {_MAX_CHARS:,} characters")
