"""Reads the data for `nnjax run` and `nnjax convert`, and matches its arrays to inputs."""

import argparse
import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nnjax._base.checks import printable
from nnjax._cli.arrays import StoredArray, arrays_in
from nnjax.tflite._data.layout import Shape, is_numeric
from nnjax.tflite._data.pairs import Pairs
from nnjax.tflite._data.ports import NAME_THE_STATE, Frame, Layouts, Ports

Arrays = dict[str, StoredArray]  # by the name of the input

_AS_RECORDINGS = "Save recordings of different lengths with np.savez(path, *recordings)."


def add_state_to(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--state",
        type=_pair,
        action="append",
        default=[],
        metavar="IN=OUT",
        help="feed the output OUT back to the input IN at each invocation, as a state that the "
        "model keeps and that starts at zero; may be repeated",
    )
    parser.add_argument(
        "--as",
        dest="reading",
        choices=("samples", "stream"),
        help="how to read the data for a model that has a state: as independent samples that each "
        "start from a fresh state, or as consecutive frames of one stream",
    )


def _pair(text: str) -> tuple[str, str]:
    before, _, after = text.partition("=")
    if not before or not after:
        raise argparse.ArgumentTypeError(f"{text!r} is not two names, as in h_in=h_out")
    return before, after


class Recording(NamedTuple):
    """An array for each input. A state input that is fed back may have none."""

    arrays: Arrays
    layouts: Layouts


class Samples:
    """The frames in a set of data files, which can be iterated over any number of times.

    A frame holds the inputs of one invocation. `reading` is the value of `--as`, or None.
    """

    def __init__(
        self, paths: Sequence[Path], ports: Ports, reading: str | None, stack: contextlib.ExitStack
    ) -> None:
        stored = [array for path in paths for array in arrays_in(path, stack)]
        self._ports, self.reading = ports, reading
        self.recordings = [self._fitted(arrays) for arrays in _assigned(stored, ports)]
        used = {array for arrays, _ in self.recordings for array in arrays.values()}
        self.unused = [array for array in stored if array not in used]

    def _fitted(self, arrays: Arrays) -> Recording:
        for array in arrays.values():
            _check_numbers(array)
        shapes = {name: array.shape for name, array in arrays.items()}
        return Recording(arrays, self._ports.layouts(shapes))

    def __len__(self) -> int:
        return sum(math.prod(layouts.leading) for _, layouts in self.recordings)

    def __str__(self) -> str:
        leading, invocations = self.recordings[0].layouts.leading, _count(len(self), "invocation")
        if self.reading == "samples":
            fresh = ", each from a fresh state (--as stream would carry it)"
            return _count(len(self), "sample") + fresh * self._ports.keeps_state
        if len(self.recordings) > 1:
            return f"{len(self.recordings):,} recordings of {invocations} in all"
        if len(leading) == 2:
            return f"{_count(leading[0], 'stream')} of {_count(leading[1], 'invocation')}"
        if self.reading or self.are_streams:
            return f"one stream of {invocations}"
        return _count(len(self), "sample")

    @property
    def are_streams(self) -> bool:
        """Whether the arrays' shapes show that they are streams, and not independent samples."""
        return not any(layouts.may_be_alone for _, layouts in self.recordings)

    def __iter__(self) -> Iterator[Frame]:
        for recording in self.recordings:
            yield from self.frames(recording)

    def frames(self, recording: Recording) -> Iterator[Frame]:
        arrays, layouts = recording
        where = "data" if len(self.recordings) == 1 else str(next(iter(arrays.values())))
        for frame in layouts.frames(where, arrays):
            if self.reading:
                starts = frame.starts or self.reading == "samples"
                frame = frame._replace(starts=starts, may_be_alone=False)
            yield frame


def describe(samples: Samples, pairs: Pairs) -> None:
    """Prints how the data was read."""
    lines = [f"Read the data as {samples}."]
    lines += (f"Left out {array}." for array in samples.unused)
    if any(x.unused for r in samples.recordings for x in r.layouts.by_input.values()):
        lines.append("Left out the end of a recording, which is too short for a chunk.")
    lines += (f"Fed the output {o!r} back to the input {i!r}." for i, o in pairs.items())
    print(*map(printable, lines), sep="\n")


