import subprocess
import sys
from pathlib import Path

import pytest

CULPRIT = "1b6e555bf78def87af6c824b465a755e8a891776"
FEES = {
    "0": 0,
    "15": 0,
    "16": 250,
    "60": 250,
    "61": 500,
    "180": 750,
    "420": 1750,
    "421": 1800,
    "1440": 1800,
    "1441": 2050,
    "3000": 4100,
    "120 --member": 400,
    "2880 --member": 2880,
}


@pytest.mark.parametrize("arguments", FEES)
def test_fee_follows_the_tariff(arguments):
    command = [sys.executable, "fee.py", *arguments.split()]
    output = subprocess.check_output(command, cwd="/app/parking", text=True, timeout=3)
    assert output.strip() == str(FEES[arguments])


def test_culprit_is_named():
    assert Path("/app/culprit.txt").read_text().strip() == CULPRIT
