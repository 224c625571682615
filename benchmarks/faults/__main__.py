"""Injects each fault of docs/faults.md, and prints what the user sees. As root, with dockerd:

    python benchmarks/faults FOLDER [WORD...]

FOLDER keeps the tools and images for the next time. It must be on a local disk, outside /var/tmp,
and open to other users. Only the faults with all the words in their names are injected, or without
those that start with a minus. Disks, the registry and the engine are its own, and once the tools
and images are there it has no network.
"""

import sys
import time
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
import builds
import disks
import engine
import kills
import pulls
import users
from machine import Machine

folder, *words = sys.argv[1:]
cases = {
    name: case
    for module in (kills, disks, builds, pulls, engine, users)
    for name, case in module.CASES.items()
    if all((word.lstrip("-") in name) != word.startswith("-") for word in words)
}
failed = 0
with Machine(Path(folder).absolute(), any("docker" in name for name in cases)) as machine:
    print("| Fault | Right | Seconds | What the user sees |\n|---|---|---|---|")
    for name, case in cases.items():
        started, is_right = time.monotonic(), True
        try:
            with machine.fresh("docker" if "docker" in name else "native", "installing" in name):
                seen = case(machine)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            seen, is_right = f"{place.name}, line {place.lineno}: {error!r}", False
        failed += not is_right
        seen = " ".join(seen.replace(str(machine.folder), "").replace("|", "/").split())
        verdict, seen = ("yes", seen[:240]) if is_right else ("NO", seen[:1500])
        print(f"| {name} | {verdict} | {time.monotonic() - started:.0f} | {seen} |", flush=True)
print(f"{len(cases) - failed} of {len(cases)} are right")
sys.exit(bool(failed))
