"""Fits a set of arrays to a model's inputs, and cuts them into frames."""

import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnjax.tflite._data.layout import Layout, Shape, Source, layout_of
from nnjax.tflite._data.pairs import NoPairing, Pairing
from nnjax.tflite._format.graph import File, FileOperator, FileTensor
from nnjax.tflite._format.links import operators_of
from nnjax.tflite._format.options import called, table_of
from nnjax.tflite._format.variables import UNFUSED
from nnjax.tflite._load.model import info_of
from nnjax.tflite._load.runner import Runner

NAME_THE_STATE = (
    "If an output feeds an input, name them with --state IN=OUT, or with load(path, state=...)."
)
# How many choices of omitted states to try. Their number grows exponentially with the states.
_MOST_TRIES = 1000


class Frame(NamedTuple):
    """The inputs of one invocation."""

    where: str  # its place in the data, such as "data[3][0]", for error messages
    inputs: dict[str, np.ndarray]  # a state that is fed back may be missing
    starts: bool  # whether it is the first of its stream
    may_be_alone: bool = False  # whether it could also be an independent sample


class Ports:
    """A model's inputs and outputs, with what is known of the state that it keeps or hands out."""

    def __init__(
        self,
        inputs: Mapping[str, FileTensor],
        outputs: Mapping[str, FileTensor],
        pairing: Pairing | NoPairing,
        *,
        keeps_state: bool,
        splits: int,
        takes_sequences: bool = False,
        takes_windows: bool = False,
    ) -> None:
        """`splits` is passed to `layout_of`.

        `takes_sequences` says that one invocation runs over several time steps. `takes_windows`
        says that the state is probably meant to be reset before each invocation.
        """
        self.inputs, self.outputs, self.pairing = inputs, outputs, pairing
        self.keeps_state, self._splits = keeps_state, splits
        self.takes_sequences, self.takes_windows = takes_sequences, takes_windows
        self._orders: dict[Hashable, list[str] | None] = {}  # the cache of `in_order`

    def __str__(self) -> str:
        return ", ".join(f"{name!r} {info_of(t).shape}" for name, t in self.inputs.items())

    def layout(self, name: str, shape: Shape, *, is_frame: bool = False) -> Layout | None:
        """Returns how an array of this shape fits the input `name`, or None if it does not.

        With `is_frame`, the array is one frame of a stream, so its rows are a batch and not
        separate frames.
        """
        # A recording is cut into chunks only if the model may carry a state between them.
        cuts = (
            not self.takes_windows if self.keeps_state else bool(self.pairing.candidates - {name})
        )
        splits = 0 if is_frame else self._splits
        return layout_of(shape, self.inputs[name], splits=splits, cuts=cuts)

    def can_leave_out(self, given: Collection[str]) -> bool:
        """Whether every input that is not in `given` is a state that an output can feed."""
        missing = [name for name in self.inputs if name not in given]
        return len(self.pairing.pairs(missing)) == len(missing)

    def in_order(self, shapes: Sequence[Shape], taken: Collection[str] = ()) -> list[str] | None:
        """Returns the names of the inputs that positional arrays of these shapes are for.

        Inputs in `taken` are skipped, and states may be left out. Returns None if no choice of
        inputs works.
        """
        if (key := (tuple(shapes), tuple(taken))) not in self._orders:
            self._orders[key] = self._in_order(shapes, taken)
        return self._orders[key]

    def _in_order(self, shapes: Sequence[Shape], taken: Collection[str]) -> list[str] | None:
        free = [name for name in self.inputs if name not in taken]
        if len(shapes) >= len(free):
            return free if len(shapes) == len(free) else None
        needed = [name for name in free if name not in self.pairing.candidates]
        optional = sorted((n for n in free if n not in needed), key=self.pairing.named.__contains__)
        choices = itertools.combinations(optional, max(len(shapes) - len(needed), 0))
        options = (
            [name for name in free if name in needed or name in chosen]
            for chosen in itertools.islice(choices, _MOST_TRIES)
        )
        # Choices that fit the shapes come first. If none does, one is still returned, so that the
        # caller's error can name the wrong shape.
        ranked = sorted(options, key=lambda names: not all(map(self.layout, names, shapes)))
        possible = (n for n in ranked if len(n) == len(shapes) and self.can_leave_out([*taken, *n]))
        return next(possible, None)

    def refusal(self, got: str) -> ValueError:
        """Returns the error for data that has the wrong inputs, which `got` describes."""
        advice = f" {NAME_THE_STATE}" * bool(self.pairing.candidates)
        return ValueError(f"The model takes the inputs {list(self.inputs)}, got {got}.{advice}")

    def layouts(self, shapes: Mapping[str, Shape], *, is_frame: bool = False) -> "Layouts":
        """Returns the layouts of arrays by input name, and checks that their frame counts agree."""
        found = {}
        for name, shape in shapes.items():
            if (layout := self.layout(name, shape, is_frame=is_frame)) is None:
                raise ValueError(
                    f"input {name!r} has shape {shape}, but must be "
                    f"{info_of(self.inputs[name]).shape}, with at most two more axes in front."
                )
            found[name] = layout
        leading = max((layout.leading for layout in found.values()), key=len, default=())
        once = [n for n, layout in found.items() if leading and math.prod(layout.leading) == 1]
        first_states = self.pairing.pairs([*once, *(self.inputs.keys() - found)])
        for name, layout in found.items():
            if layout.leading == leading or name in first_states:
                continue
            if not layout.leading:
                raise ValueError(
                    f"{name!r} has the shape {shapes[name]}, but must be an array of "
                    f"{' by '.join(map(str, leading))} such inputs, as the others are."
                )
            counts = {name: layout.leading for name, layout in found.items()}
            raise ValueError(f"The arrays differ in their numbers of samples: {counts}.")
        return Layouts(found, leading)


