"""The agent that lets a language model play."""

from collections.abc import Mapping
from dataclasses import asdict
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from tmax_gym.chat.conversation import Conversation
from tmax_gym.chat.ledger import Ledger
from tmax_gym.chat.prompts import PromptSource
from tmax_gym.chat.styles import make_style
from tmax_gym.envs.episode import Stop
from tmax_gym.envs.options import require_counts
from tmax_gym.errors import ModelError
from tmax_gym.rollout.endpoint import Completion, ContextFullError, Endpoint, UnparsedReplyError

if TYPE_CHECKING:
    from tmax_gym.rollout.agents import Session

_OF_A_CALL = "prompt_tokens", "completion_tokens", "seconds", "finish_reason"


class ModelAgent:
    """docs/models.md describes it. It reads its key and prompts here, and then travels."""

    def __init__(
        self,
        model: str,
        base_url: str = "",
        *,
        api_key: str = "",
        style: str = "tool",
        prompts: PromptSource = None,
        sampling: Mapping[str, Any] = {},
        max_format_errors: int = 3,
        max_context_tokens: int | None = None,
        token_ids: bool = True,
        timeout: float = Endpoint.timeout,
        retries: int = Endpoint.retries,
    ) -> None:
        require_counts(0, max_format_errors=max_format_errors)
        require_counts(1, max_context_tokens=max_context_tokens)
        if not isinstance(sampling, Mapping):
            raise ValueError(f'sampling is like {{"temperature": 0.7}}, not {sampling!r:.80}')
        self.endpoint = Endpoint(model, base_url, api_key, dict(sampling), timeout, retries)
        self.style = make_style(style, prompts)
        self._max_format_errors, self._max_context_tokens = max_format_errors, max_context_tokens
        self._token_ids = token_ids

    @property
    def env_options(self) -> dict[str, Any]:
        return {"keystrokes": self.style.keystrokes}

    @property
    def settings(self) -> dict[str, Any]:
        """What decides its play. A server may move, and get a new key, in the middle of a run."""
        return {
            "model": self.endpoint.model,
            "sampling": self.endpoint.sampling,
            "style": self.style.name,
            "prompts": asdict(self.style.prompts),
            "max_format_errors": self._max_format_errors,
            "max_context_tokens": self._max_context_tokens,
        }

    def __call__(self, session: "Session") -> None:
        conversation = Conversation(self.style, session.instruction, self._max_format_errors)
        calls: list[dict[str, Any]] = []
        ledger, notes = Ledger(), session.notes
        notes |= {"model": self.endpoint.model, "sampling": self.endpoint.sampling}
        notes |= {"calls": calls, "tokens": ledger.turns, **conversation.notes}
        while not session.done:
            if isinstance(reply := self._ask(conversation, session.sample, calls), Stop):
                session.step(reply)
                break
            calls.append({name: getattr(reply, name) for name in _OF_A_CALL})
            if reply.prompt_ids is None or reply.sampled_ids is None:
                notes["tokens"] = None
            else:
                ledger.add(reply.prompt_ids, reply.sampled_ids, reply.logprobs)
            conversation.play(reply.message, session.step, reply.finish_reason == "length")

    def _ask(
        self, conversation: Conversation, sample: int, calls: list[dict[str, Any]]
    ) -> Completion | Stop:
        used = sum(calls[-1][name] or 0 for name in _OF_A_CALL[:2]) if calls else 0
        if self._max_context_tokens and used >= self._max_context_tokens:
            return Stop("context_limit")
        try:
            return self.endpoint.complete(
                conversation.messages, self.style.tools, sample=sample, with_ids=self._token_ids
            )
        except UnparsedReplyError:
            if not calls:
                raise
            # The control: a server that has broken down fails on what it has answered before, too.
            first = takewhile(lambda each: each["role"] != "assistant", conversation.messages)
            self.endpoint.complete(list(first), self.style.tools, sample=sample)
            return Stop("format_limit")
        except ContextFullError as error:
            if calls:
                return Stop("context_limit")
            # The model has done nothing yet, so a 0 would not be its own.
            raise ModelError(f"the first prompt does not fit: {error}") from None
