"""Solve a starter task by hand."""

import gymnasium as gym

import tmax_gym

with gym.make("tmax/hello-world") as env:
    instruction, info = env.reset()
    print(instruction)

    for command in ("echo 'Hello, world!' > hello.txt", "cat hello.txt", tmax_gym.SUBMIT):
        output, reward, terminated, truncated, info = env.step(command)
        print(f"$ {command}\n{output}", end="")

print(f"reward {reward}, {info['outcome']}, peak RAM {info['peak_ram_mb']} MB")
