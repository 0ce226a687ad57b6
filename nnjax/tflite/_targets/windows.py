"""The geometry of a convolution or a pooling."""

from typing import NamedTuple

from jax import lax

from nnjax.tflite._targets.operators import PRODUCTS
from nnjax.tflite._targets.use import Use

Pair = tuple[int, int]


class Window(NamedTuple):
    """The sliding window of an operator. Each field has the height's value, then the width's."""

    taps: Pair  # the size of the kernel
    strides: Pair
    dilations: Pair
    widths: list[Pair]  # the padding before and after the input, or a TRANSPOSE_CONV's output

    @property
    def spans(self) -> list[int]:
        """The number of pixels from the window's first tap to its last, with the dilation."""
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
    """Returns whether a convolution or a pooling is well formed enough for `Window.of`."""
    tensors = use.main, use.output, *[use.inputs.get(1)] * (use.op.kind in PRODUCTS)
    has_images = all(t and len(t.shape) == 4 and all(t.shape) for t in tensors)
    return has_images and min(use.options.strideH, use.options.strideW) > 0
