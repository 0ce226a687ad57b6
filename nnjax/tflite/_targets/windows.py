"""The geometry of a convolution or a pooling."""

from typing import NamedTuple

from jax import lax

from nnjax.tflite._format.kinds import PRODUCTS
from nnjax.tflite._targets.use import Use

Pair = tuple[int, int]


class Window(NamedTuple):
    """Each field is for the height, and then the width."""

    taps: Pair
    strides: Pair
    dilations: Pair
    widths: list[Pair]  # of the padding before and after the larger of the two images

    @property
    def spans(self) -> list[int]:
        return [(n - 1) * gap + 1 for n, gap in zip(self.taps, self.dilations, strict=True)]

    @classmethod
    def of(cls, use: Use) -> "Window":
        table, weights = use.options, use.inputs.get(1)
        taps = weights.shape[1:3] if weights else (table.filterHeight, table.filterWidth)
        dilations = getattr(table, "dilationHFactor", 1), getattr(table, "dilationWFactor", 1)
        image = use.output if use.op.kind == "TRANSPOSE_CONV" else use.main
        strides, padding = (table.strideH, table.strideW), "VALID" if table.padding else "SAME"
        window = cls((taps[0], taps[1]), strides, dilations, [])
        widths = lax.padtype_to_pads(image.shape[1:3], window.spans, strides, padding)
        return window._replace(widths=[(int(a), int(b)) for a, b in widths])


def has_window(use: Use) -> bool:
    """Whether a convolution or a pooling is well formed, as far as `Window` needs."""
    tensors = use.main, use.output, *[use.inputs.get(1)] * (use.op.kind in PRODUCTS)
    has_images = all(t and len(t.shape) == 4 and all(t.shape) for t in tensors)
    return has_images and min(use.options.strideH, use.options.strideW) > 0
