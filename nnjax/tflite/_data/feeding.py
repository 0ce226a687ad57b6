"""Decides how data is run through a model, so that its states evolve as they will in use."""

from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from nnjax.tflite._data.pairs import Pairs
from nnjax.tflite._data.ports import NAME_THE_STATE, Frame, Ports

# A *reading* is one way to interpret the data: as consecutive frames, as independent samples, or
# with each state input set to the value that the data gives for it. The report prints these words.
STREAM = "as a stream"
ALONE = "each from a fresh state"
AS_GIVEN = "with the given states"


class Invocation(NamedTuple):
    reading: str
    frame: Frame
    pairs: Pairs  # the inputs to feed from the previous invocation's outputs


_Ports = TypeVar("_Ports", bound=Ports, covariant=True)


class Feeding(Generic[_Ports]):
    """Turns frames into invocations, and infers on the way which inputs are handed-out states.

    An input is taken for a state if an output can feed it, and the data leaves it out or has only
    zeros for it. If the input looks like a state, any other value that never changes counts too. A
    later frame can disprove a guess, so `pairs` is final only after one full pass over the data.
    """

    def __init__(self, ports: _Ports) -> None:
        self.ports = ports
        self.pairs = Pairs()
        self.is_all_ambiguous = True  # whether no frame was marked as part of a stream
        self._states: set[str] | None = None  # the inputs from which `pairs` was last computed
        self._only_zeros = set(ports.inputs)  # inputs that have had no other value so far
        self._left_out = set[str]()  # inputs that some frame lacked
        self._first: dict[str, np.ndarray] = {}  # each input's first value
        self._changed = set[str]()  # inputs that have differed from their first value
        self._repeated = set[str]()  # inputs that look like states and repeated their first value
        self._is_empty = True
        self._varies = False  # whether some input has held two different numbers
        self._is_carried = False  # whether some frame has continued a stream

    @property
    def holds_windows(self) -> bool:
        """Whether the data is most likely samples that each start from a fresh state."""
        return self.ports.takes_windows and self.is_all_ambiguous

    def invocations(self, frames: Iterable[Frame]) -> Iterator[Invocation]:
        """Yields one or two invocations for each frame, the last of which is always in `STREAM`.

        If the model has a state and the frame could be an independent sample, the frame first runs
        `ALONE`. Otherwise, if it has values for inputs that are fed back, it first runs `AS_GIVEN`.
        """
        for frame in frames:
            before = self.pairs
            frame = self._in_floats(frame)
            self._note(frame)
            if frame.may_be_alone and (self.ports.keeps_state or self.pairs):
                yield Invocation(ALONE, frame._replace(starts=True), {})
            elif not self.pairs.keys().isdisjoint(frame.inputs):
                yield Invocation(AS_GIVEN, frame, {})
            self._is_carried |= not frame.starts
            # If this frame disproved a pair, wrong values have been fed back, so restart the
            # stream.
            starts = frame.starts or not before.items() <= self.pairs.items()
            yield Invocation(STREAM, frame._replace(starts=starts), self.pairs)

    def pairs_for(self, frames: Iterable[Frame]) -> Pairs:
        """Reads all the frames, without running them, and returns the pairs that they imply."""
        for frame in frames:
            self._note(frame)
        return self.pairs

    def check(self) -> None:
        """Raises `ValueError` if the data cannot calibrate the model. Call it after a full pass."""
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
        """Casts the values for float inputs to float32, and refuses NaN and infinity.

        Without the cast, the quantized model could mistake integer data for codes.
        """
        inputs = {
            name: x.astype(np.float32) if self.ports.inputs[name].type == "float32" else x
            for name, x in frame.inputs.items()
        }
        for name, x in inputs.items():
            if not np.isfinite(x).all():
                raise ValueError(f"{frame.where} holds NaN or infinity in the input {name!r}.")
        return frame._replace(inputs=inputs)

    def _note(self, frame: Frame) -> None:
        """Records what one frame shows about each input, and updates `pairs`."""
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
