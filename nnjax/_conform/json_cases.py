"""Reading cases from JSON, gzipped or not: `{"format": "nnapi-cases/1", "cases": [...]}`.

- A case has `name`, `relaxed`, `expect_failure`, `operands`, `operations`, and the indices
  `inputs` and `outputs`.
- An operation has `type` (a name), `inputs` and `outputs`.
- An operand has `name`, `type`, `dimensions`, `scale`, `zero_point`, `channel_quant` (null, or
  `channel_dim` and `scales`), `lifetime` (AOSP's name), `ignored` and `data` (flat, or null).
"""

import gzip
import json
import zlib
from pathlib import Path
from types import UnionType
from typing import Any

from nnjax._conform.case import (
    Case,
    CaseError,
    CaseOperand,
    CaseOperation,
    check_size,
    operand_code,
    typed,
)

FORMAT = "nnapi-cases/1"
MAX_FILE_BYTES = 2**27  # unpacked

_CONSTANTS = "CONSTANT_COPY", "CONSTANT_REFERENCE", "NO_VALUE"
_VARIABLES = "SUBGRAPH_INPUT", "SUBGRAPH_OUTPUT", "TEMPORARY_VARIABLE"


def read_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        zipped = file.peek(2)[:2] == b"\x1f\x8b"
        try:
            content = (gzip.GzipFile(fileobj=file) if zipped else file).read(MAX_FILE_BYTES + 1)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise CaseError(f"the gzip data is truncated or damaged ({error})") from None
    if len(content) > MAX_FILE_BYTES:
        raise CaseError(f"unpacked, it is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    return content


def read(path: Path) -> list[Case]:
    content = read_bytes(path)
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CaseError(f"it is truncated, or not JSON ({error})") from None
    if (found := _get(document, "format", str, "the file")) != FORMAT:
        raise CaseError(f"its format is {found!r}, but must be {FORMAT!r}")
    cases = _get(document, "cases", list, "the file")
    return [_case(case, f"case {i}") for i, case in enumerate(cases)]


def _get(holder: object, key: str, kind: type | UnionType, where: str) -> Any:
    """Returns `holder[key]`, checked to be of type `kind`. `where` names `holder` in errors."""
    if not isinstance(holder, dict):
        raise CaseError(f"{where} must be an object, not {type(holder).__name__}")
    if key not in holder:
        raise CaseError(f"{where} has no {key!r}")
    if not isinstance(holder[key], kind):
        raise CaseError(f"{key!r} of {where} must not be {type(holder[key]).__name__}")
    return holder[key]


def _integers(holder: object, key: str, where: str) -> tuple[int, ...]:
    values = _get(holder, key, list, where)
    if not all(isinstance(value, int) for value in values):
        raise CaseError(f"{key!r} of {where} must hold integers")
    return tuple(values)


def _case(case: object, where: str) -> Case:
    operands, operations = (_get(case, key, list, where) for key in ("operands", "operations"))
    return Case(
        name=_get(case, "name", str, where),
        relaxed=_get(case, "relaxed", bool, where),
        expect_failure=_get(case, "expect_failure", bool, where),
        operands=tuple(_operand(o, f"operand {i} of {where}") for i, o in enumerate(operands)),
        operations=tuple(
            _operation(o, f"operation {i} of {where}") for i, o in enumerate(operations)
        ),
        inputs=_integers(case, "inputs", where),
        outputs=_integers(case, "outputs", where),
    )


def _operation(operation: object, where: str) -> CaseOperation:
    inputs, outputs = (_integers(operation, key, where) for key in ("inputs", "outputs"))
    return CaseOperation(_get(operation, "type", str, where), inputs, outputs)


def _operand(operand: object, where: str) -> CaseOperand:
    code = operand_code(_get(operand, "type", str, where))
    check_size(where, dimensions := _integers(operand, "dimensions", where))
    if (lifetime := _get(operand, "lifetime", str, where)) not in _CONSTANTS + _VARIABLES:
        raise CaseError(f"{where} has the unknown lifetime {lifetime!r}")
    if (channels := _get(operand, "channel_quant", dict | None, where)) is not None:
        channels = _get(channels, "channel_dim", int, where), _get(channels, "scales", list, where)
    data = _get(operand, "data", list | None, where)
    if data and lifetime == "NO_VALUE":
        raise CaseError(f"{where} has the lifetime NO_VALUE, but has data")
    if data and any(isinstance(value, list) for value in data):
        raise CaseError(f"the data of {where} must be flat")
    return CaseOperand(
        name=_get(operand, "name", str, where),
        type=code,
        dimensions=dimensions,
        scale=_get(operand, "scale", int | float, where),
        zero_point=_get(operand, "zero_point", int, where),
        channel_quant=channels,
        constant=lifetime in _CONSTANTS,
        ignored=_get(operand, "ignored", bool, where),
        data=None if data is None else typed(where, code, data),
    )
