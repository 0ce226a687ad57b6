"""Data as people have it, as the invocations of a model.

`layout` fits one array to one input, and `ports` a set of arrays to all the inputs. `pairs` finds
the state that a step hands out, with the help of `flow`. `frames` reads Python's objects, `feeding`
decides how each state is carried along the frames, and `player` runs them.
"""
