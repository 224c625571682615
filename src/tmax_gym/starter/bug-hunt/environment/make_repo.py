"""Build /app/parking. Fixed dates and identities give the same commit hashes on every build."""

import os
import subprocess
from pathlib import Path

REPO = Path("/app/parking")
README = """\
# Parking fees

`python3 fee.py MINUTES` prints the fee for a stay, in cents.

- Every started hour costs 250: 60 minutes are one hour, and 61 are two.
"""
PROGRAM = """\
import argparse
import math

HOURLY = 250


def fee(minutes):
    return math.ceil(minutes / 60) * HOURLY


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("minutes", type=int)
    args = parser.parse_args()
    print(fee(args.minutes))
"""
# Each commit: its subject, replacements in fee.py, and a rule to append to the README.
HISTORY = [
    ("Add the fee calculator", {}, ""),
    (
        "Make short stays free",
        {
            "HOURLY = 250\n": "HOURLY = 250\nGRACE = 15\n",
            "def fee(minutes):\n": (
                "def fee(minutes):\n    if minutes <= GRACE:\n        return 0\n"
            ),
        },
        "A stay of 15 minutes or less in all is free.",
    ),
    (
        "Move rounding into a helper",
        {
            "math.ceil(minutes / 60) * HOURLY": "hours(minutes) * HOURLY",
            "def fee(": "def hours(n):\n    return math.ceil(n / 60)\n\n\ndef fee(",
        },
        "",
    ),
    (
        "Cap the fee for each day",
        {
            "GRACE = 15\n": "GRACE = 15\nDAILY = 1800\n",
            "    return hours(minutes) * HOURLY": (
                "    days, rest = divmod(minutes, 24 * 60)\n"
                "    return days * DAILY + min(hours(rest) * HOURLY, DAILY)"
            ),
        },
        "Every full 24 hours cost 1800. The time left over costs the hourly rate, up to 1800.",
    ),
    (
        "Drop an import",
        {"import math\n": "", "math.ceil(n / 60)": "n // 60 + 1"},
        "",
    ),
    (
        "Give members a discount",
        {
            "    args =": '    parser.add_argument("--member", action="store_true")\n    args =',
            "    print(fee(args.minutes))": (
                "    total = fee(args.minutes)\n"
                "    print(total * 80 // 100 if args.member else total)"
            ),
        },
        "With `--member`, the total is 20% lower.",
    ),
    (
        "Use clearer names",
        {"hours(n)": "hours(minutes)", "n // 60": "minutes // 60", "hours(": "started_hours("},
        "",
    ),
    (
        "Describe the command",
        {"ArgumentParser()": 'ArgumentParser(description="Print a parking fee in cents.")'},
        "",
    ),
]


def git(*arguments, **variables):
    subprocess.run(["git", *arguments], cwd=REPO, env=os.environ | variables, check=True)


REPO.mkdir()
git("init", "--quiet", "--initial-branch=main")
git("config", "user.name", "Billing Team")
git("config", "user.email", "billing@example.invalid")
git("config", "core.pager", "cat")

program, readme = PROGRAM, README
for day, (subject, replacements, rule) in enumerate(HISTORY, start=1):
    for old, new in replacements.items():
        program = program.replace(old, new)
    if rule:
        readme += f"- {rule}\n"
    (REPO / "fee.py").write_text(program)
    (REPO / "README.md").write_text(readme)
    date = f"2024-04-{day:02}T10:00:00+00:00"
    git("add", "--all")
    git("commit", "--quiet", "--message", subject, GIT_AUTHOR_DATE=date, GIT_COMMITTER_DATE=date)
