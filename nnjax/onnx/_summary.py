"""Summarizes a file for `nnjax inspect`, even if nnjax cannot run it."""

import collections
import os
from typing import NamedTuple

import numpy as np

from nnjax._base.interface import TensorInfo
from nnjax.onnx import _file, _roles, _support
from nnjax.onnx._graph import main_graph
from nnjax.onnx._messages import DTYPES, graphs_in
from nnjax.onnx._ports import info_of


class Summary(NamedTuple):
    opset: int
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
    operators: collections.Counter[str]
    weights: dict[str, np.ndarray]  # empty if anything is unsupported
    unsupported: list[str]


def summary(path: str | os.PathLike[str]) -> Summary:
    model = _file.read(path)
    unsupported = _support.unsupported(model)
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs, outputs = (
        {str(p.name): info_of(p) for p in ports if p.type.tensor_type.elem_type in DTYPES}
        for ports in ((p for p in model.graph.input if p.name not in stored), model.graph.output)
    )
    kinds = collections.Counter(str(n.op_type) for g in graphs_in(model.graph) for n in g.node)
    weights = {} if unsupported else _roles.weights_of(main_graph(model))
    arrays = {name: weight.array for name, weight in weights.items()}
    return Summary(_support.opset_of(model), inputs, outputs, kinds, arrays, unsupported)
