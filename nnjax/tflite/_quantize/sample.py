"""A part of the data, of a limited size, that can be read again."""

from collections.abc import Iterable, Iterator

import numpy as np

from nnjax.tflite._data.ports import Frame

MOST_BYTES = 2**25
MOST_FRAMES = 2**13
_PIECES = 16  # of consecutive frames, in a full sample


class Sample:
    """Keeps all the frames while they fit. After that it keeps pieces that are evenly spaced."""

    def __init__(self) -> None:
        self._pieces: dict[int, list[Frame]] = {}  # by their place in the data
        self._sizes: dict[int, float] = {}  # as shares of the limit
        self._place, self._filled, self._stride = 0, 0.0, 1

    def add(self, frame: Frame) -> None:
        if self._filled >= 1 / _PIECES:
            self._place, self._filled = self._place + 1, 0.0
        size = max(sum(x.nbytes for x in frame.inputs.values()) / MOST_BYTES, 1 / MOST_FRAMES)
        self._filled += size
        if self._place % self._stride:
            return
        # A copy, since the caller may write the next frame into the same array.
        inputs = {name: np.array(x) for name, x in frame.inputs.items()}
        self._pieces.setdefault(self._place, []).append(frame._replace(inputs=inputs))
        self._sizes[self._place] = self._filled
        if sum(self._sizes.values()) > 1 and len(self._pieces) > 1:
            self._stride *= 2
            for place in [place for place in self._pieces if place % self._stride]:
                del self._pieces[place], self._sizes[place]

    def taken_from(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        """Adds each frame as it goes by."""
        for frame in frames:
            self.add(frame)
            yield frame

    @property
    def frame_size(self) -> int:
        """The most numbers in a frame."""
        return max(sum(x.size for x in frame.inputs.values()) for frame in self)

    def __iter__(self) -> Iterator[Frame]:
        """A piece that follows a gap starts a stream."""
        for first, *others in self._pieces.values():
            yield first._replace(starts=first.starts or self._stride > 1)
            yield from others
