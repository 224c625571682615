"""Makes a training file, a Harbor job or a leaderboard submission of runs."""

import inspect
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tmax_gym.results.rl import NO_IDS, Groups
from tmax_gym.results.sft import Conversations
from tmax_gym.results.trials.of_runs import damage_faults, with_every_key
from tmax_gym.results.writers import writing
from tmax_gym.runs import folder
from tmax_gym.runs.index import Runs, by_task, run_folders
from tmax_gym.runs.records import Record
from tmax_gym.tasks import verdicts

if TYPE_CHECKING:
    from tmax_gym.results.leaderboard.writing import Written

_FORMATS: dict[str, type[Conversations | Groups]] = {"sft": Conversations, "rl": Groups}


@dataclass
class Exported:
    episodes: int = 0
    kept: int = 0
    rows: int = 0
    dropped: Counter[str] = field(default_factory=Counter)  # By the first reason that applies.

    def __str__(self) -> str:
        reasons = ", ".join(f"{count:,} {why}" for why, count in self.dropped.most_common())
        text = f"kept {self.kept:,} of {self.episodes:,} episodes"
        text += f". Dropped: {reasons}" * bool(reasons)
        if NO_IDS in self.dropped:
            text += (
                ". Ids come only from a server that returns them, such as vLLM or SGLang, or from "
                "the wrapper TokenIds. They are never made from text"
            )
        return text


def export(
    runs: Runs,
    format: str,
    out: str | os.PathLike[str],
    *,
    benchmarks: bool = False,
    leaks: bool = False,
    **options: Any,
) -> "Exported | Written":
    """Writes nothing if no episode is kept. Raises ValueError for bad options, else RunError.

    The formats harbor and leaderboard write a folder, keep every episode, and give a `Written`.
    """
    if format.lower() in ("harbor", "leaderboard"):
        return _export_folder(runs, format.lower(), Path(out).expanduser(), options)
    if not (kind := _FORMATS.get(format.lower())):
        raise ValueError(f"the format is sft, rl, harbor or leaderboard, not {format!r}")
    _require_options(format, kind, options)
    maker, path, result = kind(**options), Path(out).expanduser(), Exported()
    if path.name in (folder.ABOUT, folder.TASKS, folder.EPISODES) and (
        path.with_name(folder.ABOUT).exists()
    ):
        raise ValueError(f"{path} belongs to a run. Choose another name")
    folders = run_folders(runs)
    leaky = set[str]() if leaks else verdicts.leaky_digests()

    def usable(records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            result.episodes += 1
            if record.get("reward") is None:
                result.dropped["without a reward"] += 1
            elif record.get("benchmark") and not benchmarks:
                result.dropped["of benchmark tasks"] += 1
            elif record.get("task_digest") in leaky:
                result.dropped["of tasks with a proved leak"] += 1
            else:
                yield with_every_key(record)

    with writing(path, maker.schema) as write:
        for records in by_task(folders):
            with damage_faults("a record"):
                for row in maker.rows(usable(records), result.dropped):
                    write(row)
                    result.rows += 1
    result.dropped = +result.dropped
    result.kept = result.episodes - result.dropped.total()
    return result


def _export_folder(runs: Runs, format: str, out: Path, options: dict[str, Any]) -> "Written":
    from tmax_gym.results.leaderboard.writing import write_job, write_submission

    write: Callable[..., Written] = write_job if format == "harbor" else write_submission
    _require_options(format, write, options)
    given = map(Path, [runs] if isinstance(runs, str | os.PathLike) else runs)
    if not (folders := {path.resolve(): path for path in map(Path.expanduser, given)}):
        raise ValueError("no run was given")
    return write(list(folders.values()), out, **options)


def _require_options(format: str, taker: Callable[..., object], options: dict[str, Any]) -> None:
    if unknown := options.keys() - inspect.signature(taker).parameters.keys():
        raise ValueError(f"the format {format} has no option {min(unknown)}")
