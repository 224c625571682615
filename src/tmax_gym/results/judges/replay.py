"""Plays episodes' commands again, for the files that they have left."""

import posixpath
import re
import shlex
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomli_w

from tmax_gym.curation.run_tasks import Finder, UnreadableSourceError
from tmax_gym.envs.registration import Sources
from tmax_gym.errors import TaskError
from tmax_gym.results.judges.cases import LISTING, TEXTS
from tmax_gym.rollout.collecting import collect
from tmax_gym.runs.folder import read_about, read_run
from tmax_gym.runs.records import Record
from tmax_gym.tasks.config import read_config
from tmax_gym.tasks.entries import Entry
from tmax_gym.tasks.files import is_inside
from tmax_gym.tasks.model import ARTIFACTS_FOLDER
from tmax_gym.tasks.packs import unpacked

SNAPSHOT = f"{ARTIFACTS_FOLDER[1:]}/.tmax-gym"  # Within an episode's artifacts.
# A run may be somebody else's, so what it has allowed its sandboxes is not taken over.
_TAKEN_OVER = "benchmark_mode", "command_timeout", "network", "limits", "reward_key"
_PATH = re.compile(r"(?<![\w/.:~])/[\w.@+-][\w./@+-]{0,200}")
_MOST_PATHS = 50


@dataclass(frozen=True)
class Replayed:
    folder: Path | None = None
    problem: str = ""  # Completes "3 episodes ...".
    fault: str = ""


def replay_episodes(
    run: Path, episodes: Iterable[tuple[str, Record]], work: Path, tasks: Sources, **options: Any
) -> dict[str, Replayed]:
    """By the episodes' names. A replay counts only if the verifier decides as it did before."""
    finder, results, passed = _Tasks(tasks, work / "tasks"), {}, {}
    entries, commands, modes = [], {}, set()
    for name, record in episodes:
        if not (entry := finder.prepared(record)):
            results[name] = Replayed(problem="whose task is gone or has changed")
            continue
        entries.append(replace(entry, id=name))
        commands[name] = [step["action"] for step in record.get("steps", ())]
        passed[name] = record["reward"] >= 1
        modes.add(record.get("reset_info", {}).get("mode"))
    if not entries:
        return results
    before = read_about(run)["settings"].get("options", {})
    settings = {key: before[key] for key in _TAKEN_OVER if key in before}
    settings |= {mode: mode in modes for mode in ("interactive", "keystrokes")}
    settings |= {"max_steps": None, "artifacts_dir": work / "artifacts", "retry_failed": True}
    arguments = {"commands": commands}
    collect(entries, "replay", out=work / "run", agent_args=arguments, **settings | options)
    for record in read_run(work / "run"):
        results[record["task_id"]] = _result(record, passed[record["task_id"]])
    return results


def _result(record: Record, passed: bool) -> Replayed:
    if record["reward"] is None:
        return Replayed(problem="whose replay has a fault", fault=record["error"])
    if (record["reward"] >= 1) != passed:
        return Replayed(problem="whose replay ended otherwise")
    folder = Path(record["final_info"]["artifacts"])
    if not ((listing := folder / SNAPSHOT / LISTING).is_file() and is_inside(listing, folder)):
        return Replayed(problem="whose files could not be taken")
    return Replayed(folder)


class _Tasks:
    """Copies of the episodes' tasks, each with a hook that takes a snapshot before the tests."""

    def __init__(self, sources: Sources, folder: Path) -> None:
        self._finder, self._folder = Finder(sources or None), folder
        self._prepared: dict[tuple[str, str], Entry | None] = {}
        shutil.rmtree(folder, ignore_errors=True)

    def prepared(self, record: Record) -> Entry | None:
        if (key := (record["task_id"], record.get("task_digest", ""))) not in self._prepared:
            entry = self._find(record)
            self._prepared[key] = entry and self._copy(entry, record)
        return self._prepared[key]

    def _find(self, record: Record) -> Entry | None:
        try:
            return self._finder.find(record)
        except UnreadableSourceError as error:
            hint = "Name the tasks, or do without the replay"
            raise TaskError(f"cannot replay {record['task_id']}. {hint}: {error}") from None
        except TaskError:
            return None

    def _copy(self, entry: Entry, record: Record) -> Entry:
        folder = self._folder / str(len(self._prepared))
        shutil.copytree(unpacked(entry), folder, symlinks=True)
        config = read_config(path := folder / "task.toml")
        named = (posixpath.normpath(p.rstrip(".")) for p in _PATH.findall(record["instruction"]))
        skills = config.environment.skills_dir or ""
        arguments = [f"/{SNAPSHOT}", skills, *list(dict.fromkeys(named))[:_MOST_PATHS]]
        script = f"set -- {shlex.join(arguments)}\n{(TEXTS / 'snapshot.bash').read_text()}"
        table = config.model_dump(mode="json", exclude={"metadata"}, exclude_none=True)
        # First, since what the task's own hooks write is not the agent's work.
        table["verifier"]["collect"].insert(0, {"user": "0", "timeout_sec": 300, "command": script})
        folder.chmod(0o755)  # The source may be read-only.
        path.unlink()
        path.write_bytes(tomli_w.dumps(table).encode())
        # A set of its own, so that its peaks are not taken for those of the source's tasks.
        return replace(entry, folder=str(folder), pack="", task_set=f"{entry.task_set} (replayed)")
