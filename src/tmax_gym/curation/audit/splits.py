"""Writes audited tasks in the layout of Tmax-Tasks-Clean, which is one of our sources."""

import json
import os
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tmax_gym.envs.registration import Sources, find_tasks
from tmax_gym.errors import SandboxError, TaskError
from tmax_gym.runs.records import PEAK_COLUMNS
from tmax_gym.tasks.authoring import add_to_archive
from tmax_gym.tasks.entries import Entry
from tmax_gym.tasks.filters import plain
from tmax_gym.tasks.findings import FINDINGS, Report
from tmax_gym.tasks.gold import read_about
from tmax_gym.tasks.harbor import load_entry, read_instruction
from tmax_gym.tasks.members import Member, read_folder
from tmax_gym.tasks.packs import unpacked

SPLITS = "train", "checking", "rejected"
_ARCHIVE = "audited_tasks.tar"
_TYPES = {
    "string": "task_id tb_domain image instruction split_role solver audit_verdict "
    f"audit_v4_verdict trace gold_type audit_problem {FINDINGS} verdict",
    "float64": "passrate audit_confidence peak_ram_mb peak_disk_mb peak_ram_task_mb ram_env_mb "
    "disk_env_mb peak_disk_task_mb",
    "int64": "n_judge_passes",
    "bool": "usable_now salvageable ram_at_ceiling disk_at_ceiling gold_verified gold_invalid "
    "grader_timing_sensitive judge_disagreement ever_flagged_answer_leak unguarded_image_oracle "
    "plaintext_image_oracle proved_leak model_labelled",
}
_COLUMNS = {name: kind for kind, names in _TYPES.items() for name in names.split()}


def require_room(out: Path) -> None:
    """Raises ValueError unless it is new, empty, or what an audit has written."""
    if out.exists() and not (
        out.is_dir() and ((out / _ARCHIVE).exists() or not any(out.iterdir()))
    ):
        raise ValueError(f"{out} is not an empty folder, and not an audited set")


def write_splits(
    tasks: Sources,
    reports: Sequence[Report],
    out: str | os.PathLike[str],
    pass_rates: Mapping[str, float] = {},
) -> dict[str, int]:
    """Those of the tasks that have a report and can be read. Returns the size of each split."""
    import pyarrow.parquet as pq

    require_room(out := Path(out).expanduser())
    by_id = {report.task_id: report for report in reports}
    entries = [entry for entry in find_tasks(tasks) if entry.id in by_id and not entry.problem]
    rows = [_row(entry, by_id[entry.id], pass_rates.get(entry.id)) for entry in entries]
    table, roles = _table(rows), [row["split_role"] for row in rows]
    try:
        (out / "splits").mkdir(parents=True, exist_ok=True)
        (out / _ARCHIVE).touch()  # So that the next try may write here, should this one fail.
        with tempfile.TemporaryDirectory(prefix=".", dir=out) as work:
            with tarfile.open(Path(work, _ARCHIVE), "w") as archive:
                for entry in entries:
                    add_to_archive(archive, entry, _members(entry), f"tasks/{entry.id}/")
            for split in SPLITS:
                part = table.filter([role == split for role in roles]) if rows else table
                pq.write_table(part, Path(work, f"{split}.parquet"))
            for draft in Path(work).iterdir():
                draft.replace(out / ("" if draft.name == _ARCHIVE else "splits") / draft.name)
    except OSError as error:
        raise SandboxError(f"cannot write {out}: {error}") from None
    return {split: roles.count(split) for split in SPLITS}


