"""Four samples of one task, each in a process of its own."""

import gymnasium as gym

import tmax_gym

if __name__ == "__main__":
    envs = gym.make_vec("tmax_gym:tmax/hello-world", 4, vectorization_mode="async")
    envs.reset()
    guesses = ["Hello, world!", "hello", "Hello world", "Hello, world!"]
    envs.step([f"echo '{guess}' > hello.txt" for guess in guesses])
    _, rewards, *_ = envs.step([tmax_gym.SUBMIT] * 4)
    print("rewards", rewards)
    envs.close()
