"""Replays recorded agent commands without a network, and checks that the terminal holds.

    python benchmarks/replay.py TASK_FOLDER EPISODES.jsonl [COMMANDS]

Each line of the file is {"commands": [...]}. After every command a probe prints a number of its
own, which must come back under the probe's step and no other.
"""

import json
import random
import re
import sys
import time
from collections import Counter
from pathlib import Path

import gymnasium as gym

import tmax_gym

TIMEOUT, GRACE = 3, 2


def replay(env, commands, counts):
    env.reset()
    background_jobs = False
    for command in commands:
        started = time.monotonic()
        output, _, ended, _, info = env.step(command)
        seconds = time.monotonic() - started
        counts["commands"] += 1
        counts["timed out"] += info["timed_out"]
        counts["shell exited and was replaced"] += info["shell_restarted"]
        problems = {
            "FAULT: hung": not ended and seconds > TIMEOUT + GRACE,
            "FAULT: lost shell": ended and info["outcome"] == "shell_lost",
            "FAULT: wrong step": bool(re.search(r"probe-\d+|tmax;", output)),
        }
        if not ended:
            number = counts["commands"]
            output, _, ended, _, info = env.step(f"echo probe-$(({number})); (exit {number % 100})")
            probe = f"probe-{number}\n"
            # A background job may print at any time, as on any terminal.
            background_jobs |= bool(re.search(r"(?<![&>|])&(?![&>])", command))
            intact = probe in output if background_jobs else output == probe
            problems["FAULT: wrong step"] |= not intact or info["exit_code"] != number % 100
            counts["probes beside background output"] += intact and output != probe
        for name, happened in problems.items():
            counts[name] += happened
            if happened:
                print(f"{name} after {command[:300]!r}: {output[:300]!r}", flush=True)
        if ended:
            return


def main(task, episodes_file, wanted="2000"):
    (env_id,) = tmax_gym.register_tasks(task)
    episodes = Path(episodes_file).read_text().split("\n")
    random.Random(0).shuffle(episodes)
    counts = Counter()
    options = {"network": "none", "max_steps": None, "command_timeout": TIMEOUT}
    with gym.make(env_id, limits={"agent_timeout": 10**6}, **options) as env:
        for line in filter(None, episodes):
            replay(env, json.loads(line)["commands"], counts)
            counts["episodes"] += 1
            print(f"{counts['commands']} commands", file=sys.stderr)
            if counts["commands"] >= int(wanted):
                break
    print(json.dumps(counts, indent=2, sort_keys=True))
    sys.exit(any(count for name, count in counts.items() if name.startswith("FAULT")))


if __name__ == "__main__":
    main(*sys.argv[1:])
