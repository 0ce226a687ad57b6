"""Convolutions and pooling, over any number of axes after the batch and the channels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax.onnx._operators.values import (
    Tensor,
    Value,
    along,
    bounded,
    cast,
    is_float,
    namespace,
    root,
)

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Sizes = Sequence[int] | None


class _Window(NamedTuple):
    """The geometry of a sliding window along one spatial axis."""

    size: int
    stride: int
    dilation: int
    before: int  # padding
    after: int

    @property
    def reach(self) -> int:
        """The window's extent in the input, including the gaps from its dilation."""
        return (self.size - 1) * self.dilation + 1

    def count(self, length: int) -> int:
        """Returns the number of window positions in an input of this `length`."""
        return max((self.before + length + self.after - self.reach) // self.stride + 1, 0)

    def padded_by(self, total: int, auto_pad: AutoPad) -> "_Window":
        """Splits `total` padding between the ends. An odd element goes last only for SAME_UPPER."""
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return self._replace(before=before, after=total - before)

    def rounded_up(self, length: int) -> "_Window":
        """Applies `ceil_mode`, which adds a window for any leftover elements.

        No window is added if it would start in the padding at the end.
        """
        spare = (self.reach - self.before - length - self.after) % self.stride
        longer = self._replace(after=self.after + spare)
        is_wanted = (longer.count(length) - 1) * self.stride < self.before + length
        return longer if is_wanted else self


def _as_given(sizes: Sequence[int], strides: Sizes, dilations: Sizes, pads: Sizes) -> list[_Window]:
    ones = [1] * len(sizes)
    pads = pads or [0] * 2 * len(sizes)
    columns = sizes, strides or ones, dilations or ones, pads[: len(sizes)], pads[len(sizes) :]
    if min(*columns[0], *columns[1], *columns[2]) < 1:
        raise ValueError("its window, strides and dilations must be positive")
    return [_Window(*row) for row in zip(*columns, strict=True)]


def _placed(x: Tensor, windows: list[_Window], auto_pad: AutoPad) -> list[_Window]:
    """Returns the windows with `auto_pad` applied, and checks the size of the padded input."""
    pairs = list(zip(windows, x.shape[2:], strict=True))
    if auto_pad.startswith("SAME"):
        totals = ((n - 1) // w.stride * w.stride + w.reach - n for w, n in pairs)
        windows = [w.padded_by(max(t, 0), auto_pad) for w, t in zip(windows, totals, strict=True)]
    lengths = (w.before + n + w.after for w, n in zip(windows, x.shape[2:], strict=True))
    bounded([*x.shape[:2], *lengths])
    return windows


def _biased(y: Array, bias: Tensor | None) -> Array:
    return y if bias is None else y + along(1, y.ndim, bias)


def _convolved(x: Array, w: Tensor, group: int, **geometry: Any) -> Array:
    """Convolves `x` with `w`, whose layout is ONNX's: `[outputs, inputs, *window]`.

    The weights are first put in the layout that XLA prefers. For known weights that happens once,
    in NumPy, so XLA need not transpose them at every call.
    """
    rank, xp = x.ndim, namespace(w)
    data, weights = tuple(range(rank)), (rank - 1, rank - 2, *range(rank - 2))
    w = xp.moveaxis(w, (0, 1), (-1, -2)).copy()
    numbers = lax.ConvDimensionNumbers(data, weights, data)
    return lax.conv_general_dilated(
        x, w, **geometry, dimension_numbers=numbers, feature_group_count=group
    )


def _conv(
    x: Array,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Array:
    windows = _placed(x, _as_given(w.shape[2:], strides, dilations, pads), auto_pad)
    _, steps, gaps, before, after = zip(*windows, strict=True)
    padding = list(zip(before, after, strict=True))
    y = _convolved(x, w, group, window_strides=steps, padding=padding, rhs_dilation=gaps)
    if x.size and not y.size:
        raise ValueError(f"its window of {list(w.shape[2:])} is longer than its input")
    return _biased(y, bias)


def _conv_transpose(
    x: Array,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Array:
    """Convolves the input with zeros inserted between its elements. `pads` crops the result."""
    windows = _as_given(w.shape[2:], strides, dilations, pads)
    extras = output_padding or [0] * len(windows)
    padding, lengths = [], []
    for i, (window, n, extra) in enumerate(zip(windows, x.shape[2:], extras, strict=True)):
        whole = (n - 1) * window.stride + window.reach + extra
        if output_shape or auto_pad.startswith("SAME"):
            total = whole - (output_shape[i - len(windows)] if output_shape else n * window.stride)
            window = window.padded_by(max(total, 0), auto_pad)
            extra -= min(total, 0) if output_shape else 0
        padding.append((window.reach - 1 - window.before, window.reach - 1 - window.after + extra))
        lengths.append(whole + abs(sum(padding[-1])))
    bounded([*x.shape[:2], *lengths])
    _, steps, gaps, _, _ = zip(*windows, strict=True)
    by_output = w.reshape(group, -1, *w.shape[1:]).swapaxes(1, 2)
    w = namespace(w).flip(by_output.reshape(-1, *by_output.shape[2:]), tuple(range(2, w.ndim)))
    spacing = {"window_strides": [1] * len(windows), "lhs_dilation": steps, "rhs_dilation": gaps}
    # XLA can abort on an axis that has input dilation and no padding. Such an axis is padded by one
    # element, which is cropped from the result.
    spare = [int(step > 1 and pair == (0, 0)) for step, pair in zip(steps, padding, strict=True)]
    padding = [(before, after + n) for (before, after), n in zip(padding, spare, strict=True)]
    y = _convolved(x, w, group, padding=padding, **spacing)
    return _biased(y[:, :, *(slice(-n or None) for n in spare)], bias)


def _pooling(pool: Callable[..., Value]) -> Callable[..., Value]:
    """Returns a pooling operator that works out the windows and then calls `pool`.

    `pool` gets the windows as `ceil_mode` extends them. With `count_include_pad`, it also gets them
    as the node declares them, in `counted`.
    """

    def operator(
        x: Tensor,
        *,
        outputs: int,
        kernel_shape: Sequence[int],
        auto_pad: AutoPad = "NOTSET",
        ceil_mode: int = 0,
        dilations: Sizes = None,
        pads: Sizes = None,
        strides: Sizes = None,
        count_include_pad: int = 0,
        storage_order: int = 0,
        p: int = 2,
    ) -> Value:
        declared = windows = _placed(x, _as_given(kernel_shape, strides, dilations, pads), auto_pad)
        if ceil_mode:
            windows = [w.rounded_up(n) for w, n in zip(declared, x.shape[2:], strict=True)]
        counted = declared if count_include_pad else None
        return pool(x, windows, counted=counted, by_columns=storage_order, p=p, outputs=outputs)

    return operator


def _padded(x: Tensor, filler: float, windows: Sequence[_Window]) -> Array:
    widths = [(0, 0, 0)] * 2 + [(w.before, w.after, 0) for w in windows]
    return lax.pad(x, np.array(filler, x.dtype), widths)


def _taps(x: Tensor, filler: float, windows: Sequence[_Window]) -> Array:
    """Gathers the elements of every window, as `[window size, batch, channels, *positions]`."""
    taps = _padded(x, filler, windows)[None]
    for axis, (w, n) in enumerate(zip(windows, x.shape[2:], strict=True), 3):
        bounded([taps.size // max(taps.shape[axis], 1), w.size, w.count(n)])
        places = w.dilation * jnp.arange(w.size)[:, None] + w.stride * jnp.arange(w.count(n))
        taps = lax.collapse(jnp.moveaxis(jnp.take(taps, places, axis, mode="clip"), axis, 1), 0, 2)
    return taps


def _reduced(
    x: Tensor, start: float, combine: Callable[[Array, Array], Array], windows: Sequence[_Window]
) -> Array:
    sizes, strides, gaps, before, after = zip(*[_Window(1, 1, 1, 0, 0)] * 2, *windows, strict=True)
    padding = list(zip(before, after, strict=True))
    initial = np.array(start, x.dtype)
    return lax.reduce_window(x, initial, combine, sizes, strides, padding, window_dilation=gaps)


def _max_pool(
    x: Tensor, windows: list[_Window], *, by_columns: int, outputs: int, **_: object
) -> Tensor | tuple[Tensor, Tensor]:
    lowest = -np.inf if is_float(x) else np.iinfo(x.dtype).min
    # JAX cannot differentiate the maximum of a dilated window.
    if outputs == 1 and all(w.dilation == 1 for w in windows):
        return _reduced(x, lowest, lax.max, windows)
    taps = _taps(x, lowest, windows)
    if outputs == 1:
        return taps.max(0)
    places = jnp.arange(x.size).reshape(x.shape)
    if by_columns:
        backwards = (0, 1, *reversed(range(2, x.ndim)))
        places = places.reshape([x.shape[i] for i in backwards]).transpose(backwards)
    chosen = jnp.take_along_axis(_taps(places, -1, windows), taps.argmax(0, keepdims=True), 0)
    return taps.max(0), cast(chosen[0], np.int64)


def _average_pool(
    x: Tensor, windows: list[_Window], *, counted: list[_Window] | None, **_: object
) -> Array:
    """Averages each window. Padding counts towards the divisor only as far as `counted` has it."""
    counts = []
    for i, (w, n) in enumerate(zip(windows, x.shape[2:], strict=True)):
        first, end = (0, w.before + n + counted[i].after) if counted else (w.before, w.before + n)
        starts = w.stride * np.arange(w.count(n))
        # How many of each window's elements lie before each of the two edges.
        before = [np.clip(-((starts - edge) // w.dilation), 0, w.size) for edge in (first, end)]
        counts.append(before[1] - before[0])
    divisors = functools.reduce(np.multiply.outer, counts).astype(x.dtype)
    return _reduced(x, 0, lax.add, windows) / divisors


def _lp_pool(x: Tensor, windows: list[_Window], *, p: int, **_: object) -> Array:
    sums = _reduced(jnp.abs(x) ** p, 0, lax.add, windows)
    return sums if p == 1 else root(sums, 1 / p)


OPERATORS: dict[str, Callable[..., Value]] = {
    "AveragePool": _pooling(_average_pool),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "GlobalAveragePool": lambda x: jnp.mean(x, tuple(range(2, x.ndim)), keepdims=True),
    "GlobalMaxPool": lambda x: jnp.max(x, tuple(range(2, x.ndim)), keepdims=True),
    "LpPool": _pooling(_lp_pool),
    "MaxPool": _pooling(_max_pool),
}
