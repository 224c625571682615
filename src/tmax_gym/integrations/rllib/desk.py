"""An actor beside the driver, from which runners get the tasks that only the driver knows."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import ray
from ray.exceptions import RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tmax_gym.envs import specs
from tmax_gym.envs.registration import Sources, find_tasks, sound_tasks
from tmax_gym.envs.selection import Selection, shared_selection
from tmax_gym.errors import SandboxError
from tmax_gym.host import paths
from tmax_gym.rollout.parcels import Contents, Parcel
from tmax_gym.tasks.entries import Entry
from tmax_gym.tasks.filters import Where
from tmax_gym.tasks.sampling import Weights

# What this process has opened: the actor, which lives as long as its handle, and its arguments.
# By name and node: after `ray.shutdown`, another local Ray gives out the same job id again.
_opened: dict[tuple[str, str], tuple[Any, object]] = {}


class _Desk:
    def __init__(self, folder: str, registered: Sequence[Entry]) -> None:
        os.chdir(folder)  # Sources may be relative paths.
        for entry in registered:
            specs.register(entry.id, entry)

    def find(self, env_id: str) -> Entry:
        return sound_tasks(find_tasks(env_id))[0]

    def select(self, tasks: Sources, where: Where, weights: Weights) -> Selection:
        return shared_selection(tasks, where, weights)

    def label(self, entry: Entry) -> tuple[Parcel, str]:
        return Parcel.of(entry), _this_node()

    def contents(self, parcel: Parcel) -> Contents:
        return parcel.contents()


def open_desk() -> None:
    """It has this process's home and folder, and what has been registered so far."""
    given = (getattr(spec, "given", None) for spec in gym.registry.values())
    registered = [entry for entry in given if entry and specs.own_entry(entry.id)]
    view = (home := str(paths.home_path())), (folder := str(Path.cwd())), registered
    if earlier := _opened.get(key := (_name(), _this_node())):
        if earlier[1] == view:
            return
        ray.kill(earlier[0])
    here = NodeAffinitySchedulingStrategy(_this_node(), soft=False)
    desk = ray.remote(_Desk).options(
        name=_name(),
        num_cpus=0,
        max_concurrency=8,
        max_restarts=-1,
        max_task_retries=2,
        scheduling_strategy=here,
        runtime_env={"env_vars": {"TMAX_GYM_HOME": home}},
    )
    _opened[key] = desk.remote(folder, registered), view


def is_needed() -> bool:
    """Not in the driver. Nor is there a desk where a checkpoint was loaded without `configure`."""
    if not ray.is_initialized() or (_name(), _this_node()) in _opened:
        return False
    try:
        ray.get_actor(_name())
    except ValueError:
        return False
    return True


def find(env_id: str) -> Entry:
    """As in the driver. Its files stay there."""
    entry: Entry = _ask("find", env_id)
    return entry


def select(tasks: Sources, where: Where, weights: Weights) -> Selection:
    """As in the driver, whose node alone has the audit's verdicts. Files come as they are drawn."""
    selection: Selection = _ask("select", tasks, where, weights)
    return replace(selection, locate=fetch)


def fetch(entry: Entry) -> Entry:
    """One of the driver's, with its files on this node."""
    label: tuple[Parcel, str] = _ask("label", entry)
    parcel, node = label
    return parcel.find(node == _this_node()) or parcel.unpack(_ask("contents", parcel))


def _ask(method: str, *arguments: object) -> Any:
    try:
        return ray.get(getattr(ray.get_actor(_name()), method).remote(*arguments))
    except RayTaskError as error:
        raise error.cause from None
    except (RayActorError, ValueError) as error:
        raise SandboxError(f"the driver's tasks are out of reach: {error}") from None


def _name() -> str:
    return f"tmax-gym-desk-{ray.get_runtime_context().get_job_id()}"


def _this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())
