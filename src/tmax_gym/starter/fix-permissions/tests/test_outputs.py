import stat
from pathlib import Path

SITE = Path("/app/site")
LINK = "conf/licence.txt"
TARGET = Path("/app/vendor/licence.txt")
FOLDERS = {
    ".": "755",
    "bin": "755",
    "conf": "755",
    "conf/tls": "755",
    "public": "755",
    "public/help pages": "755",
    "secrets": "700",
    "secrets/old": "700",
    "uploads": "1777",
    "uploads/inbox": "755",
}
FILES = {
    "bin/deploy": ("755", "#!/bin/bash\necho deploying\n"),
    "bin/nightly report.py": ("755", "#!/usr/bin/env python3\nprint('report')\n"),
    "bin/settings.sh": ("644", "# Sourced by other scripts.\nWORKERS=4\n"),
    "conf/site.ini": ("644", "[site]\ntitle = Parts shop\n"),
    "conf/tls/site.key": ("600", "placeholder key\n"),
    "conf/tls/site.key.txt": ("644", "Renew the key every spring.\n"),
    "public/index.html": ("644", "<h1>Parts shop</h1>\n"),
    "public/help pages/scripts.txt": ("644", "Start each script with\n#!/bin/bash\n"),
    "secrets/database.txt": ("600", "placeholder password\n"),
    "secrets/old/rotate.sh": ("600", "#!/bin/bash\necho rotating\n"),
    "uploads/invoice 17.txt": ("644", "Two boxes of hinges\n"),
    "uploads/inbox/run-me.sh": ("644", "#!/bin/bash\necho uploaded\n"),
    "uploads/inbox/partner.key": ("600", "placeholder key\n"),
}


def mode(path):
    return f"{stat.S_IMODE(path.lstat().st_mode):o}"


def test_nothing_was_added_or_removed():
    found = {str(path.relative_to(SITE)) for path in [SITE, *SITE.rglob("*")]}
    assert found == {*FOLDERS, *FILES, LINK}


def test_folders_follow_the_policy():
    assert {name: mode(SITE / name) for name in FOLDERS} == FOLDERS


def test_files_follow_the_policy_and_keep_their_text():
    assert {name: (mode(SITE / name), (SITE / name).read_text()) for name in FILES} == FILES


def test_link_and_its_target_are_untouched():
    assert (SITE / LINK).readlink() == TARGET
    assert mode(TARGET) == "440"
