"""pyte, with what full-screen programs need and it lacks."""

import copy
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pyte
from pyte.screens import Margins

from tmax_gym.sandbox.protocol import TERMINAL_COLUMNS, TERMINAL_ROWS

ALTERNATE_MODES = {47, 1047, 1049}
_APPLICATION_ARROWS = 1
# Also as pyte keeps them. For reverse video it would rewrite every cell, which takes milliseconds.
_NARROW, _REVERSE = {3, 3 << 5}, {5, 5 << 5}
_LONGEST_CELL = 8
# Queries whose answer never changes, answered as by tmux.
FIXED_ANSWERS = {
    "\x1b[c": "\x1b[?1;2c",
    "\x1b[0c": "\x1b[?1;2c",
    "\x1b[>c": "\x1b[>84;0;0c",
    "\x1b[>0c": "\x1b[>84;0;0c",
    "\x1b[18t": f"\x1b[8;{TERMINAL_ROWS};{TERMINAL_COLUMNS}t",
}
# Control sequences, strings (titles, links), short ones, and single control characters.
_SEQUENCE = re.compile(
    r"(\x1b(?:\[[0-?]{0,64}[ -/]{0,4}[@-~]|[\]P^_k][^\x07\x1b\n]{0,4096}(?:\x07|\x1b\\)"
    r"|[ -/]{0,4}[0-~])?|[\x00-\x07\x0e-\x1f\x7f-\x9f])"
)
# pyte would print parts of the others, or take them for something else.
_UNDERSTOOD = re.compile(r"\x1b(?:\[(?:[\d;]*[@-lnrsu]|\?[\d;]*[hlJK])|[78cDHM])")
_SYNONYMS = {"\x1bE": "\r\x1bD", "\x1b[s": "\x1b7", "\x1b[u": "\x1b8"}


class Emulator(pyte.Screen):
    """Keeps text only: no colours."""

    def __init__(self, answer: Callable[[str], None]) -> None:
        self._answer, self._last_drawn = answer, " "
        self._primary: tuple[Any, Any] | None = None  # Its lines and cursor, while it is hidden.
        super().__init__(TERMINAL_COLUMNS, TERMINAL_ROWS)
        self._parser = _Parser(self)

    @property
    def application_arrows(self) -> bool:
        return _APPLICATION_ARROWS << 5 in self.mode  # How pyte keeps private modes.

    def feed(self, text: str) -> None:
        """`text` must not end inside an escape sequence."""
        for index, part in enumerate(_SEQUENCE.split(text)):
            if part in FIXED_ANSWERS:
                self._answer(FIXED_ANSWERS[part])
            elif index % 2 == 0 or part in _SYNONYMS or _UNDERSTOOD.fullmatch(part):
                # pyte raises on parameters that it does not expect.
                with suppress(TypeError, AssertionError, UnboundLocalError):
                    self._parser.feed(_SYNONYMS.get(part, part))

    def rows(self) -> list[str]:
        """Not `display`, which raises on half of a wide character."""
        lines = (self.buffer[y] for y in range(self.lines))
        widths = ((line, min(max(line, default=-1) + 1, self.columns)) for line in lines)
        return ["".join(line[x].data for x in range(width)).rstrip(" ") for line, width in widths]

    def write_process_input(self, data: str) -> None:
        self._answer(data)

    def reset(self) -> None:
        self._primary = None
        super().reset()

    def draw(self, data: str) -> None:
        # pyte drops all that follows a joiner, and piles up accents without end.
        for part in [data] if data.isascii() else data:
            if (width := pyte.screens.wcwidth(part[-1])) > 0:
                self._last_drawn = part[-1]
                super().draw(part)
            elif width == 0 and self.cursor.x:
                line, x = self.buffer[self.cursor.y], self.cursor.x - 1
                line[x] = line[x]._replace(data=(line[x].data + part)[:_LONGEST_CELL])

    def set_mode(self, *modes: int, **kwargs: Any) -> None:
        if kwargs.get("private") and ALTERNATE_MODES & set(modes) and not self._primary:
            self._primary = dict(self.buffer), copy.copy(self.cursor)
            self.buffer.clear()
        super().set_mode(*(mode for mode in modes if mode not in _NARROW | _REVERSE), **kwargs)

    def reset_mode(self, *modes: int, **kwargs: Any) -> None:
        if kwargs.get("private") and ALTERNATE_MODES & set(modes) and self._primary:
            (lines, self.cursor), self._primary = self._primary, None
            self.buffer.clear()
            self.buffer.update(lines)
        super().reset_mode(*(mode for mode in modes if mode not in _REVERSE), **kwargs)

    def save_cursor(self) -> None:
        self.savepoints.clear()  # A terminal has one, and can go back to it many times.
        super().save_cursor()

    def restore_cursor(self) -> None:
        super().restore_cursor()
        self.save_cursor()

    def set_margins(self, top: int | None = None, bottom: int | None = None) -> None:
        super().set_margins(top or 1, bottom or self.lines)

    def erase_in_display(self, how: int = 0, *args: Any, **kwargs: Any) -> None:
        if how != 3:  # That is only the lines which have scrolled away.
            super().erase_in_display(how)

    def delete_lines(self, count: int | None = None) -> None:
        # pyte moves up only the lines that it has stored.
        self.buffer.update({y: self.buffer[y] for y in range(self.lines)})
        super().delete_lines(count)

    def scroll_up(self, count: int = 0) -> None:
        self._at_top(self.delete_lines, count)

    def scroll_down(self, count: int = 0) -> None:
        self._at_top(self.insert_lines, count)

    def repeat(self, count: int = 0) -> None:
        self.draw(self._last_drawn * min(count or 1, self.columns))

    def _at_top(self, change: Callable[[int], None], count: int) -> None:
        cursor = copy.copy(self.cursor)
        self.cursor.y = (self.margins or Margins(0, 0)).top
        change(count)
        self.cursor = cursor


class _Parser(pyte.Stream):
    csi = pyte.Stream.csi | {
        "S": "scroll_up",
        "T": "scroll_down",
        "b": "repeat",
        "`": "cursor_to_column",
    }
