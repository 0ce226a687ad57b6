"""Invokes a model frame by frame, as a program on a device does."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from nnjax._base.types import AnyArray, PyTree
from nnjax.tflite._data.layout import converted
from nnjax.tflite._data.pairs import Pairs
from nnjax.tflite._data.ports import Frame, Ports
from nnjax.tflite._format.graph import FileTensor
from nnjax.tflite._load import floats
from nnjax.tflite._load.runner import Runner

# One invocation: (inputs, state) -> (outputs, new state). A state of None asks for a fresh one.
Step = Callable[[list[np.ndarray], PyTree], tuple[Sequence[AnyArray], PyTree]]


class Player:
    """Carries the state that a model keeps, and feeds back the state that it hands out."""

    def __init__(self, ports: Runner | Ports, step: Step) -> None:
        self._ports, self._step = ports, step
        self._state: PyTree = None
        self.outputs: dict[str, np.ndarray] = {}  # of the latest invocation

    def __call__(self, frame: Frame, pairs: Pairs) -> dict[str, np.ndarray]:
        if frame.starts:
            self._state, self.outputs = None, {}
        inputs = given_inputs(self._ports, frame, self._fed(pairs))
        results, self._state = self._step(inputs, self._state)
        self.outputs = dict(zip(self._ports.outputs, map(np.asarray, results), strict=True))
        return self.outputs

    def _fed(self, pairs: Pairs) -> dict[str, np.ndarray]:
        """Returns the latest outputs, dequantized, by the name of the input that each feeds."""
        found = {}
        for name, output in pairs.items():
            if (fed := self.outputs.get(output)) is not None:
                tensor = self._ports.outputs[output]
                found[name] = floats.real(tensor, fed) if floats.has_scale(tensor) else fed
        return found


def given_inputs(
    ports: Runner | Ports, frame: Frame, fed: Mapping[str, np.ndarray] | None = None
) -> list[np.ndarray]:
    """Returns the frame's inputs in the model's order and dtypes.

    Values in `fed` replace those in the frame. A state that is in neither is zero.
    """
    inputs = []
    for name, tensor in ports.inputs.items():
        values = frame.inputs[name] if name in frame.inputs else _zeros(tensor, frame)
        if fed and name in fed and fed[name].size == values.size:  # an open batch may have changed
            values = fed[name].reshape(values.shape)
        try:
            inputs.append(converted(name, values, tensor))
        except ValueError as error:
            raise ValueError(f"{frame.where} does not fit: {error}") from None
    return inputs


def _zeros(tensor: FileTensor, frame: Frame) -> np.ndarray:
    """Returns a zero state. Its open axes take the frame's batch size."""
    batch = next((len(x) for x in frame.inputs.values() if x.ndim > 1), 1)
    shape = [batch if axis in tensor.open_axes else n for axis, n in enumerate(tensor.shape)]
    return np.zeros(shape, np.float32)
