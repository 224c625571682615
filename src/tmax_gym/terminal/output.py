"""Turns what a terminal received into plain text, in constant memory."""

import codecs
import re

# Escape sequences: control (colours, cursor), string (titles, links), and the short ones.
_ESCAPES = re.compile(
    rb"\x1b(?:\[[0-?]{0,64}[ -/]{0,4}[@-~]|[\]P^_][^\x07\x1b\n]{0,2048}(?:\x07|\x1b\\)"
    rb"|[ -/]{0,4}[0-~])"
)
_CONTROLS = bytes({*range(32), 127} - {*b"\t\n\r"})
_GAP = re.compile(r"\n\[\.\.\. (\d+) characters left out \.\.\.\]\n")
_LONGEST_HELD_LINE = 1 << 16
_LONGEST_ESCAPE = 2100


class Output:
    """Keeps the head and tail, `max_chars` in all, and looks for `marker` as a line anywhere."""

    def __init__(self, max_chars: int, marker: str = "") -> None:
        self.saw_marker = False
        self._max_chars, self._marker = max_chars, marker
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._line = b""  # Held back, because a carriage return may yet overwrite it.
        self._head = self._tail = ""
        self._count = 0
        self._at_line_start = True

    def feed(self, data: bytes) -> None:
        lines, newline, self._line = (self._line + data).rpartition(b"\n")
        if newline:
            self._keep(_clean(lines + newline))
        if len(self._line) > _LONGEST_HELD_LINE:
            self._shorten_line()

    def text(self) -> str:
        """Call once, after the last `feed`."""
        self._keep(_clean(self._line), is_last=True)
        if self._count <= self._max_chars:
            return self._head
        head = self._head[: (self._max_chars + 1) // 2]
        tail = self._tail[len(self._tail) - self._max_chars // 2 :]
        return f"{head}\n[... {self._count - self._max_chars} characters left out ...]\n{tail}"

    def _shorten_line(self) -> None:
        escape = self._line.find(b"\x1b", -_LONGEST_ESCAPE)
        cut = escape if escape >= 0 else len(self._line.rstrip(b"\r"))
        settled, rest = _clean(self._line[:cut]), self._line[cut:][:_LONGEST_ESCAPE]
        if len(settled) > _LONGEST_HELD_LINE // 2:
            self._keep(settled)
            settled = b""
        self._line = settled + rest

    def _keep(self, data: bytes, is_last: bool = False) -> None:
        if not (text := self._decoder.decode(data, is_last)):
            return
        if self._marker and self._marker in text:
            lines = text.split("\n")[0 if self._at_line_start else 1 :]
            self.saw_marker |= self._marker in lines
        self._at_line_start = text.endswith("\n")
        self._count += len(text)
        self._head += text[: self._max_chars - len(self._head)]
        self._tail = (self._tail + text)[-self._max_chars :]


def split_shortened(text: str) -> tuple[str, int, str] | None:
    """The head, the count and the tail, if `Output.text` has left something out."""
    for gap in _GAP.finditer(text, max(0, len(text) // 2 - 40), len(text) // 2 + 40):
        if gap.start() - (len(text) - gap.end()) in (0, 1):
            return text[: gap.start()], int(gap[1]), text[gap.end() :]
    return None


def as_text(data: bytes, max_chars: int = 2000) -> str:
    output = Output(max_chars)
    output.feed(data)
    return output.text()


def _clean(data: bytes) -> bytes:
    data = data.replace(b"\r\n", b"\n")
    if b"\x1b" in data:
        data = _ESCAPES.sub(b"", data)
    data = data.translate(None, _CONTROLS)
    if b"\r" in data:  # A progress bar: keep what was drawn last.
        data = b"\n".join([line.rstrip(b"\r").rpartition(b"\r")[2] for line in data.split(b"\n")])
    return data
