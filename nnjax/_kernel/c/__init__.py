"""The C back end, which renders a program as portable C99 for one invocation of a function."""
