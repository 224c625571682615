"""Run a policy on each task below a folder: python task_folder.py [FOLDER]"""

import sys

import gymnasium as gym

import tmax_gym


def policy(history: list[str]) -> str:
    """Put your model here. `history` is the instruction, then each command and its output."""
    return "ls -la" if len(history) == 1 else tmax_gym.SUBMIT


def play(env_id: str) -> float:
    with gym.make(env_id, max_steps=16) as env:
        history, terminated = [env.reset()[0]], False
        while not terminated:
            command = policy(history)
            output, reward, terminated, _, _ = env.step(command)
            history += [command, output]
    return float(reward)


for env_id in tmax_gym.register_tasks(sys.argv[1]) if sys.argv[1:] else ["tmax/bug-hunt"]:
    try:
        print(env_id, "reward", play(env_id))
    except (tmax_gym.TaskError, tmax_gym.SandboxError) as error:
        print(env_id, "has no reward:", error)  # Not the policy's fault, so never count it as 0.
