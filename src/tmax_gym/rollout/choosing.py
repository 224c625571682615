"""Which of a source's tasks a run plays."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from tmax_gym.envs.registration import Sources, find_tasks, with_distinct_ids
from tmax_gym.envs.selection import without_leaks
from tmax_gym.rollout.modes import options_for
from tmax_gym.tasks.entries import Entry
from tmax_gym.tasks.filters import Where


def tasks_to_play(
    tasks: Sources,
    where: Where,
    options: Mapping[str, Any],
    begun: Collection[str] = (),
    left_out: Collection[str] = (),
) -> tuple[list[Entry], list[str]]:
    """And the ids that are left out for a proved leak. Raises TaskError if there is no other.

    Such a task stays if it is alone or given as an entry, if it is played in benchmark mode, whose
    score needs them all, or if the run has `begun` with it. What it has `left_out` stays out.
    """
    if len(entries := with_distinct_ids(find_tasks(tasks, where))) == 1:
        return entries, []
    listed = tasks if isinstance(tasks, list | tuple) else ()
    kept = {*begun, *(each.id for each in listed if isinstance(each, Entry))}
    kept |= {entry.id for entry in entries if options_for(entry, options)["benchmark_mode"]}
    # Without its columns, an entry has no leak.
    masked = [replace(entry, metadata={}) if entry.id in kept else entry for entry in entries]
    chosen = {entry.id for entry in without_leaks(masked, where)} - {*left_out}
    others = sorted(entry.id for entry in entries if entry.id not in chosen)
    return [entry for entry in entries if entry.id in chosen], others
