"""A model's ports (its inputs and outputs), and how `state` and `constants` divide them."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnjax._base import checks
from nnjax._base.interface import TensorInfo, shape_fits
from nnjax.onnx._graph import Graph
from nnjax.onnx._messages import DTYPES, Message
from nnjax.onnx._operators.values import bounded, jax_type

Shape = tuple[int, ...]


class Ports:
    """The ports of a model. Each of the file's inputs is in `inputs`, `states` or `constants`.

    Attributes:
        inputs: The inputs that a call takes.
        outputs: The outputs that a call returns, which leave out those that feed a state.
        states: The inputs that are fed from outputs.
        fed_by: For each name in `states`, the name of the output that feeds it.
        constants: The values of the inputs that were fixed when the model was loaded.
    """

    def __init__(
        self,
        message: Message,
        graph: Graph,
        state: Mapping[str, str],
        constants: Mapping[str, ArrayLike],
    ) -> None:
        inputs = {port.name: info_of(port) for port in message.input if port.name in graph.inputs}
        outputs = {port.name: info_of(port) for port in message.output}
        # For each axis of each input, the file's symbolic name for its size ("batch"), or "".
        self.size_names = {
            port.name: [size.dim_param for size in port.type.tensor_type.shape.dim]
            for port in message.input
        }
        for name in constants:
            checks.choice("a name in constants", name, inputs)
        self.constants = {
            name: checked_constant(name, value, inputs.pop(name))
            for name, value in constants.items()
        }
        for before, after in state.items():
            checks.choice("an input in state", before, inputs)
            checks.choice("an output in state", after, outputs)
        self.fed_by = {name: state[name] for name in inputs if name in state}
        self.states = {name: inputs.pop(name) for name in self.fed_by}
        self.inputs = inputs
        self.outputs = {name: info for name, info in outputs.items() if name not in state.values()}

    def state_shapes(self, inputs: Sequence[Shape]) -> Iterator[dict[str, Shape]]:
        """Yields guesses at the states' shapes, given the inputs' shapes, likeliest first.

        An open size with the same symbolic name as an input's axis takes that axis's size. Any
        other open size is assumed to be the batch size. The guesses for that are each open size of
        the inputs, then 1, then each input's first size.
        """
        named, others = dict[str, int](), list[int]()
        for (name, info), shape in zip(self.inputs.items(), inputs, strict=True):
            for label, declared, size in zip(self.size_names[name], info.shape, shape, strict=True):
                named |= {label: size} if label and declared is None else {}
                others += [size] if declared is None else []
        for batch in dict.fromkeys([*others, 1, *(shape[0] for shape in inputs if shape)]):
            yield {name: self._state_shape(name, named, batch) for name in self.states}

    def _state_shape(self, name: str, named: Mapping[str, int], batch: int) -> Shape:
        sizes = zip(self.size_names[name], self.states[name].shape, strict=True)
        return bounded([named.get(label, batch) if n is None else n for label, n in sizes])

    def next_state(self, name: str, before: Array, outputs: Mapping[str, Array]) -> Array:
        """Returns the next value of the state `name`, from the output that feeds it.

        The output's shape may differ from that of `before` in the sizes that the file leaves open.
        It may also have more or fewer axes of size 1, and is then reshaped.
        """
        after, declared = outputs[self.fed_by[name]], self.states[name].shape
        if after.dtype == before.dtype and shape_fits(after.shape, declared):
            return after
        if (after.dtype, after.squeeze().shape) == (before.dtype, before.squeeze().shape):
            return after.reshape(before.shape)
        raise ValueError(
            f"its output {self.fed_by[name]!r}, {after.dtype}{list(after.shape)}, cannot feed the "
            f"input {name!r}, {before.dtype}{list(before.shape)}."
        )

    def correct_outputs(self, results: Sequence[jax.ShapeDtypeStruct]) -> None:
        """Updates `outputs` from traced results, since files often declare open or wrong shapes."""
        for (name, info), result in zip(self.outputs.items(), results, strict=True):
            is_same = jax_type(info.dtype) == result.dtype
            dtype = info.dtype if is_same else np.dtype(result.dtype)
            self.outputs[name] = dataclasses.replace(info, shape=result.shape, dtype=dtype)


def info_of(port: Message) -> TensorInfo:
    kind = port.type.tensor_type
    # Some exporters write -1 for an open size.
    sizes = (
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None
        for d in kind.shape.dim
    )
    dtype = DTYPES.get(kind.elem_type, np.dtype(np.float32))
    return TensorInfo(shape=tuple(sizes), dtype=dtype, scale=None, zero_point=0)


def checked_constant(name: str, value: ArrayLike, info: TensorInfo) -> np.ndarray:
    """Converts `value` to an input's dtype and checks its shape. A scalar is broadcast to it."""
    given = np.asarray(value)
    if not (given.dtype.kind in "biu" or jnp.issubdtype(given.dtype, jnp.floating)):
        raise TypeError(f"constants[{name!r}] must hold numbers, got {checks.describe(value)}.")
    with np.errstate(all="ignore"):
        array = given.astype(info.dtype)
    if not jnp.issubdtype(info.dtype, jnp.floating) and (array != given).any():
        raise ValueError(f"its input {name!r} is {info.dtype}, which cannot hold {value}.")
    if not array.ndim:
        return np.broadcast_to(array, bounded([1 if n is None else n for n in info.shape]))
    if not shape_fits(array.shape, info.shape):
        raise ValueError(f"constants[{name!r}] has shape {array.shape}, but must be {info.shape}.")
    return array
