"""Turns the user's data, in whatever form it comes, into invocations of a model.

Terms used in this package:

- A *frame* is the inputs of one invocation.
- A *stream* is a series of frames along which the state is carried. A *sample* is a frame that
  starts from a fresh state.
- The *ports* are a model's inputs and outputs.
- A model either *keeps* its state in variables, or *hands it out* as an output that the caller
  feeds back to an input.
- An axis is *open* if the file leaves its size to the caller.

`layout` fits one array to one input, and `ports` fits a set of arrays to all the inputs. `pairs`
finds which output feeds which input, with the dataflow analysis in `flow`. `frames` reads frames
from Python objects, `feeding` decides how each state is carried along them, and `player` runs them.
"""
