"""Token ids in and out."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import gymnasium as gym
from gymnasium.utils import RecordConstructorArgs

from tmax_gym.chat.ledger import Ledger, sequences
from tmax_gym.chat.templates import Template
from tmax_gym.envs.episode import Stop
from tmax_gym.envs.options import require_counts
from tmax_gym.errors import TaskError
from tmax_gym.wrappers.chat import ChatMessages
from tmax_gym.wrappers.spaces import Ids, Messages


class TokenIds(gym.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """The observation is the ids to sample from, and an action is the ids that were sampled.

    Each observation continues the one before and its action, so an episode is one sequence.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        tokenizer: Any,
        max_tokens: int | None = None,
        template_args: Mapping[str, Any] = {},
        parse: Callable[[str], Any] | None = None,
        **chat: Any,
    ) -> None:
        require_counts(1, max_tokens=max_tokens)
        # Without `chat`: in a spec, the ChatMessages that is added here has an entry of its own.
        given = {"max_tokens": max_tokens, "template_args": template_args, "parse": parse}
        RecordConstructorArgs.__init__(self, _disable_deepcopy=True, tokenizer=tokenizer, **given)
        if not isinstance(env.observation_space, Messages):
            env = ChatMessages(env, **chat)
        elif chat:
            raise ValueError(f"give {min(chat)} to the ChatMessages that this env has")
        gym.Wrapper.__init__(self, env)
        self._template = Template(tokenizer, env.get_wrapper_attr("style"), template_args)
        self._max_tokens, self._parse = max_tokens or float("inf"), parse or str
        # A model's embedding is often padded beyond its tokenizer, and such an id can be sampled.
        self.observation_space = self.action_space = Ids(2 * len(tokenizer))
        self._prompt: list[int] = []
        self._ledger, self._shown = Ledger(), 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[list[int], dict[str, Any]]:
        """Raises TaskError if the instruction leaves no room for a reply."""
        messages, info = self.env.reset(seed=seed, options=options)
        self._prompt = self._template.opening(messages)
        self._ledger, self._shown = Ledger(), len(messages)
        if len(self._prompt) >= self._max_tokens:
            length = f"{len(self._prompt):,} tokens, and max_tokens is {self._max_tokens:,}"
            raise TaskError(f"the first prompt of {info.get('task_id')} has {length}")
        return list(self._prompt), info

    def step(self, action: Any) -> tuple[list[int], float, bool, bool, dict[str, Any]]:
        """`action` may also be `{"token_ids": ..., "logprobs": ...}`."""
        if isinstance(action, Stop):
            return self._after(*self.env.step(action)[1:])
        sampled, logprobs = self._checked(action)
        reply = self._template.text(sampled)
        with suppress(ValueError):  # It is the model's to get wrong, and is then read as text.
            reply = self._parse(reply)
        messages, reward, terminated, truncated, info = self.env.step(reply)
        self._ledger.add(self._prompt, sampled, logprobs)
        self._prompt = self._prompt + sampled
        if not (terminated or truncated):
            added = self._template.following(sampled, messages[self._shown + 1 :])
            self._shown = len(messages)
            if len(self._prompt) + len(added) < self._max_tokens:
                self._prompt += added
            else:
                _, last, terminated, truncated, final = self.env.step(Stop("context_limit"))
                reward = float(reward) + float(last)
                info = final | {key: info[key] for key in ("format_error", "steps")}
        return self._after(reward, terminated, truncated, info)

    def _after(
        self, reward: Any, terminated: bool, truncated: bool, info: dict[str, Any]
    ) -> tuple[list[int], float, bool, bool, dict[str, Any]]:
        if terminated or truncated:
            notes = info.get("agent_info", {}) | {"tokens": self._ledger.turns}
            unanswered: dict[str, Any] = {"token_ids": [], "loss_mask": [], "logprobs": []}
            [sequence] = sequences(self._ledger.turns) or [unanswered]
            info = info | sequence | {"agent_info": notes, "logprobs": sequence["logprobs"] or []}
        return list(self._prompt), float(reward), terminated, truncated, info

    def _checked(self, action: Any) -> tuple[list[int], list[float] | None]:
        given = action if isinstance(action, Mapping) else {"token_ids": action}
        ids, logprobs = (_as_list(given.get(key)) for key in ("token_ids", "logprobs"))
        if not self.action_space.contains(ids):
            raise TypeError(f"an action is a list of this tokenizer's ids, not {action!r:.80}")
        if logprobs is not None and len(logprobs) != len(ids):
            raise ValueError(f"there are {len(logprobs)} log-probs for {len(ids)} ids")
        return list(map(int, ids)), logprobs and list(map(float, logprobs))


def _as_list(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values
