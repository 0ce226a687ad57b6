"""A bounded subset of the calibration data, kept so that it can be read again."""

from collections.abc import Iterable, Iterator

import numpy as np

from nnjax.tflite._data.ports import Frame

MOST_BYTES = 2**25
MOST_FRAMES = 2**13
_PIECES = 16  # a full sample has about this many pieces, each of consecutive frames


class Sample:
    """Keeps all the frames for as long as they fit in `MOST_BYTES` and `MOST_FRAMES`.

    Beyond that, it keeps evenly spaced pieces of the data, and the piece with the largest input.
    """

    def __init__(self) -> None:
        self._pieces: dict[int, list[Frame]] = {}  # by place: a piece's number in the data
        self._sizes: dict[int, float] = {}  # as fractions of the limit
        self._place = 0  # of the piece that is being filled
        self._stride = 1  # pieces whose place is a multiple of this are kept
        self._peak = 0.0  # the largest absolute input so far
        self._loudest = 0  # the place of the piece that holds it

    @property
    def is_partial(self) -> bool:
        """Whether some of the data has been dropped."""
        return len(self._pieces) <= self._place

    def add(self, frame: Frame) -> None:
        if self._sizes.get(self._place, 0) >= 1 / _PIECES:
            self._place += 1
            self._thin_out()
        # A copy, since the caller may write the next frame into the same array.
        inputs = {name: np.array(x) for name, x in frame.inputs.items()}
        self._pieces.setdefault(self._place, []).append(frame._replace(inputs=inputs))
        size = max(sum(x.nbytes for x in inputs.values()) / MOST_BYTES, 1 / MOST_FRAMES)
        self._sizes[self._place] = self._sizes.get(self._place, 0) + size
        peaks = (abs(x).max(initial=0) for x in inputs.values() if x.dtype.kind == "f")
        if (peak := max(peaks, default=0)) > self._peak:
            self._peak, self._loudest = peak, self._place

    def _thin_out(self) -> None:
        """Makes room for the piece that is about to start."""
        while True:
            for place in [place for place in self._pieces if place % self._stride]:
                if place != self._loudest:
                    del self._pieces[place], self._sizes[place]
            if sum(self._sizes.values()) <= 1 - 1 / _PIECES or self._stride > self._place:
                return
            self._stride *= 2

    def taken_from(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        """Yields the frames, and adds each to the sample on the way."""
        for frame in frames:
            self.add(frame)
            yield frame

    @property
    def frame_size(self) -> int:
        """The number of elements in the largest frame."""
        return max(sum(x.size for x in frame.inputs.values()) for frame in self)

    def __iter__(self) -> Iterator[Frame]:
        """Yields the kept frames. The first frame after a gap starts a new stream."""
        for place, (first, *others) in self._pieces.items():
            yield first._replace(starts=first.starts or place - 1 not in self._pieces)
            yield from others
