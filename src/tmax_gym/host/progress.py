"""Progress lines for slow, one-time work."""

import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from a task or an agent, without anything that a terminal would act on."""
    return _CONTROL.sub("\ufffd", text)


def report(message: str) -> None:
    print(f"tmax-gym: {printable(message)}", file=sys.stderr, flush=True)