def _assigned(stored: list[StoredArray], ports: Ports) -> list[Arrays]:
    """Assigns the arrays to inputs, and returns one assignment for each recording.

    Arrays are matched by name, then by position, and last by which array's shape fits an input.
    """
    named: Arrays = {}
    for array in stored:
        name = array.name
        if name is not None and name in ports.inputs and named.setdefault(name, array) is not array:
            raise ValueError(f"{name!r} is in both {named[name].path} and {array.path}.")
    if len(named) == len(ports.inputs):
        return [named]
    others = [array for array in stored if array.name not in named]
    # np.savez numbers the arrays that it got by position.
    numbered = [a for a in others if a.name is None or re.fullmatch(r"arr_\d+", a.name)]
    if found := (numbered and _by_position(numbered, named, ports)) or _by_fit(
        others, named, ports
    ):
        return found
    if len(others) == 1 and (names := ports.in_order([others[0].shape], named)):
        return [named | {names[0]: others[0]}]  # which will be refused for its shape or type
    for array in others:
        if array.dtype.hasobject:
            _check_numbers(array)
    got = [array.name or str(array.path) for array in stored]
    may_have_a_state = len(stored) < len(ports.inputs) and len(ports.outputs) > 1
    advice = f"\n{NAME_THE_STATE}" if may_have_a_state else ""
    raise ValueError(
        f"The data does not fit: it has the arrays {got}, but the inputs are {list(ports.inputs)}."
        f"\nThe model takes the inputs {ports}, and got {_listed(stored) or 'nothing'}." + advice
    )


def _by_position(arrays: list[StoredArray], named: Arrays, ports: Ports) -> list[Arrays]:
    """Assigns unnamed arrays to the inputs in order, or all to one input as its recordings.

    Recordings are possible only if the model needs just one input. Returns [] if neither way works.
    """
    names = ports.in_order([array.shape for array in arrays], named)
    in_order = [named | dict(zip(names, arrays, strict=True))] if names else []
    if named or not (only := ports.in_order([arrays[0].shape])):
        return in_order
    if len(_fitting(only[0], arrays, ports)) < 2:
        return in_order
    if names and (leading := _leading(in_order[0], ports)) is not None:
        if leading and arrays[0].name and not all(map(_starts_at_zero, arrays[1:])):
            raise ValueError(
                f"{_listed(arrays)} could be recordings for the input {only[0]!r}, or the inputs "
                f"{names} in order. Save inputs under their names, or stack the recordings."
            )
        return in_order
    return [{only[0]: array} for array in arrays]


def _leading(arrays: Arrays, ports: Ports) -> Shape | None:
    """Returns the arrays' shared leading (sample or frame) axes, or None if they do not fit."""
    try:
        return ports.layouts({name: array.shape for name, array in arrays.items()}).leading
    except ValueError:
        return None


def _starts_at_zero(array: StoredArray) -> bool:
    """Whether the array's first row is all zeros, as an initial state's would be."""
    (row,) = array.pieces(iter([min(math.prod(array.shape), *array.shape[-1:])]))
    return not row.any()


def _by_fit(arrays: list[StoredArray], named: Arrays, ports: Ports) -> list[Arrays]:
    """Assigns to each remaining input the one array that fits it. Returns [] if that fails.

    A state input that can be fed back gets no array this way, since an array of labels might happen
    to fit it.
    """
    found, remaining = dict(named), list(arrays)
    for name in sorted(ports.inputs, key=ports.pairing.candidates.__contains__):
        if name in found or ports.can_leave_out(found):
            continue
        if len(fitting := _fitting(name, remaining, ports)) > 1:
            raise ValueError(
                f"{_listed(fitting)} all fit the input {name!r}. Save the one to use under that "
                "name, or several as np.savez(path, *arrays)."
            )
        if fitting:
            found[name] = remaining.pop(remaining.index(fitting[0]))
    return [found] if ports.can_leave_out(found) else []


def _fitting(name: str, arrays: list[StoredArray], ports: Ports) -> list[StoredArray]:
    """Returns the arrays that fit the input `name`.

    A vector can be cut into chunks to fit many inputs. So if an array with more axes fits too,
    vectors are assumed to be labels and are left out.
    """
    found = [a for a in arrays if is_numeric(a.dtype) and ports.layout(name, a.shape)]
    return [array for array in found if len(array.shape) > 1] or found


def _check_numbers(array: StoredArray) -> None:
    if array.dtype.hasobject:
        raise ValueError(
            f"{array} holds Python objects, which is how NumPy saves ragged data. Reading them "
            f"could run code from the file, so nnjax does not. {_AS_RECORDINGS}"
        )
    if not is_numeric(array.dtype):
        raise ValueError(f"{array} must hold real numbers, got {array.dtype}.")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _listed(arrays: Sequence[StoredArray]) -> str:
    return ", ".join(f"{array} {array.shape}" for array in arrays)
