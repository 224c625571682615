"""Gymnasium environments for training terminal agents."""

from tmax_gym.envs.registration import register_starter_tasks, register_tasks
from tmax_gym.errors import SandboxError, TaskError, TmaxGymError, UnsupportedTaskError
from tmax_gym.tasks.model import SUBMIT

__all__ = [
    "SUBMIT",
    "SandboxError",
    "TaskError",
    "TmaxGymError",
    "UnsupportedTaskError",
    "register_tasks",
]

register_starter_tasks()
