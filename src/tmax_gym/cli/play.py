import re
import subprocess
import sys
from typing import Annotated

import typer

import tmax_gym
from tmax_gym.cli.groups import with_groups
from tmax_gym.cli.options import EnvOptions
from tmax_gym.cli.printing import say

_UNFINISHED = re.compile(r"unexpected end of file|unexpected EOF|delimited by end-of-file")


@with_groups
def play(
    task: Annotated[str, typer.Argument(help="A task's folder or id.")] = "hello-world",
    interactive: Annotated[
        bool, typer.Option("--interactive", help="Let commands ask for input.")
    ] = False,
    *,
    options: EnvOptions,
) -> None:
    """Be the agent: type commands, then `submit` or Ctrl-D to be graded."""
    from tmax_gym.envs.env import TerminalEnv
    from tmax_gym.envs.episode import Step
    from tmax_gym.envs.registration import find_task
    from tmax_gym.envs.transcript import describe_step

    if sys.stdin.isatty():
        import readline  # noqa: F401  (Importing it gives input() editing and history.)

    with TerminalEnv(find_task(task), max_steps=None, interactive=interactive, **options) as env:
        say(env.reset()[0].rstrip() + "\n\n(Type `submit` or Ctrl-D to be graded.)")
        ended = waiting = False
        while not ended:
            action = _read_answer() if waiting else _read_command()
            output, reward, ended, truncated, info = env.step(action)
            waiting = info.get("waiting", False)
            if text := describe_step(Step(output, info, reward, ended, truncated)):
                say(text)
    say(info["verifier_log"].rstrip())


def _read_command() -> str:
    lines: list[str] = []
    try:
        while not lines or _is_unfinished("\n".join(lines)):
            lines.append(input("> " if lines else "$ "))
    except EOFError:
        print()
    return tmax_gym.SUBMIT if lines in ([], ["submit"]) else "\n".join(lines)


def _read_answer() -> str:
    """Ctrl-C and Ctrl-D go to the program that is waiting."""
    try:
        answer = input("> ")
    except KeyboardInterrupt:
        print()
        return "C-c"
    except EOFError:
        print()
        return "C-d" if sys.stdin.isatty() else tmax_gym.SUBMIT
    return tmax_gym.SUBMIT if answer == "submit" else answer


def _is_unfinished(command: str) -> bool:
    """Asks bash, which with -n runs nothing."""
    parsed = subprocess.run(
        ["bash", "-n"], input=command, capture_output=True, errors="replace", env={"LC_ALL": "C"}
    )
    return command.endswith("\\") or bool(_UNFINISHED.search(parsed.stderr))
