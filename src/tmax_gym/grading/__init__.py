"""Run the verifier out of the agent's reach, and decide the reward."""
