"""Makes the envs that a config names, on whichever node the runner is."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.spaces import Text
from ray.rllib.algorithms import AlgorithmConfig

from tmax_gym.envs import specs
from tmax_gym.envs.env import TerminalEnv
from tmax_gym.envs.task_set import TaskSetEnv
from tmax_gym.integrations.rllib import desk
from tmax_gym.integrations.rllib.vector import ThreadedVectorEnv
from tmax_gym.tasks.entries import NAMESPACE
from tmax_gym.wrappers import CommandMenu, FlagErrors, HashedText

Env = gym.Env[Any, Any]
_MODULE = "tmax_gym:"  # Gymnasium's form for a process that has not imported us.


def is_ours(env: object) -> bool:
    return isinstance(env, str) and env.startswith((NAMESPACE, specs.TASK_SET_ID, _MODULE))


def make_vector(config: AlgorithmConfig) -> ThreadedVectorEnv:
    options = dict(config.env_config)
    menu, wrapper = options.pop("menu", None), options.pop("wrapper", None)
    make = _maker(str(config.env).removeprefix(_MODULE), options)

    def wrapped() -> Env:
        env: Env = FlagErrors(make())
        env = env if menu is None else CommandMenu(env, menu)
        env = env if wrapper is None else wrapper(env)
        return _fit_to_module(env, config)

    return ThreadedVectorEnv([wrapped() for _ in range(config.num_envs_per_env_runner)])


def _maker(env_id: str, options: dict[str, Any]) -> Callable[[], Env]:
    if not desk.is_needed():
        return partial(gym.make, env_id, **options)
    if env_id != specs.TASK_SET_ID:
        return partial(TerminalEnv, desk.fetch(desk.find(env_id)), **options)
    selection = desk.select(*(options.pop(name, None) for name in ("tasks", "where", "weights")))
    return partial(TaskSetEnv, selection, **options)


def _fit_to_module(env: Env, config: AlgorithmConfig) -> Env:
    """RLlib's own modules take only numbers. A user's module or connector gets text as it is."""
    if getattr(config._rl_module_spec, "module_class", None):
        return env
    if isinstance(env.action_space, Text) and not config._module_to_env_connector:
        raise ValueError(
            "RLlib's own modules cannot write commands. Give a list of them as "
            'env_config["menu"], or a module of your own.'
        )
    is_text = isinstance(env.observation_space, Text) and not config._env_to_module_connector
    return HashedText(env) if is_text else env
