"""The cells: for each, its parameters, its initialiser and one step."""
