"""A language model behind an OpenAI-compatible server."""

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from tmax_gym.chat.replies import Message
from tmax_gym.envs.options import require_counts
from tmax_gym.errors import ModelError
from tmax_gym.rollout import outages

if TYPE_CHECKING:
    from openai import OpenAI

_OURS_TO_SET = {"model", "messages", "tools", "stream", "n"}
_OF_THE_CLIENT = {"api_key", "extra_body", "extra_headers"}  # They would be ignored, and recorded.
_FOR_IDS = {"return_token_ids": True, "logprobs": True}  # As vLLM and SGLang take it.
_REFUSALS = 400, 403, 422
# The words of OpenAI, vLLM, SGLang, llama.cpp, TGI, Anthropic and Gemini.
_FULL = re.compile(
    r"(?i)context[ _](length|window|size|limit)|maximum (model|allowed) length|prompt is too long"
    r"|`inputs` tokens|exceeds the maximum number of tokens|max_tokens must be at least 1"
)
# Those of Ollama, llama.cpp (two), vLLM with gpt-oss, and Groq, for a reply that they cannot parse.
_UNPARSED = re.compile(
    r"error parsing tool call|Failed to parse input at pos|output that does not match the expected"
    r"|unexpected tokens remaining in message header|tool_use_failed"
)
_CAUSE_CHARS = 500  # Further on, a refusal may quote the conversation.
# Such as while a trainer swaps the weights. The last is DeepSeek's.
_BROKEN_OFF = "abort", "error", "insufficient_system_resource"
_takes_ids: dict[tuple[str, str], bool] = {}  # By URL and model. The first answer stands.


class ContextFullError(ModelError):
    """The messages, and the room that is asked for a reply, do not fit the model."""


class UnparsedReplyError(ModelError):
    """The server says that it cannot parse what the model wrote. Either of them may be at fault."""


@dataclass(frozen=True)
class Completion:
    message: Message
    finish_reason: str
    seconds: float  # With the tries that failed.
    prompt_tokens: int | None
    completion_tokens: int | None
    prompt_ids: list[int] | None  # These three only as the server gave them.
    sampled_ids: list[int] | None
    logprobs: list[float] | None


@dataclass(frozen=True)
class Endpoint:
    """It reads the OPENAI_ variables where it is made, and can then be sent to the nodes."""

    model: str
    base_url: str = field(default="", repr=False)
    api_key: str = field(default="", repr=False)
    sampling: Mapping[str, Any] = field(default_factory=dict)  # Goes into each request as it is.
    timeout: float = 3600  # A policy that fills its context must not be cut off, and so dropped.
    retries: int = 10

    def __post_init__(self) -> None:
        url = self.base_url or os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1"
        parts = urlsplit(url := url.strip().rstrip("/").removesuffix("/chat/completions"))
        # Reading the port checks it.
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("the base URL must be like http://localhost:8000/v1")
        if not (isinstance(self.model, str) and self.model.strip()):
            raise ValueError(f"the model's name must be text, not {self.model!r}")
        if taken := (_OURS_TO_SET | _OF_THE_CLIENT) & self.sampling.keys():
            raise ValueError(f"{min(taken)} is not a sampling setting, such as top_p or top_k")
        if not (isinstance(self.timeout, int | float) and self.timeout > 0):
            raise ValueError(f"timeout is a number of seconds, not {self.timeout!r}")
        require_counts(0, retries=self.retries)
        key = str(self.api_key or os.environ.get("OPENAI_API_KEY", "")).strip()
        if not (key.isascii() and key.isprintable()):
            raise ValueError("the API key holds a character that no header can")
        object.__setattr__(self, "base_url", url)
        object.__setattr__(self, "api_key", key)

    def complete(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        *,
        sample: int = 0,
        with_ids: bool = False,
    ) -> Completion:
        """`sample` is added to a seed, so that samples differ. Raises ModelError."""
        body = {**self.sampling, "model": self.model, "messages": messages}
        body |= {"tools": tools} if tools else {}
        if isinstance(body.get("seed"), int):
            body["seed"] += sample
        started = time.monotonic()
        # The client repeats what fails openly. These failures come with a status of 200.
        for failures in range(self.retries + 1):
            time.sleep(min(2**failures / 4, 8) if failures else 0)
            answer = self._ask(body, with_ids)
            if completion := _read(answer, time.monotonic() - started):
                return completion
            outages.try_has_failed()
        raise self._error(f"gave no reply: {answer}")

    def _ask(self, body: dict[str, Any], with_ids: bool, unparsed: int = 0) -> object:
        import openai

        client, me = _client(self.base_url, self.api_key, self.timeout, self.retries), self._name
        extras = _FOR_IDS if with_ids and _takes_ids.get(me, True) else {}
        try:
            # Its typed method takes longer over a long history than a step does.
            answer = client.post("/chat/completions", body=extras | body, cast_to=object)
            if extras:
                _takes_ids[me] = True
            return answer
        except openai.APIStatusError as error:
            status, text = error.status_code, error.response.text
            if status in (400, 500) and _UNPARSED.search(text, 0, _CAUSE_CHARS):
                if status == 400 and unparsed < self.retries:  # The client repeats only a 500.
                    return self._ask(body, with_ids, unparsed + 1)
                raise self._error(f"cannot parse the reply: {text}", UnparsedReplyError) from None
            # With a 500, llama.cpp says the same of a cache that other requests have filled.
            if status == 413 or (status in _REFUSALS and _FULL.search(text, 0, _CAUSE_CHARS)):
                raise self._error(f"has no room left: {text}", ContextFullError) from None
            if "only supports single tool-calls" in text:  # A policy must not dodge its 0 so.
                apart = list(_one_call_each(body["messages"]))
                if len(apart) > len(body["messages"]):
                    return self._ask(body | {"messages": apart}, with_ids)
            if not (extras and status in _REFUSALS):
                problem = f"answered {status}: {text.strip()}{_hint(status, text)}"
                raise self._error(problem) from None
        except (openai.OpenAIError, ValueError, RecursionError) as error:
            raise self._error(f"failed: {error} {error.__cause__ or ''}".strip()) from None
        answer = self._ask(body, with_ids=False)
        _takes_ids.setdefault(me, False)
        return answer

    @property
    def _name(self) -> tuple[str, str]:
        return self.base_url, self.model

    def _error(self, problem: str, kind: type[ModelError] = ModelError) -> ModelError:
        """Servers quote the key that they have refused."""
        parts = urlsplit(self.base_url)
        for secret in filter(None, (self.api_key, parts.password, parts.query)):
            problem = problem.replace(secret, "[hidden]")
        host = parts.netloc.rpartition("@")[2]
        return kind(f"the server of {self.model} at {host} {problem:.1000}")


