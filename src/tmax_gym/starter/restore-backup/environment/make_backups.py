"""Write GNU incremental archives directly: tar itself would detect changes by the build's clock."""

import io
import tarfile
from datetime import datetime
from pathlib import Path, PurePosixPath

BACKUPS = Path("/app/backups")
DUMPDIR = b"D"  # GNU's entry type for a folder together with a list of what it holds.
FULL = {"2024-06-08", "2024-06-10", "2024-06-14"}
CHANGES = {
    "2024-06-08": [
        "index.md",
        "pages/on call.md",
        "pages/printers.md",
        "pages/releases.md",
        "drafts/roadmap.md",
        "tools/publish.sh",
    ],
    "2024-06-09": ["index.md", "pages/travel.md"],
    "2024-06-10": ["pages/releases.md", "private/budget.md"],
    "2024-06-11": ["index.md", "pages/on call.md", "pages/roadmap.md", "pages/scratch.md"],
    "2024-06-12": ["pages/on call.md", "tools/publish.sh"],
    "2024-06-13": ["index.md", "pages/releases.md"],
    "2024-06-14": ["pages/incident.md"],
}
DELETIONS = {
    "2024-06-09": ["pages/printers.md"],
    "2024-06-11": ["drafts/roadmap.md", "pages/travel.md"],
    "2024-06-12": ["pages/scratch.md"],
    "2024-06-13": ["pages/roadmap.md", "private/budget.md"],
}


def add(archive, day, path, data, kind=tarfile.REGTYPE):
    entry = tarfile.TarInfo(f"{path}/" if kind == DUMPDIR else str(path))
    entry.type, entry.size = kind, len(data)
    entry.mtime = int(datetime.fromisoformat(f"{day}T12:00:00+00:00").timestamp())
    entry.mode = 0o755 if kind == DUMPDIR or path.suffix == ".sh" else 0o644
    if "private" in path.parts:
        entry.mode &= 0o700
    archive.addfile(entry, io.BytesIO(data))


def back_up(day, files, changed):
    kind, stored = ("full", set(files)) if day in FULL else ("incr", changed)
    folders = {folder for path in files for folder in path.parents[:-1]}
    # In a folder's list, D marks a folder, Y a file in this archive and N an unchanged file.
    marks = dict.fromkeys(files, "N") | dict.fromkeys(stored, "Y") | dict.fromkeys(folders, "D")
    name = BACKUPS / f"wiki-{kind}-{day}.tar.gz"
    with tarfile.open(name, "w:gz", format=tarfile.GNU_FORMAT) as archive:
        for folder in sorted(folders):
            listing = [f"{marks[p]}{p.name}\0" for p in sorted(marks) if p.parent == folder]
            add(archive, day, folder, "".join([*listing, "\0"]).encode(), DUMPDIR)
        for path in sorted(stored):
            add(archive, day, path, files[path])


BACKUPS.mkdir()
files = {}
for day, names in CHANGES.items():
    changed = {PurePosixPath("wiki", name) for name in names}
    for path in changed:
        text = f"# {path.stem}\n# Revised on {day}.\n"
        files[path] = b"" if day == "2024-06-13" else text.encode()
    for name in DELETIONS.get(day, []):
        del files[PurePosixPath("wiki", name)]
    back_up(day, files, changed)
