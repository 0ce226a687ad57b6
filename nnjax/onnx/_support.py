"""Lists everything in a file that nnjax does not support.

A node that violates its operator's schema is not listed. It raises, as a sign of a damaged file.
"""

from collections.abc import Iterator
from typing import Any

from nnjax._base.checks import printable, tallied
from nnjax.onnx._messages import DTYPES, Message, damaged, graphs_in, package, tensors_in, type_name
from nnjax.onnx._operators import OPERATORS

OLDEST_OPSET = 9
NEWEST_OPSET = 29  # a newer file loads too, if none of its operators has changed since this opset

_OWN_DOMAINS = ("", "ai.onnx")
_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype")


def opset_of(model: Message) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in _OWN_DOMAINS]
    if not model.opset_import or min(versions, default=1) < 1:
        raise damaged("it names no opset")
    return max(versions, default=OLDEST_OPSET)


def unsupported(model: Message) -> list[str]:
    opset, onnx = opset_of(model), package()
    if opset > (known := onnx.defs.onnx_opset_version()):
        return [f"opset {opset}, since onnx {onnx.__version__} ends at {known}: upgrade onnx"]
    graphs = list(graphs_in(model.graph))
    found = [problem for g in graphs for node in g.node for problem in _of_node(node, opset)]
    found += ("a sparse tensor" for g in graphs for _ in g.sparse_initializer)
    found += (
        f"a tensor of {type_name(tensor.data_type)}"
        for tensor in tensors_in(model.graph)
        if tensor.data_type not in DTYPES
    )
    for role, ports in ("input", model.graph.input), ("output", model.graph.output):
        for port in ports:
            if lacking := _of_type(port.type, role):
                found.append(f"the {role} {port.name!r}, which {lacking}")
    return [*map(printable, tallied(found))]


def _of_type(kind: Message, role: str) -> str | None:
    """Says what is unsupported about an input's or output's type, or returns None."""
    if (which := kind.WhichOneof("value")) is None and role == "output":
        return None
    if which != "tensor_type":
        return f"is no tensor but has {'the ' + which.replace('_', ' ') if which else 'no type'}"
    if kind.tensor_type.elem_type not in DTYPES:
        return f"holds {type_name(kind.tensor_type.elem_type)}"
    return "has no shape" if role == "input" and not kind.tensor_type.HasField("shape") else None


def _of_node(node: Message, opset: int) -> Iterator[str]:
    """Yields a description of each thing that is unsupported about a node."""
    kind, defs = node.op_type, package().defs
    if node.domain not in _OWN_DOMAINS:
        yield f"{kind}, of the domain {node.domain}"
        return
    if kind not in OPERATORS:
        yield str(kind)
        return
    if not defs.has(kind, opset):
        raise damaged(f"opset {opset} has no {kind}")
    schema, operator = defs.get_schema(kind, opset), OPERATORS[kind]
    # An opset before OLDEST_OPSET is fine for an operator that did not change in between.
    is_outdated = (
        opset < OLDEST_OPSET
        and schema.since_version < defs.get_schema(kind, OLDEST_OPSET).since_version
    )
    if is_outdated or schema.since_version > NEWEST_OPSET:
        yield f"{kind} as in opset {opset}: nnjax takes {OLDEST_OPSET} to {NEWEST_OPSET}"
        return
    _check_node(node, schema)
    for attribute in node.attribute:
        name = attribute.name
        if name not in schema.attributes or name not in operator.attributes:
            yield f"{kind} with the attribute {name}"
        elif name in _TYPE_ATTRIBUTES and attribute.i not in DTYPES:
            yield f"{kind} to {type_name(attribute.i)}"
        elif choices := operator.attributes[name]:
            given = decoded(attribute)
            values = given if isinstance(given, list) else [given]
            yield from (f"{kind} with {name}={v!r}" for v in values if v not in choices)


def _check_node(node: Message, schema: Any) -> None:
    what = f"the {node.op_type} node {node.name or ', '.join(map(str, node.output))!r}"
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise damaged(f"{what} has {len(node.input)} inputs")
    if not schema.min_output <= len(node.output) <= schema.max_output:
        raise damaged(f"{what} has {len(node.output)} outputs")
    for name, formal in zip(node.input, schema.inputs, strict=False):
        if not name and formal.option.name == "Single":
            raise damaged(f"{what} lacks its input {formal.name}")
    given = {attribute.name: attribute.type for attribute in node.attribute}
    for name, formal in schema.attributes.items():
        if name not in given and formal.required:
            raise damaged(f"{what} lacks its attribute {name}")
        if name in given and given[name] != int(formal.type):
            raise damaged(f"{what} has the wrong type for its attribute {name}")


def decoded(attribute: Message) -> Any:
    """Returns an attribute's value, with any bytes decoded to `str`."""
    value = package().helper.get_attribute_value(attribute)
    if attribute.type == attribute.STRINGS:
        return [text.decode(errors="replace") for text in value]
    return value.decode(errors="replace") if attribute.type == attribute.STRING else value
