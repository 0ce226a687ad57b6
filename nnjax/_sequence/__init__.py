"""Running cells over time: the one scan, and the operators built on it."""
