"""From a file's graphs to a pure function with parameters."""
