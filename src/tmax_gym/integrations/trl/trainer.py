"""TRL's GRPO trainer, with whole episodes in our sandboxes as its completions."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import gymnasium as gym
from accelerate.utils import gather_object
from datasets import Dataset
from trl import GRPOTrainer
from trl.chat_template_utils import add_response_schema, parse_response

from tmax_gym.chat.conversation import for_templates
from tmax_gym.chat.prompts import PromptSource
from tmax_gym.chat.styles import make_style
from tmax_gym.chat.templates import Template
from tmax_gym.envs.options import parse_options, require_counts
from tmax_gym.envs.registration import Sources
from tmax_gym.envs.selection import shared_selection
from tmax_gym.errors import TaskError, TmaxGymError
from tmax_gym.host.progress import report
from tmax_gym.integrations.single import SingleEpisodeEnv
from tmax_gym.integrations.trl.playing import Playthrough, play
from tmax_gym.tasks.entries import Entry
from tmax_gym.tasks.filters import Where
from tmax_gym.wrappers import FlagErrors, TokenIds

if TYPE_CHECKING:
    from tmax_gym.rollout.pool import Pool

Env = gym.Env[Any, Any]
Rows = list[dict[str, Any]]
_MOST_LOST_BATCHES = 10


def task_dataset(tasks: Sources = None, where: Where = None, benchmarks: bool = False) -> Dataset:
    """A row for each task that can run. Raises TaskError if there is none."""
    selection = shared_selection(tasks, where, None)
    entries = [selection.entries[task_id] for task_id in sorted(selection.urn.ids)]
    if not (kept := [entry for entry in entries if benchmarks or not entry.benchmark]):
        raise TaskError("all of these tasks are of benchmarks. To have them, pass benchmarks=True")
    if left_out := len(entries) - len(kept):
        report(f"left out {left_out:,} tasks of benchmarks")
    # The real prompt is known only after a reset. TRL goes by the form of this one.
    rows = [
        {"prompt": [{"role": "user", "content": e.id}], "task_id": e.id, "benchmark": e.benchmark}
        | {"task": e.to_json()}
        for e in kept
    ]
    return Dataset.from_list(rows)


def sandbox(episode_reward: list[float | None], **_: Any) -> list[float | None]:
    """The first reward function. Its name is in TRL's metrics."""
    return episode_reward


def _with_parser(tokenizer: Any) -> Any:
    """A tokenizer that reads its template's tool calls, or None if TRL does not know them."""
    if getattr(tokenizer, "response_template", None):
        return tokenizer
    with suppress(ValueError):
        return add_response_schema(copy.copy(tokenizer))
    return None


