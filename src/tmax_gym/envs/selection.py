"""Which tasks a task-set env draws from. Envs that ask for the same share one copy."""

import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from tmax_gym.envs.registration import Sources, find_tasks, sound_tasks
from tmax_gym.errors import TaskError, UnsupportedTaskError
from tmax_gym.host.progress import report
from tmax_gym.tasks.entries import Entry
from tmax_gym.tasks.filters import Where, asks_for_leaks
from tmax_gym.tasks.findings import PROVED_LEAK
from tmax_gym.tasks.sampling import Urn, Weights
from tmax_gym.tasks.verdicts import has_proved_leak


@dataclass
class Selection:
    entries: dict[str, Entry]  # Also those that are never drawn, which say why if asked for.
    urn: Urn
    found: list[Entry]
    last_asked: float = 0
    locate: Callable[[Entry], Entry] = lambda entry: entry  # With its files on this machine.


_made: weakref.WeakValueDictionary[str, Selection] = weakref.WeakValueDictionary()
# The envs of a vector are made one right after another. A large set is read once for them all.
_LARGE, _BURST_SECONDS = 1000, 0.5


def shared_selection(tasks: Sources, where: Where, weights: Weights) -> Selection:
    selection = _made.get(key := repr([tasks, where, weights]))
    in_burst = selection and time.monotonic() < selection.last_asked + _BURST_SECONDS
    if not (selection and in_burst and len(selection.found) > _LARGE):
        found = find_tasks(tasks, where)
        if not selection or selection.found != found:
            selection = _made[key] = _select(found, where, weights)
    selection.last_asked = time.monotonic()
    return selection


def without_leaks(entries: list[Entry], where: Where) -> list[Entry]:
    """Unless `where` asks for them. Raises TaskError if there is no other."""
    leaky = [] if asks_for_leaks(where) else list(filter(has_proved_leak, entries))
    if not leaky:
        return entries
    why = f'a proved leak, such as {leaky[0].id}. To keep them, pass where="{PROVED_LEAK}=*"'
    if len(leaky) == len(entries):
        raise TaskError(f"there are only tasks with {why}")
    report(f"left out {len(leaky):,} tasks with {why}")
    return [entry for entry in entries if not has_proved_leak(entry)]


def _select(found: list[Entry], where: Where, weights: Weights) -> Selection:
    sound = without_leaks(sound_tasks(found), where)
    if refused := [entry for entry in sound if entry.unsupported]:
        why = f"such as {refused[0].id}, which needs {refused[0].unsupported}"
        if len(refused) == len(sound):
            raise UnsupportedTaskError(f"there are only unsupported tasks, {why}")
        report(f"left out {len(refused):,} unsupported tasks, {why}")
    urn = Urn.of(runnable := [entry for entry in sound if not entry.unsupported], weights)
    if urn.empty:
        report(f"the others share the weight of these, which have no task: {', '.join(urn.empty)}")
    if unweighted := len(runnable) - len(urn.ids):
        report(f"{unweighted:,} of {len(runnable):,} tasks have no weight, and are never drawn")
    entries = {entry.id: entry for entry in (*found, *sound)}
    if 0 < (marked := sum(entries[each].benchmark for each in urn.ids)) < len(urn.ids):
        report(
            f'{marked:,} of the tasks are of benchmarks: where="benchmark=false" leaves them out'
        )
    return Selection(entries, urn, found)
