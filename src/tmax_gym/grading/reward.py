"""Reads the reward files that a verifier wrote."""

import json
import math
from collections.abc import Mapping

from tmax_gym.sandbox.protocol import VERIFIER_LOGS_FOLDER

REWARD_JSON = f"{VERIFIER_LOGS_FOLDER}/reward.json"
REWARD_TEXT = f"{VERIFIER_LOGS_FOLDER}/reward.txt"


class NoRewardError(Exception):
    """The message completes "the verifier ..."."""


def read_reward(files: Mapping[str, bytes]) -> float:
    """As in Harbor, reward.json beats reward.txt."""
    if REWARD_JSON in files:
        return _from_json(files[REWARD_JSON])
    if REWARD_TEXT in files:
        return _number(files[REWARD_TEXT], "reward.txt")
    raise NoRewardError(f"wrote neither reward.txt nor reward.json in {VERIFIER_LOGS_FOLDER}")


def _from_json(data: bytes) -> float:
    try:
        values = json.loads(data)
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict) or not values:
        raise NoRewardError(f"wrote {data!r:.80} to reward.json, which is not a map of numbers")
    if "reward" not in values and len(values) > 1:
        raise NoRewardError(
            f'wrote several values to reward.json ({list(values)!r:.80}), none named "reward": '
            "that is not supported"
        )
    value = values.get("reward", next(iter(values.values())))
    if not isinstance(value, int | float):
        raise NoRewardError(f"wrote {value!r:.80} to reward.json, which is not a number")
    return _number(value, "reward.json")


def _number(value: bytes | float, name: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (ValueError, OverflowError):
        pass
    raise NoRewardError(f"wrote {value!r:.80} to {name}, which is not a finite number")