class TerminalGRPOTrainer(GRPOTrainer):
    """Its data sets come from `task_dataset`. docs/trainers.md describes the arguments."""

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = (),
        *,
        style: str = "tool",
        prompts: PromptSource = None,
        max_format_errors: int = 3,
        max_context_tokens: int | None = None,
        env_options: Mapping[str, Any] = {},
        wrapper: Callable[[Env], Env] = lambda env: env,
        pool: "Pool | None" = None,
        **arguments: Any,
    ) -> None:
        require_counts(0, max_format_errors=max_format_errors)
        require_counts(1, max_context_tokens=max_context_tokens)
        self._style = make_style(style, prompts)
        self._chat = {"style": style, "prompts": prompts, "max_format_errors": max_format_errors}
        self._env_options = {"keystrokes": self._style.keystrokes, **env_options}
        parse_options(self._env_options)
        self._wrapper, self._pool, self._lost_batches = wrapper, pool, 0
        others = reward_funcs if isinstance(reward_funcs, list | tuple) else [reward_funcs]
        # `environment_factory` takes only models with a tool template, and cannot end an episode.
        super().__init__(model, [sandbox, *others], rollout_func=self._roll_out, **arguments)
        self._refuse_unfit_settings()
        self._max_prompt_tokens = self._room_for_prompts(max_context_tokens)
        self._parser = _with_parser(self._tokenizer) if self._style.tools else None

    def _refuse_unfit_settings(self) -> None:
        Template(self._tokenizer, self._style, self.chat_template_kwargs)
        if self.tools or self._tp_size > 1:
            raise ValueError("tools, environment_factory and tensor parallelism are not supported")
        if self.args.remove_unused_columns or "task" not in next(iter(self.train_dataset)):
            raise ValueError("train_dataset must come from task_dataset, and keep its columns")
        if self.use_vllm and self.vllm_generation.return_sampling_mask:
            raise ValueError(
                "TRL cannot correct for top_p, top_k or min_p in these rollouts. Leave them at "
                "their defaults, or set vllm_importance_sampling_correction=False"
            )

    def _room_for_prompts(self, context: int | None) -> int:
        """A whole reply must fit after each: a vLLM server refuses a request that might not."""
        config = self.model.config.get_text_config()
        context = context or (self.use_vllm and self.args.vllm_max_model_length) or None
        if not (context := context or getattr(config, "max_position_embeddings", None)):
            raise ValueError("this model does not say how long its context is: max_context_tokens")
        if not 0 < (reply := self.max_completion_length or 0) < context:
            raise ValueError(
                f"max_completion_length is the limit of one reply, and must be below the "
                f"context's {context:,} tokens, not {self.max_completion_length}"
            )
        return int(context - reply)

    def _generate_and_score_completions(self, inputs: Rows) -> Any:
        self._rows = inputs  # A `rollout_func` is given only their prompts.
        return super()._generate_and_score_completions(inputs)

    def _generate(self, prompts: list[Any]) -> Any:
        """Given messages, TRL would parse each episode as one reply, and a policy could make that
        raise. `_calculate_rewards` has the real messages.
        """
        return super()._generate([""] * len(prompts))

    def _roll_out(self, _prompts: object, _trainer: object) -> dict[str, Any]:
        self._episodes = [self._episode(Entry.from_json(row["task"])) for row in self._rows]
        play(self._episodes, self._sample, lambda holds: any(gather_object([holds])))
        self._report_losses()
        keys = "prompt_ids", "completion_ids", "env_mask", "logprobs"
        columns = zip(*map(self._sequence, self._episodes), strict=True)
        batch: dict[str, Any] = dict(zip(keys, map(list, columns), strict=True))
        return batch if self.use_vllm else batch | {"logprobs": None}

    def _episode(self, entry: Entry) -> Playthrough:
        def make_env(episode: Playthrough) -> Env:
            def parse(text: str) -> Any:
                if parser := self._parser:
                    with suppress(RecursionError):  # A policy can repeat a bracket without end.
                        ids = episode.sampled
                        return parse_response(parser, ids, episode.prompt, self._style.tools)
                return text

            make = self._pool.lease if self._pool else SingleEpisodeEnv
            limit, chat = self._max_prompt_tokens + 1, self._chat
            env: Env = make(entry, **self._env_options)
            env = TokenIds(env, self._tokenizer, limit, self.chat_template_kwargs, parse, **chat)
            tries = {"reset_tries": 1} if self._pool else {}  # A lease has its own.
            return FlagErrors(self._wrapper(env), **tries)

        return Playthrough(make_env)

    def _sample(self, prompts: list[list[int]]) -> Rows:
        """A process with nothing to ask must still take part."""
        asked = prompts or [[self._tokenizer.eos_token_id]]
        replies, logprobs, _ = self._generate_single_turn(asked, None, 1)
        actions = [{"token_ids": list(ids)} for ids in replies[: len(prompts)]]
        for action, scores in zip(actions, logprobs or (), strict=False):
            action["logprobs"] = [math.nan if each is None else each for each in scores]
        return actions

    def _sequence(self, episode: Playthrough) -> Sequence[list[Any]]:
        if episode.error:  # None of its tokens stays, so no term of the loss can act on them.
            return [self._tokenizer.eos_token_id], [self._tokenizer.eos_token_id], [0], [0.0]
        keys, start = ("token_ids", "loss_mask", "logprobs"), len(episode.opening)
        return [episode.opening, *(episode.info[key][start:] for key in keys)]

    def _report_losses(self) -> None:
        pairs = zip(self._rows, self._episodes, strict=True)
        causes = [each.error and f"{row['task_id']}: {each.error}" for row, each in pairs]
        for cause in dict.fromkeys(filter(None, causes)):
            report(f"an episode has no reward, and is left out. {cause}")
        for cause in causes:
            self._log_metric("sandbox/no_reward_share", float(bool(cause)))
        self._lost_batches = self._lost_batches + 1 if all(causes := gather_object(causes)) else 0
        if self._lost_batches >= _MOST_LOST_BATCHES:
            raise TmaxGymError(f"{self._lost_batches} batches in a row had no reward. {causes[0]}")

    def _calculate_rewards(self, inputs: Rows, prompts: Any, completions: Any, ids: Any) -> Any:
        rows = []
        for place, (row, episode) in enumerate(zip(inputs, self._episodes, strict=True)):
            rows.append(row | {"episode_reward": None if episode.error else episode.reward})
            completions[place] = [{"role": "assistant", "content": ""}]  # In place, for TRL's logs.
            if not episode.error:
                messages = list(map(for_templates, episode.info["agent_info"]["messages"]))
                start = [message["role"] for message in messages].index("assistant")
                prompts[place], completions[place] = messages[:start], messages[start:]
        rewards = super()._calculate_rewards(rows, prompts, completions, ids)
        # TRL leaves a completion out of its group only if no function has scored it.
        rewards[rewards[:, 0].isnan()] = math.nan
        return rewards
