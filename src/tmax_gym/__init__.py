"""Gymnasium environments for training terminal agents."""

import importlib
from typing import TYPE_CHECKING

from tmax_gym.errors import (
    ModelError,
    RunError,
    SandboxError,
    TaskError,
    TmaxGymError,
    UnsupportedTaskError,
)
from tmax_gym.host.import_hooks import after_import

if TYPE_CHECKING:
    from tmax_gym.envs.episode import Stop
    from tmax_gym.envs.registration import add_tasks, find_tasks, register_tasks
    from tmax_gym.results.exporting import export
    from tmax_gym.results.leaderboard.checking import check_submission
    from tmax_gym.results.leaderboard.upload import upload_submission
    from tmax_gym.results.rates import pass_rates, unsettled
    from tmax_gym.results.report import report
    from tmax_gym.rollout.collecting import collect
    from tmax_gym.rollout.model_agent import ModelAgent
    from tmax_gym.rollout.pool import Pool
    from tmax_gym.runs.folder import read_run
    from tmax_gym.tasks.model import SUBMIT

__all__ = [
    "SUBMIT",
    "ModelAgent",
    "ModelError",
    "Pool",
    "RunError",
    "SandboxError",
    "Stop",
    "TaskError",
    "TmaxGymError",
    "UnsupportedTaskError",
    "add_tasks",
    "check_submission",
    "collect",
    "export",
    "find_tasks",
    "pass_rates",
    "read_run",
    "register_tasks",
    "report",
    "unsettled",
    "upload_submission",
]
_SLOW_TO_LOAD = {
    "SUBMIT": "tasks.model",
    "ModelAgent": "rollout.model_agent",
    "Pool": "rollout.pool",
    "Stop": "envs.episode",
    "add_tasks": "envs.registration",
    "check_submission": "results.leaderboard.checking",
    "collect": "rollout.collecting",
    "export": "results.exporting",
    "find_tasks": "envs.registration",
    "pass_rates": "results.rates",
    "read_run": "runs.folder",
    "register_tasks": "envs.registration",
    "report": "results.report",
    "unsettled": "results.rates",
    "upload_submission": "results.leaderboard.upload",
}


def __getattr__(name: str) -> object:
    if name not in _SLOW_TO_LOAD:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"tmax_gym.{_SLOW_TO_LOAD[name]}")
    return globals().setdefault(name, getattr(module, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# Our envs are registered as soon as Gymnasium is there too. To import it here would double the time
# of each quick command. There are two steps, since it may be `specs` that is importing it.
after_import("tmax_gym.envs.specs", lambda specs: specs.register_known_tasks())
after_import("gymnasium", lambda _: importlib.import_module("tmax_gym.envs.specs"))
