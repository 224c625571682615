"""Starts a new task, and packs finished ones for a hub."""

import gzip
import io
import shutil
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tmax_gym.errors import SandboxError, TaskError
from tmax_gym.tasks.entries import Entry
from tmax_gym.tasks.files import MAX_BYTES, link_stays_inside
from tmax_gym.tasks.members import Member, is_by_product
from tmax_gym.tasks.packs import members_of

_TEMPLATE = Path(__file__).parents[1] / "template"
_GROUP_BYTES = 32 << 20


def new_task(folder: Path) -> None:
    """A small task that passes `tmax-gym check`. Its id comes from the folder's name."""
    try:
        if folder.exists() and any(folder.iterdir()):
            raise TaskError(f"{folder} is not empty")
        litter = shutil.ignore_patterns("__pycache__")
        shutil.copytree(
            _TEMPLATE, folder, ignore=litter, copy_function=shutil.copyfile, dirs_exist_ok=True
        )
        for script in folder.glob("*/*.sh"):
            script.chmod(0o755)
    except OSError as error:
        raise TaskError(f"cannot write {folder}: {error}") from None


def pack_tasks(entries: Sequence[Entry], out: Path) -> None:
    """Rows of `path` and `task_binary`. The same files give the same bytes, on any machine."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema([("path", pa.string()), ("task_binary", pa.binary())])
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=out.parent) as work:
            draft = Path(work, "tasks.parquet")
            with pq.ParquetWriter(
                draft, schema, use_dictionary=False, write_statistics=False
            ) as to:
                for rows in _groups(sorted(entries, key=lambda entry: entry.id)):
                    to.write_table(pa.Table.from_pylist(rows, schema))
            draft.replace(out)
    except OSError as error:
        raise SandboxError(f"cannot write {out}: {error}") from None


def _groups(entries: Iterable[Entry]) -> Iterator[list[dict[str, object]]]:
    rows: list[dict[str, object]] = []
    size = 0
    for entry in entries:
        with members_of(entry) as members:
            data = _archive(entry, members)
        rows.append({"path": f"{entry.id}.tar.gz", "task_binary": data})
        if (size := size + len(data)) > _GROUP_BYTES:
            yield rows
            rows, size = [], 0
    if rows:
        yield rows


def _archive(entry: Entry, members: Iterable[Member]) -> bytes:
    data = io.BytesIO()
    with gzip.GzipFile("", "wb", 6, data, 0) as packed, tarfile.open(None, "w", packed) as tar:
        add_to_archive(tar, entry, members)
    return data.getvalue()


def add_to_archive(
    tar: tarfile.TarFile, entry: Entry, members: Iterable[Member], prefix: str = ""
) -> None:
    """No times, no owners, and of the mode only the run bit. A folder is listed only if empty."""
    kept = sorted((m for m in members if not is_by_product(m.path)), key=lambda m: m.path)
    if sum(member.size for member in kept) > MAX_BYTES:
        raise TaskError(f"{entry.id} is larger than the limit of {MAX_BYTES:,} bytes")
    filled = {member.path.rpartition("/")[0] for member in kept}
    for member in kept:
        info, content = tarfile.TarInfo(prefix + member.path), member.read(MAX_BYTES)
        info.mode, info.size = 0o755 if member.mode & 0o100 else 0o644, len(content)
        if member.link:
            if not link_stays_inside(member.path, member.link):
                raise TaskError(f"{entry.id}/{member.path} is a link that leaves the task")
            info.type, info.linkname, info.mode = tarfile.SYMTYPE, member.link, 0o644
        elif member.content is None:
            if member.path in filled:
                continue
            info.type = tarfile.DIRTYPE
        tar.addfile(info, io.BytesIO(content))
