"""The cases of ONNX's own backend test suite, in a form that `nnjax.onnx.load` takes."""

import copy
import functools
import warnings

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx_models import port

from nnjax.onnx._messages import graphs_in


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some cases overflow on purpose
        from onnx.backend.test.case import model, node

        # The cases without a model are large networks, which would have to be downloaded.
        return [c for c in (*node.collect_testcases(), *model.collect_testcases()) if c.model]


def operators_of(case):
    return {node.op_type for graph in graphs_in(case.model.graph) for node in graph.node}


def _array(value):
    return (
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    )


def with_tensors_only(case):
    """Returns the model, its inputs by name, and its outputs.

    A model's ports must be tensors. So a sequence is put together inside the model from an input
    for each item, and is taken apart into its length and its items.
    """
    model, ((inputs, outputs),) = copy.deepcopy(case.model), case.data_sets
    graph, given, expected, ports = model.graph, {}, [], []

    def add(kind, inputs, output, **attributes):
        graph.node.append(helper.make_node(kind, inputs, [output], **attributes))

    stored = {tensor.name for tensor in graph.initializer}
    for formal, value in zip((i for i in graph.input if i.name not in stored), inputs, strict=True):
        if value is None:
            add("Optional", [], formal.name, type=formal.type.optional_type.elem_type)
        elif isinstance(value, list):
            items = {f"{formal.name}/{i}": _array(item) for i, item in enumerate(value)}
            add("SequenceConstruct" if items else "SequenceEmpty", items, formal.name)
            given |= items
        else:
            given[formal.name] = _array(value)
    for formal, value in zip(graph.output, outputs, strict=True):
        if not isinstance(value, list):
            ports.append(formal.name)
            expected.append(_array(value))
            continue
        names = [f"{formal.name}/{i}" for i in range(len(value))]
        add("SequenceLength", [formal.name], f"{formal.name}/length")
        for i, name in enumerate(names):
            add("Constant", [], f"{name}/position", value=numpy_helper.from_array(np.array(i)))
            add("SequenceAt", [formal.name, f"{name}/position"], name)
        ports += [f"{formal.name}/length", *names]
        expected += [np.array(len(value)), *map(_array, value)]
    del graph.input[:], graph.output[:]
    graph.input.extend(map(port, given, given.values()))
    graph.output.extend(map(port, ports, expected))
    return model, given, expected
