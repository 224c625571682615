"""Pull, build, list and remove images."""
