"""Finds the commands in what a model has written. Each search takes time in step with the text."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tmax_gym.tasks.solutions import HEREDOC

Message = dict[str, Any]
REASONING_KEYS = "reasoning_content", "reasoning"
_SHELLS = {"bash", "sh", "shell", "mswea_bash_command"}
_FENCE = re.compile(r"( {0,8})(`{3,})[ \t]*+([^`\s]*+)[^`]*")
_FUNCTION = re.compile(r"<function=([^>\n]*)>")
# A command may write XML that has these tags too.
_FUNCTION_END = re.compile(r"</function>\s*+(?=</function>|</?tool_call>|\Z)")
_PARAMETER_END = re.compile(r"</parameter>\s*+(?=</parameter>|<parameter=|\Z)")
_OF_A_MESSAGE = {"role", "content", "tool_calls", *REASONING_KEYS}
_decoder = json.JSONDecoder(strict=False)  # Models put real line ends into strings.


class MalformedReplyError(ValueError):
    """Its message is for the model."""


def tidy(reply: str | Mapping[str, Any] | Any) -> Message:
    """A message that can be sent back. What else a server has put into it may be needed there."""
    if hasattr(reply, "model_dump"):
        reply = reply.model_dump()
    if not isinstance(reply, str | Mapping):
        raise TypeError(f"a reply is a message or a str, not {type(reply).__name__}")
    given = {"content": reply} if isinstance(reply, str) else reply
    if given and not given.keys() & _OF_A_MESSAGE:
        raise TypeError(f"a reply is a message, such as choices[0].message, not {given!r:.80}")
    message = {key: value for key, value in given.items() if value}
    if isinstance(content := message.get("content", ""), list):
        content = "".join(str(p.get("text") or "") for p in content if isinstance(p, Mapping))
    message |= {"role": "assistant", "content": str(content)}
    try:
        text = json.dumps(message, ensure_ascii=False, default=str)
        # Half of a surrogate pair could be neither sent nor exported.
        return dict(json.loads(text.encode(errors="replace")))
    except RecursionError:  # A call's arguments may come parsed. An error would spare it its 0.
        return tidy(message["content"])


def given_reasoning(message: Message) -> str:
    """What a server has set apart from the content."""
    return str(next(filter(None, map(message.get, REASONING_KEYS)), ""))


def split_reasoning(message: Message) -> tuple[str, str]:
    """What it thought, and what it said. A prompt may already have opened the thought."""
    content: str = message["content"]
    if thought := given_reasoning(message):
        return thought, content
    thought, end, rest = content.partition("</think>")
    if end or content.lstrip().startswith("<think>"):
        return thought.lstrip().removeprefix("<think>").strip("\n"), rest.lstrip("\n")
    return "", content


def json_at(text: str, start: int = 0) -> tuple[Any, int]:
    try:
        return _decoder.raw_decode(text, start)
    except RecursionError:
        raise MalformedReplyError("its JSON is nested too deeply") from None
    except ValueError as error:
        raise MalformedReplyError(f"its JSON is not valid: {error}") from None


def written_calls(text: str) -> Iterator[dict[str, Any]]:
    """Tool calls that no server has parsed: in Hermes's JSON, or in Qwen 3.5's tags."""
    end = 0
    while (start := text.find("<tool_call>", end)) >= 0:
        start += len("<tool_call>")
        start += len(head := text[start : start + 64]) - len(head.lstrip())
        if function := _FUNCTION.match(text, start):
            if not (closing := _FUNCTION_END.search(text, start)):
                raise MalformedReplyError("a tool call is not closed by </function></tool_call>")
            end = closing.start()
            _, has_command, rest = text[start:end].partition("<parameter=command>")
            command = _PARAMETER_END.split(rest, 1)[0].removeprefix("\n").removesuffix("\n")
            yield {"name": function[1], "arguments": {"command": command} if has_command else {}}
        else:
            call, end = json_at(text, start)
            yield call if isinstance(call, dict) else {}


def fenced_commands(text: str) -> Iterator[str]:
    """A fence inside a heredoc is text, since that is how a README gets written."""
    lines = text.replace("\r\n", "\n").split("\n")
    last_place = {line.strip(): number for number, line in enumerate(lines)}
    opening: re.Match[str] | None = None
    start, heredoc = 0, ""
    for number, line in enumerate(lines):
        fence = _FENCE.fullmatch(line)
        if not opening:
            opening, start = fence, number + 1
        elif heredoc:
            heredoc = "" if line.strip() == heredoc else heredoc
        elif fence and not fence[3] and len(fence[2]) >= len(opening[2]):
            if opening[3].lower() in _SHELLS:
                yield "\n".join(each.removeprefix(opening[1]) for each in lines[start:number])
            opening = None
        elif len(opening[2]) == 3 and (found := HEREDOC.search(line)):
            heredoc = found["end"] if last_place.get(found["end"], 0) > number else ""
    if opening and opening[3].lower() in _SHELLS:
        raise MalformedReplyError("its code block is not closed")


def fenced(command: str) -> str:
    longest = max(map(len, re.findall("`+", command)), default=0)
    fence = "`" * max(3 + ("<<" in command and longest >= 3), longest + 1)
    return f"{fence}bash\n{command}\n{fence}"
