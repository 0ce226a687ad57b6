"""Resampling by nearest neighbours or by linear interpolation, one axis at a time."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from nnjax._graph.operators.shapes import axis_among
from nnjax.onnx._operators.indexing import gather
from nnjax.onnx._operators.values import Known, Namespace, Tensor, Value, along, bounded, integers

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
]
Nearest = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _sources(mode: Coordinates, old: int, new: int, scale: np.float32) -> np.ndarray:
    """Returns the input coordinate of each output element, in float32 as ONNX Runtime does."""
    at = np.arange(new, dtype=np.float32)
    match mode:
        case "asymmetric":
            return at / scale
        case "align_corners":
            return at * (old - 1) / max(new - 1, 1)
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        case "pytorch_half_pixel" if new == 1:
            return at
        case "half_pixel_symmetric":
            return (at + 0.5) / scale - 0.5 + (old - new / scale) / 2
    return (at + 0.5) / scale - 0.5


def _resize(
    x: Tensor,
    roi: Known = None,
    scales: Known = None,
    sizes: Known = None,
    *,
    xp: Namespace,
    opset: int,
    mode: Literal["nearest", "linear"] = "nearest",
    coordinate_transformation_mode: Coordinates = "half_pixel",
    nearest_mode: Nearest = "round_prefer_floor",
    axes: Sequence[int] | None = None,
    antialias: Literal[0] = 0,
    keep_aspect_ratio_policy: Literal["stretch"] = "stretch",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> Tensor:
    """Resizes `x`. The last three attributes and `roi` only matter in unsupported modes."""
    coordinates = coordinate_transformation_mode
    if opset < 11:  # these opsets have no `roi`, so the second input holds the scales
        scales, coordinates = roi, "asymmetric"
    chosen = [axis_among(axis, x.ndim) for axis in axes or range(x.ndim)]
    olds = np.array([x.shape[axis] for axis in chosen], np.float32)
    if sizes is not None and sizes.size:
        scales = sizes.astype(np.float32) / olds
    else:
        sizes = np.floor(olds * scales)
    for axis, new, scale in zip(chosen, integers(sizes), scales, strict=True):
        if (old := x.shape[axis]) == new and scale == 1:
            continue
        bounded([*x.shape[:axis], new, *x.shape[axis + 1 :]])
        at = np.clip(_sources(coordinates, old, new, scale), 0, old - 1)
        if mode == "nearest":
            rounding = nearest_mode if opset >= 11 else "floor" if scale >= 1 else "ceil"
            x = gather(x, _ROUNDINGS[rounding](at).astype(int), xp=xp, axis=axis)
        else:
            low, high = (
                gather(x, f(at).astype(int), xp=xp, axis=axis) for f in (np.floor, np.ceil)
            )
            share = along(axis, x.ndim, at % 1)
            x = (low * (1 - share) + high * share).astype(x.dtype)
    return x


OPERATORS: dict[str, Callable[..., Value]] = {"Resize": _resize, "Upsample": _resize}