class FilePorts(Ports):
    """The ports of a `.tflite` model, whose operators tell how its state is meant to be used."""

    pairing: Pairing

    def __init__(self, runner: Runner, *, splits_batch: bool = False) -> None:
        """With `splits_batch`, an array's rows are separate samples if the batch axis is open."""
        file, pairing, variables = runner.file, Pairing(runner), runner.variables
        self.signatures = [key for key, s in file.signatures.items() if s.graph == runner.index]
        takes_sequences = any(_has_steps(file, g, op) for g, op in operators_of(file))
        # TensorFlow's converter leaves a fused operator's state in the file whether or not the
        # model is stateful. nnjax's export writes a state only for a model that streams.
        is_left_over = all(v.key or UNFUSED in name for name, v in variables.items())
        is_foreign = file.description != "nnjax"
        # If the model may hand out a state with an open batch axis, an array's rows are frames.
        open_ones = [name for name in pairing.candidates if 0 in runner.inputs[name].open_axes]
        super().__init__(
            *(runner.inputs, runner.outputs, pairing),
            keeps_state=bool(variables),
            splits=2 if pairing.pairs(open_ones) else int(splits_batch),
            takes_sequences=takes_sequences,
            takes_windows=bool(variables) and is_left_over and is_foreign and takes_sequences,
        )


class Layouts(NamedTuple):
    """The layout of the array for each input. A state's array may hold only its initial value."""

    by_input: dict[str, Layout]
    leading: Shape  # as in `Layout`, shared by all the arrays except those initial values

    @property
    def may_be_alone(self) -> bool:
        """Whether the frames could be independent samples as well as one stream."""
        return len(self.leading) < 2 and not any(x.is_cut for x in self.by_input.values())

    def frames(self, where: str, sources: Mapping[str, Source]) -> Iterator[Frame]:
        readers = {name: layout.inputs(sources[name]) for name, layout in self.by_input.items()}
        first = {
            n: next(readers.pop(n)) for n, x in self.by_input.items() if x.leading != self.leading
        }
        for index in itertools.product(*map(range, self.leading)):
            starts = not any(index[-1:])
            inputs = {name: next(reader) for name, reader in readers.items()}
            place = where + "".join(f"[{i}]" for i in index)
            yield Frame(place, inputs | first if starts else inputs, starts, self.may_be_alone)


def _has_steps(file: File, g: int, op: FileOperator) -> bool:
    """Whether the operator is a loop or a fused layer that may run more than one time step."""
    if op.kind == "WHILE":
        counts = [t.data for t in file.graphs[called(op)[0]].tensors if t.data is not None]
        return not counts or any((count > 1).any() for count in counts)
    if "SEQUENCE_" not in op.kind:
        return False
    x, time = file.tensor((g, op.inputs[0])), int(not table_of(op).timeMajor)
    return time in x.open_axes or x.shape[time:][:1] != (1,)
