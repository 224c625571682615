"""The messages of one episode, and the rules for a model's replies."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from tmax_gym.chat import replies
from tmax_gym.chat.replies import MalformedReplyError, Message
from tmax_gym.chat.styles import Style
from tmax_gym.envs.episode import Step, Stop
from tmax_gym.envs.options import MAX_TEXT_CHARS

_FOR_TEMPLATES: set[str] = {"role", "content", "tool_call_id"}


class Conversation:
    def __init__(self, style: Style, instruction: str, max_format_errors: int = 3) -> None:
        self.style, self._max_format_errors = style, max_format_errors
        self.messages = style.prompts.opening(instruction)
        self.malformed: list[int] = []  # The places of those replies. A complaint follows each.
        self._errors_in_a_row = 0

    @property
    def notes(self) -> dict[str, Any]:
        """For a record's `agent_info`. Its lists grow with the conversation."""
        style = self.style
        named = {"style": style.name, "tools": style.tools}
        return named | {"messages": self.messages, "malformed": self.malformed}

    def play(
        self, reply: str | Mapping[str, Any], step: Callable[[str], Step], was_cut: bool = False
    ) -> str:
        """Steps through the reply's actions. Returns what was wrong with it, if anything."""
        message = replies.tidy(reply)
        try:
            if was_cut:
                raise MalformedReplyError("it was cut off, since it was too long")
            message, actions = self._read(message)
        except MalformedReplyError as error:
            self._complain(message, str(error))
            if self._errors_in_a_row > self._max_format_errors:
                step(Stop("format_limit"))
            return str(error)
        self._errors_in_a_row = 0
        self.messages.append(message)
        for index, action in enumerate(actions):
            taken = step(action)
            self.messages.append(self.style.result(message, index, taken.output, taken.info))
            if taken.terminated or taken.truncated:
                break
        return ""

    def _read(self, message: Message) -> tuple[Message, list[str]]:
        kept, actions = self.style.read(message, len(self.messages))
        if max(map(len, actions)) > MAX_TEXT_CHARS:
            raise MalformedReplyError(f"a command has over {MAX_TEXT_CHARS:,} characters")
        return kept, actions

    def _complain(self, message: Message, error: str) -> None:
        # A server refuses a history with a broken call or an empty message. A policy could then
        # turn its 0 into an episode without a reward.
        calls = message.pop("tool_calls", None)
        content = message["content"] + (f"\n{json.dumps(calls)}" if calls else "")
        self.malformed.append(len(self.messages))
        self.messages.append(message | {"content": content if content.strip() else "(nothing)"})
        self.messages.append({"role": "user", "content": self.style.prompts.complaint(error)})
        self._errors_in_a_row += 1


def for_templates(message: Message) -> Message:
    """As Hugging Face's chat templates take it: with arguments as objects, and no other keys."""
    kept = {key: each for key, each in message.items() if key in _FOR_TEMPLATES}
    if thought := replies.given_reasoning(message):
        kept["reasoning_content"] = thought
    for call in message.get("tool_calls", ()):
        function = call["function"] | {"arguments": json.loads(call["function"]["arguments"])}
        kept.setdefault("tool_calls", []).append(
            {"id": call["id"], "type": "function", "function": function}
        )
    return kept
