"""Rewriting the operators that TFLite Micro or a vendor gets wrong as equivalent ones.

A substitute fixes one fault, and gives exactly the codes that the reference kernels give for the
original. What it writes may have another fault, so the pass repeats until nothing changes.
"""

from collections.abc import Callable

from nnjax.tflite._format.draft import Draft, rewritten
from nnjax.tflite._format.graph import File, FileGraph, FileOperator
from nnjax.tflite._format.links import keys
from nnjax.tflite._targets import micro, vendors
from nnjax.tflite._targets.substitutes import arithmetic, axes, convolutions, gathers, products
from nnjax.tflite._targets.substitutes.narrowing import with_narrow_integers
from nnjax.tflite._targets.substitutes.unfusing import with_unfused_streams
from nnjax.tflite._targets.use import Use

# A substitute that cannot fix an operator appends nothing to the draft, so the operator stays.
_SUBSTITUTES: dict[vendors.Fault, Callable[[Draft, Use], None]] = {
    vendors.narrow_state: products.with_wide_state,
    vendors.channel_scales: products.dense_as_convolution,
    vendors.wide_channel_scales: products.dense_as_convolution,
    vendors.narrow_bias: products.dense_as_convolution,
    vendors.dense_rank: products.dense_on_rows,
    vendors.matmul_rank: products.one_batch_axis,
    vendors.no_bias: products.with_bias,
    vendors.extreme_rank: axes.element_wise,
    vendors.extreme_broadcast: axes.element_wise,
    vendors.sum_rank: axes.element_wise,
    vendors.plain_difference: arithmetic.negated_sum,
    vendors.cast_to_bool: arithmetic.not_zero,
    vendors.pad_rank: axes.pad,
    vendors.transpose_rank: axes.transpose,
    vendors.matrix_transpose: axes.transpose,
    vendors.softmax_scratch: axes.softmax_of_rows,
    vendors.one_class: arithmetic.certainty,
    vendors.float_depthwise: convolutions.depthwise_as_groups,
    vendors.groups: convolutions.group_by_group,
    vendors.pointwise_stride: convolutions.as_pointwise,
    vendors.strided_row: convolutions.padded_first,
    vendors.uneven_padding: convolutions.padded_first,
    vendors.dilation: convolutions.as_pointwise,
    vendors.small_image: convolutions.padded_first,
    vendors.long_sums: convolutions.with_even_width,
    vendors.transposed_activation: convolutions.clamped_afterwards,
    vendors.transposed_geometry: convolutions.whole_then_cropped,
    vendors.pooled_batch: convolutions.image_by_image,
}


def for_micro(file: File, *, keeps_interface: bool = True) -> File:
    """Returns the file with every substitute applied. Operators that have none stay as they are.

    The file's declared shapes must be fixed and correct. If `keeps_interface` is false, its int64
    inputs and outputs may become int32.
    """
    is_changed = True

    def rewrite(draft: Draft, op: FileOperator) -> None:
        nonlocal is_changed
        count = len(draft.operators)
        if op.kind == "CONCATENATION":
            axes.short_concatenations(draft, op)
        elif op.kind == "GATHER" and _only_slice_takes(op, draft.old):
            gathers.as_slices(draft, op)
        elif micro.TYPES.get(op.kind) and not any(micro.reference_problems(op, draft.old)):
            use = Use(op, draft.old)
            if fault := next((f for f in vendors.faults(use) if f in _SUBSTITUTES), None):
                _SUBSTITUTES[fault](draft, use)
        is_changed |= len(draft.operators) > count

    ports = keys(0, file.graphs[0].inputs + file.graphs[0].outputs) if keeps_interface else []
    file = with_unfused_streams(with_narrow_integers(file, {*ports}))
    while is_changed:
        is_changed = False
        file = rewritten(file, rewrite)
    return file


def _only_slice_takes(gather: FileOperator, graph: FileGraph) -> bool:
    """Returns whether Micro's SLICE takes this GATHER's types, and Micro's GATHER does not."""
    x, indices = (graph.tensors[i].type for i in gather.inputs)
    return indices == "int32" and x in {*micro.TYPES["SLICE"]} - {*micro.TYPES["GATHER"]}
