import json
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_install_works_outside_the_checkout(tmp_path, source):
    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    package = f"git+file://{CHECKOUT}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", CHECKOUT)
        (package,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--quiet", "--no-compile", package)
    assert json.loads(run("venv/bin/tmax-gym", "demo", "--json"))["reward"] == 1
    assert "8 of 8" in run("venv/bin/tmax-gym", "check", "starter")
