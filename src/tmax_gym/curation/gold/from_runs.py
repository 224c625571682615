"""Makes gold for every task of a run, and keeps it."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from tmax_gym.curation.gold import writing
from tmax_gym.curation.gold.episodes import Episode, NoGoldError
from tmax_gym.curation.gold.leaks import Leaks
from tmax_gym.curation.gold.making import Gold, Method, from_episode
from tmax_gym.curation.gold.trials import Env, Trials
from tmax_gym.curation.run_tasks import Finder, written_gold
from tmax_gym.curation.threads import in_threads, usable_cpus
from tmax_gym.envs.env import TerminalEnv
from tmax_gym.envs.options import parse_options, require_counts
from tmax_gym.envs.registration import Sources
from tmax_gym.errors import SandboxError, TaskError, TmaxGymError
from tmax_gym.host.progress import report
from tmax_gym.rollout.collecting import one_pool
from tmax_gym.runs.folder import read_about
from tmax_gym.runs.index import by_task
from tmax_gym.runs.records import Record
from tmax_gym.tasks import gold as store
from tmax_gym.tasks import verdicts
from tmax_gym.tasks.entries import Entry
from tmax_gym.tasks.gold import About, Kind
from tmax_gym.tasks.packs import unpacked

if TYPE_CHECKING:
    from tmax_gym.rollout.collecting import PoolOrArguments

_INHERITED = "backend", "network", "limits", "reward_key", "command_timeout"
# A run may be someone else's, so what it was allowed does not carry over.
_PERMISSIONS = "allow_hosts", "allow_env", "allow_host_access"
_MOST_EPISODES = 8
_TASKS_PER_CPU = 2


def make_gold(
    run: str | os.PathLike[str],
    *,
    source: Sources = None,
    kind: Kind | None = None,
    again: bool = False,
    override: bool = False,
    out: str | os.PathLike[str] | None = None,
    in_place: bool = False,
    max_trials: int = 64,
    pause: float = 3,
    concurrency: int | None = None,
    pool: "PoolOrArguments" = None,
    on_result: Callable[[Gold], object] = lambda result: None,
    **options: Any,
) -> list[Gold]:
    """For each task of the run, by id. docs/gold.md describes the arguments.

    Raises RunError if it is no run. A task's fault is reported in its result, not raised.
    """
    require_counts(0, max_trials=max_trials)
    require_counts(1, concurrency=concurrency)
    if kind not in (None, *get_args(Kind)):
        raise ValueError(f"the kind is static or procedural, not {kind!r}")
    if not 0 <= pause <= 600:
        raise ValueError(f"the pause is between 0 and 600 seconds, not {pause!r}")
    options = _options(run := Path(run).expanduser(), options)
    finder, results = Finder(source), []
    with ExitStack() as stack:
        pool = None if pool is None else stack.enter_context(one_pool(pool))
        cpus = sum(node["cpus"] for node in pool.status()["nodes"]) if pool else usable_cpus()
        maker = _Maker(
            pool.lease if pool else TerminalEnv,
            options,
            Method([kind] if kind else get_args(Kind), max_trials, pause),
            again,
            override,
            Path(out).expanduser() if out else None,
            in_place,
        )
        jobs = (maker.job(records, finder) for records in by_task(run))
        finished = in_threads(jobs, concurrency or _TASKS_PER_CPU * int(cpus or 1))
        for result in stack.enter_context(closing(finished)):
            results.append(result)
            on_result(result)
    return sorted(results, key=lambda result: result.task_id)


@dataclass(frozen=True)
class _Maker:
    new_env: Callable[..., Env]
    options: Mapping[str, Any]
    method: Method
    again: bool
    override: bool
    out: Path | None
    in_place: bool

    def job(self, records: Iterable[Record], finder: Finder) -> Callable[[], Gold]:
        """Reads one task's records, and finds it. The rest is left for any thread."""
        episodes: list[Episode] = []
        why_none = "no episode has passed"
        for record in records:
            try:
                if (record.get("reward") or 0) >= 1:
                    episodes.append(Episode.of(record))
                    passing = record
            except (AttributeError, LookupError, TypeError) as error:
                why_none = f"the record of sample {record['sample']} is damaged: {error!r}"
                report(f"{record['task_id']}: {why_none}")
        result = Gold(record["task_id"], passing=len(episodes))
        if not episodes:
            return lambda: replace(result, problem=why_none)
        try:
            played = passing.get("task_digest", "")
            return partial(self._settle, result, finder.find(passing), played, episodes)
        except TmaxGymError as error:
            _note(error, result)
            result.problem += ". Name the run's tasks with --source" * isinstance(error, TaskError)
            return lambda: result

    def _settle(self, result: Gold, entry: Entry, played: str, episodes: list[Episode]) -> Gold:
        """`played` is the digest that the task had in the run."""
        try:
            digest = verdicts.Version.of(entry).digest
            written = written_gold(entry) if digest != played else None
            place = written or (None if self.again else store.stored(entry, digest))
            about = store.read_about(place) if place else None
            if not (place and about and (written or self._suffices(about))):
                about = self._make(result, entry, episodes, digest)
                place, result.is_new = store.place(digest), True
            result.gold_type, result.sample, result.size = about.gold_type, about.sample, about.size
            result.folder = str(place)
            result.in_use = place == store.solution_folder(
                replace(entry, folder=str(unpacked(entry)), pack="")
            )
            if self.out:
                writing.write_copy(entry, place, self.out / entry.id)
            if self.in_place and not written:
                writing.write_in_place(entry, place)
        except TmaxGymError as error:
            _note(error, result)
        return result

    def _suffices(self, about: About) -> bool:
        return about.gold_type in self.method.kinds and (about.overrides or not self.override)

    def _make(self, result: Gold, entry: Entry, episodes: list[Episode], digest: str) -> About:
        """Raises TaskError if no episode yields any."""
        leaks, distinct = Leaks.of(entry), dict[tuple[str, ...], Episode]()
        for episode in sorted(episodes, key=lambda episode: episode.rank):
            distinct.setdefault(tuple(step.action for step in episode.steps), episode)
        with closing(Trials(partial(self.new_env, entry), self.options, leaks)) as trials:
            if trials.untouched_passes():
                raise TaskError("an untouched sandbox passes, so no solution can be proved")
            for episode in list(distinct.values())[:_MOST_EPISODES]:
                try:
                    kind, size, files = from_episode(episode, trials, self.method)
                except NoGoldError as reason:
                    result.refused[episode.sample] = str(reason)
                    continue
                origin = entry.id, digest, episode.sample
                store.save(files, about := About(*origin, kind, size, leaks.paths, self.override))
                return about
        raise TaskError("; ".join(f"sample {n} {why}" for n, why in result.refused.items()))


def _note(error: TmaxGymError, result: Gold) -> None:
    result.problem, result.machine_failed = str(error), isinstance(error, SandboxError)


def _options(run: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    then = read_about(run)["settings"].get("options") or {}
    for name in _PERMISSIONS:
        if then.get(name) and name not in given:
            report(f"the run had {name}={then[name]}. Give that again if its episodes need it")
    options = {name: then[name] for name in _INHERITED if name in then} | dict(given)
    parse_options(options)
    return options
