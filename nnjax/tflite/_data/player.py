"""Invoking a model frame by frame, as a device's program does."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nnjax.tflite._data.layout import converted
from nnjax.tflite._data.pairs import Pairs
from nnjax.tflite._data.ports import Frame, Ports
from nnjax.tflite._format.graph import FileTensor
from nnjax.tflite._load import floats
from nnjax.tflite._load.program import Program

Step = Callable[[list[np.ndarray], Any], tuple[Sequence[Any], Any]]  # takes and gives a state


class Player:
    """Carries the state that a model keeps, and feeds back the state that it hands out."""

    def __init__(self, ports: Program | Ports, step: Step) -> None:
        self._ports, self._step = ports, step
        self._state: Any = None
        self.outputs: dict[str, np.ndarray] = {}  # of the latest invocation

    def __call__(self, frame: Frame, pairs: Pairs) -> dict[str, np.ndarray]:
        if frame.starts:
            self._state, self.outputs = None, {}
        inputs = given_inputs(self._ports, frame, self._fed(pairs))
        results, self._state = self._step(inputs, self._state)
        self.outputs = dict(zip(self._ports.outputs, map(np.asarray, results), strict=True))
        return self.outputs

    def _fed(self, pairs: Pairs) -> dict[str, np.ndarray]:
        found = {}
        for name, output in pairs.items():
            if (fed := self.outputs.get(output)) is not None:
                tensor = self._ports.outputs[output]
                found[name] = floats.real(tensor, fed) if floats.has_scale(tensor) else fed
        return found


def given_inputs(
    ports: Program | Ports, frame: Frame, fed: Mapping[str, np.ndarray] | None = None
) -> list[np.ndarray]:
    """In the model's order and types. A state is zero if it is neither given nor fed back."""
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
    """An open size of a state is taken for the batch."""
    batch = next((len(x) for x in frame.inputs.values() if x.ndim > 1), 1)
    shape = [batch if axis in tensor.open_axes else n for axis, n in enumerate(tensor.shape)]
    return np.zeros(shape, np.float32)
