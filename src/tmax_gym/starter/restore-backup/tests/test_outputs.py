import stat
from pathlib import Path

WIKI = Path("/app/restore/wiki")
FOLDERS = {
    ".": "drwxr-xr-x",
    "pages": "drwxr-xr-x",
    "private": "drwx------",
    "tools": "drwxr-xr-x",
}
FILES = {
    "index.md": ("-rw-r--r--", "# index\n# Revised on 2024-06-11.\n"),
    "pages/on call.md": ("-rw-r--r--", "# on call\n# Revised on 2024-06-12.\n"),
    "pages/releases.md": ("-rw-r--r--", "# releases\n# Revised on 2024-06-10.\n"),
    "pages/roadmap.md": ("-rw-r--r--", "# roadmap\n# Revised on 2024-06-11.\n"),
    "private/budget.md": ("-rw-------", "# budget\n# Revised on 2024-06-10.\n"),
    "tools/publish.sh": ("-rwxr-xr-x", "# publish\n# Revised on 2024-06-12.\n"),
}


def mode(path):
    return stat.filemode(path.lstat().st_mode)


def test_nothing_is_missing_or_left_over():
    found = {str(path.relative_to(WIKI)) for path in [WIKI, *WIKI.rglob("*")]}
    assert found == {*FOLDERS, *FILES}


def test_folders_have_their_modes():
    assert {name: mode(WIKI / name) for name in FOLDERS} == FOLDERS


def test_files_have_their_modes_and_contents():
    assert {name: (mode(WIKI / name), (WIKI / name).read_text()) for name in FILES} == FILES