def _row(entry: Entry, report: Report, pass_rate: float | None) -> dict[str, Any]:
    own = {k: v for k, v in entry.metadata.items() if k != "split" and not k.endswith("_at_least")}
    measured: dict[str, Any] = {}
    for step in report.steps.values():
        measured |= _with_higher_peaks(measured, step["measured"])
    votes = [vote["verdict"] for step in report.steps.values() for vote in step.get("votes", ())]
    solved, findings = measured.pop("solution_reward", None), report.findings
    programs = [finding for finding in findings if finding.kind == "reference_program"]
    split = _split(report, own)
    ours = {
        "task_id": entry.id,
        "tb_domain": own.get("tb_domain") or own.get("domain") or own.get("category"),
        "instruction": _instruction(entry),
        "benchmark": entry.benchmark,
        "split_role": split,
        "usable_now": split == "train",
        "salvageable": False,
        "audit_verdict": report.verdict,
        "audit_problem": report.problem,
        FINDINGS: json.dumps([asdict(finding) for finding in findings]),
        "gold_type": _gold_type(entry)
        or ("none" if solved is None else own.get("gold_type") or "procedural"),
        "gold_verified": (solved or 0) >= 1,
        "gold_invalid": solved is not None and solved < 1,
        "grader_timing_sensitive": any(f.kind == "fails_under_load" for f in findings),
        "ever_flagged_answer_leak": own.get("ever_flagged_answer_leak") is True
        or "answer_leak" in (report.verdict, own.get("audit_verdict"), *votes),
        "unguarded_image_oracle": bool(programs) or own.get("unguarded_image_oracle") is True,
        **({} if pass_rate is None else {"passrate": pass_rate}),
    }
    return own | _with_higher_peaks(own, measured) | report.columns | ours


def _split(report: Report, own: Mapping[str, Any]) -> str:
    if report.verdict == "clean":  # Its source's judges may know of what behaviour cannot show.
        is_doubted = own.get("usable_now") is False and FINDINGS not in own
        is_flagged = plain(own.get("audit_verdict")) not in ("", "clean")
        return "checking" if is_doubted or is_flagged else "train"
    is_open = report.model_labelled or report.verdict in (None, "ambiguous")
    return "checking" if is_open else "rejected"


def _with_higher_peaks(known: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Without those of its peaks that are lower: a sandbox that does little needs little."""
    lower = [
        kind
        for kind in ("ram", "disk")
        if isinstance(old := known.get(f"peak_{kind}_mb"), int | float)
        if old > new.get(f"peak_{kind}_mb", 0)
    ]
    dropped = [name for name in PEAK_COLUMNS if any(kind in name for kind in lower)]
    return {name: value for name, value in new.items() if name not in dropped}


def _members(entry: Entry) -> list[Member]:
    """With the solution that was audited, which may be kept elsewhere."""
    members = list(read_folder(str(folder := unpacked(entry))))
    with suppress(TaskError):
        if (solution := load_entry(entry).solution_script.parent) != folder / "solution":
            members = [member for member in members if not member.path.startswith("solution/")]
            members += read_folder(str(solution), below="solution/")
    return members


def _gold_type(entry: Entry) -> str | None:
    """If its solution was made from an episode."""
    try:
        about = read_about(load_entry(entry).solution_script.parent)
    except TaskError:
        return None
    return about.gold_type if about else None


def _instruction(entry: Entry) -> str | None:
    try:
        return read_instruction(unpacked(entry))
    except TaskError:
        return None  # Its report says so.


def _table(rows: Sequence[Mapping[str, Any]]) -> Any:
    """A column whose values have no type in common becomes text."""
    import pyarrow as pa

    def column(name: str) -> Any:
        values = [row.get(name) for row in rows]
        kind = pa.type_for_alias(_COLUMNS[name]) if name in _COLUMNS else None
        if not any(isinstance(value, dict) for value in values):  # Their keys would be mixed.
            with suppress(pa.ArrowException, OverflowError, UnicodeError):
                return pa.array(values, kind)
        as_text = (
            v if v is None or (isinstance(v, str) and v.isascii()) else json.dumps(v, default=str)
            for v in values
        )
        return pa.array(as_text, pa.string())

    names = dict.fromkeys([*_COLUMNS, *(name for row in rows for name in row)])
    return pa.table({name: column(name) for name in names})
