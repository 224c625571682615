"""The Gymnasium env, its spaces and its registration."""
