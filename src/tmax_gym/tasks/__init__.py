"""What a task is, and how task folders are read."""
