"""The built-in cells. Each has a parameter class and a step, and the float ones an initializer."""