@lru_cache(maxsize=16)
def _client(base_url: str, api_key: str, timeout: float, retries: int) -> "OpenAI":
    import openai

    limits = openai.Timeout(timeout, connect=min(timeout, 30))
    return openai.OpenAI(
        base_url=base_url,
        api_key=api_key or "none",
        timeout=limits,
        max_retries=retries,
        http_client=outages.http_client(),
    )


def _hint(status: int, text: str) -> str:
    if "--enable-auto-tool-choice" in text:
        return " Start it so, or give --sampling tool_choice=none, or --style fenced."
    return " Does the base URL end in /v1, and is the model's name right?" * (status == 404)


def _one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
    """The same history, for Llama 3's template."""
    waiting: list[object] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            message, waiting = message | {"tool_calls": calls[:1]}, list(calls[1:])
        yield message
        if message["role"] == "tool" and waiting:
            yield {"role": "assistant", "content": "", "tool_calls": [waiting.pop(0)]}


def _read(answer: Any, seconds: float) -> Completion | None:
    try:
        choice, usage = answer["choices"][0], answer.get("usage") or {}
        message = {"role": "assistant"} | choice["message"]
        reason = str(choice.get("finish_reason") or "")
        prompt = answer.get("prompt_token_ids") or choice.get("prompt_token_ids")
        sampled = choice.get("token_ids", choice.get("response_token_ids"))
        scores = [each["logprob"] for each in (choice.get("logprobs") or {}).get("content") or ()]
        counts = _count(usage.get("prompt_tokens")), _count(usage.get("completion_tokens"))
    except (LookupError, TypeError, ValueError, AttributeError):
        return None
    if reason in _BROKEN_OFF or not (reason or message.get("content") or message.get("tool_calls")):
        return None
    if not (_are(prompt, int) and _are(sampled, int)):
        return Completion(message, reason, seconds, *counts, None, None, None)
    is_aligned = len(scores) == len(sampled) and _are(scores, int, float)
    return Completion(
        message, reason, seconds, *counts, prompt, sampled, scores if is_aligned else None
    )


def _count(value: object) -> int | None:
    return value if type(value) is int else None


def _are(values: object, *kinds: type) -> bool:
    return isinstance(values, list) and set(map(type, values)) <= set(kinds)
