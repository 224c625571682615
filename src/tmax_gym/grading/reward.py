"""Reads the reward files that a verifier wrote."""

import codecs
import json
import math
from collections.abc import Mapping

from tmax_gym.sandbox.protocol import VERIFIER_LOGS_FOLDER

REWARD_JSON = f"{VERIFIER_LOGS_FOLDER}/reward.json"
REWARD_TEXT = f"{VERIFIER_LOGS_FOLDER}/reward.txt"


class NoRewardError(Exception):
    """The message completes "the verifier ..."."""


def read_rewards(files: Mapping[str, bytes]) -> dict[str, float]:
    """As in Harbor, reward.json beats reward.txt, whose number is named "reward"."""
    if REWARD_JSON in files:
        return _from_json(files[REWARD_JSON])
    if REWARD_TEXT in files:
        return {"reward": _number(files[REWARD_TEXT].removeprefix(codecs.BOM_UTF8), "reward.txt")}
    raise NoRewardError(f"wrote neither reward.txt nor reward.json in {VERIFIER_LOGS_FOLDER}")


def choose_reward(rewards: Mapping[str, float], key: str | None) -> float:
    """No mean is taken unasked: the other values may be counts, times or error rates."""
    if (key or "reward") in rewards:
        return rewards[key or "reward"]
    if len(rewards) == 1 and not key:
        return next(iter(rewards.values()))
    several = "several values" if len(rewards) > 1 else "one value"
    raise NoRewardError(
        f"wrote {several} ({list(rewards)!r:.200}), none named {key or 'reward'!r}: "
        "pass reward_key to say which is the reward"
    )


def _from_json(data: bytes) -> dict[str, float]:
    try:
        values = json.loads(data)
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict) or not values:
        raise NoRewardError(f"wrote {data!r:.80} to reward.json, which is not a map of numbers")
    numbers, problems = {}, []
    for name, value in values.items():
        try:
            numbers[name] = _number(value if isinstance(value, int | float) else b"", "reward.json")
        except NoRewardError:
            problems.append(f"wrote {value!r:.80} to reward.json, which is not a finite number")
    # Remarks beside a value named "reward" do no harm.
    if problems and "reward" not in numbers:
        raise NoRewardError(problems[0])
    return numbers


def _number(value: bytes | float, name: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (ValueError, OverflowError):
        pass
    raise NoRewardError(f"wrote {value!r:.80} to {name}, which is not a finite number")
