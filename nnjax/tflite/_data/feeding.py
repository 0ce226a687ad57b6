"""The ways in which data is run through a model, so that each state is met as it will be in use."""

from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from nnjax.tflite._data.pairs import Pairs
from nnjax.tflite._data.ports import NAME_THE_STATE, Frame, Ports

# The readings of the data.
STREAM = "as a stream"
ALONE = "each from a fresh state"
AS_GIVEN = "with the given states"


class Invocation(NamedTuple):
    reading: str
    frame: Frame
    pairs: Pairs  # the inputs to feed back


_Ports = TypeVar("_Ports", bound=Ports, covariant=True)


class Feeding(Generic[_Ports]):
    """Finds the states that a step hands out, while the data goes by for the first time.

    Such a state is an input with an output to feed it, for which the data has nothing, or only
    zeros. If the input looks like a state, any other value that never changes counts too.
    """

    def __init__(self, ports: _Ports) -> None:
        self.ports, self.pairs = ports, Pairs()
        self.is_all_ambiguous = True  # whether no frame was marked as part of a stream
        self._states: set[str] | None = None
        self._only_zeros, self._left_out = set(ports.inputs), set[str]()
        self._first: dict[str, np.ndarray] = {}
        self._changed, self._repeated = set[str](), set[str]()
        self._is_empty, self._varies, self._is_carried = True, False, False

    @property
    def holds_windows(self) -> bool:
        """Whether the data is most likely samples that each start from a fresh state."""
        return self.ports.takes_windows and self.is_all_ambiguous

    def invocations(self, frames: Iterable[Frame]) -> Iterator[Invocation]:
        for frame in frames:
            before, frame = self.pairs, self._in_floats(frame)
            self._note(frame)
            if frame.may_be_alone and (self.ports.keeps_state or self.pairs):
                yield Invocation(ALONE, frame._replace(starts=True), {})
            elif not self.pairs.keys().isdisjoint(frame.inputs):
                yield Invocation(AS_GIVEN, frame, {})
            self._is_carried |= not frame.starts
            # What was fed back to an input that has turned out to be no state must not linger.
            starts = frame.starts or not before.items() <= self.pairs.items()
            yield Invocation(STREAM, frame._replace(starts=starts), self.pairs)

    def pairs_for(self, frames: Iterable[Frame]) -> Pairs:
        for frame in frames:
            self._note(frame)
        return self.pairs

    def check(self) -> None:
        """Refuses data from which no ranges can be taken, once all of it has gone by."""
        if self._is_empty:
            raise ValueError("the data is empty.")
        if not self._varies:
            raise ValueError(
                "the data cannot calibrate it, since each input holds a single value throughout. "
                "Give inputs like those that the model will get."
            )
        for name, tensor in self.ports.inputs.items():
            if tensor.type == "float32" and name in self._only_zeros - self.pairs.keys():
                raise ValueError(
                    f"the data cannot calibrate it, since the input {name!r} is zero throughout, "
                    "and no output looks like its next value. Give the values that it will have. "
                    + NAME_THE_STATE
                )
        has_state = self.ports.keeps_state or self._only_zeros & self.pairs.keys()
        if has_state and not self._is_carried and not self.ports.takes_sequences:
            raise ValueError(
                "the data cannot calibrate it, since it has a state and no frame follows another. "
                "Give whole recordings."
            )

    def _in_floats(self, frame: Frame) -> Frame:
        """Integers for a float input are real values, also once that input is quantized."""
        inputs = {
            name: x.astype(np.float32) if self.ports.inputs[name].type == "float32" else x
            for name, x in frame.inputs.items()
        }
        for name, x in inputs.items():
            if not np.isfinite(x).all():
                raise ValueError(f"{frame.where} holds NaN or infinity in the input {name!r}.")
        return frame._replace(inputs=inputs)

    def _note(self, frame: Frame) -> None:
        self._is_empty = False
        self.is_all_ambiguous &= frame.may_be_alone
        for name, x in frame.inputs.items():
            if x.any():
                self._only_zeros.discard(name)
            if name not in self._first:
                self._first[name] = x.copy()
                self._varies |= bool(x.size and x.min() != x.max())
            elif name not in self._changed and not np.array_equal(x, self._first[name]):
                self._changed.add(name)
                self._varies |= bool(x.any() or self._first[name].any())
            elif name not in self._changed and self.ports.pairing.looks_like_a_state(name):
                self._repeated.add(name)
        self._left_out |= self.ports.inputs.keys() - frame.inputs
        states = self._only_zeros | self._left_out | (self._repeated - self._changed)
        if states != self._states:
            self._states, self.pairs = states, self.ports.pairing.pairs(states)
