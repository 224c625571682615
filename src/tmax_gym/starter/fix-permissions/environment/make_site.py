"""Lay out /app/site with scrambled modes."""

from pathlib import Path

SITE = Path("/app/site")
FILES = {
    "bin/deploy": (0o644, "#!/bin/bash\necho deploying\n"),
    "bin/nightly report.py": (0o666, "#!/usr/bin/env python3\nprint('report')\n"),
    "bin/settings.sh": (0o777, "# Sourced by other scripts.\nWORKERS=4\n"),
    "conf/site.ini": (0o666, "[site]\ntitle = Parts shop\n"),
    "conf/tls/site.key": (0o644, "placeholder key\n"),
    "conf/tls/site.key.txt": (0o600, "Renew the key every spring.\n"),
    "public/index.html": (0o777, "<h1>Parts shop</h1>\n"),
    "public/help pages/scripts.txt": (0o755, "Start each script with\n#!/bin/bash\n"),
    "secrets/database.txt": (0o644, "placeholder password\n"),
    "secrets/old/rotate.sh": (0o777, "#!/bin/bash\necho rotating\n"),
    "uploads/invoice 17.txt": (0o600, "Two boxes of hinges\n"),
    "uploads/inbox/run-me.sh": (0o777, "#!/bin/bash\necho uploaded\n"),
    "uploads/inbox/partner.key": (0o666, "placeholder key\n"),
}

for name, (mode, text) in FILES.items():
    path = SITE / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
for folder in [SITE, *filter(Path.is_dir, SITE.rglob("*"))]:
    folder.chmod(0o777)

licence = Path("/app/vendor/licence.txt")
licence.parent.mkdir()
licence.write_text("One site, one year.\n")
licence.chmod(0o440)
(SITE / "conf/licence.txt").symlink_to(licence)
