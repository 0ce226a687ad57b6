"""The operands of a spec, and the state of the file that is being run."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from nnjax._conform.case import CaseError, CaseOperand, check_size, operand_code, typed


@dataclasses.dataclass
class File:
    """The state of the spec that is being run, which its constructors add to."""

    names: set[str] = dataclasses.field(default_factory=set)
    suffixes: dict[str, int] = dataclasses.field(default_factory=dict)  # the last used per stem
    latest_model: Any = None
    examples: list[Any] = dataclasses.field(default_factory=list)

    def unique(self, stem: str) -> str:
        name = stem
        while name in self.names:
            self.suffixes[stem] = self.suffixes.get(stem, 0) + 1
            name = f"{stem}{self.suffixes[stem]}"
        self.names.add(name)
        return name


current_file: contextvars.ContextVar[File] = contextvars.ContextVar("current_file")


@contextlib.contextmanager
def new_file() -> Iterator[File]:
    token = current_file.set(File())
    try:
        yield current_file.get()
    finally:
        current_file.reset(token)


class SymmPerChannelQuantParams(NamedTuple):
    channelDim: int
    scales: Sequence[float]
    hide: bool = False  # use the scales to convert data, but leave them out of the case


class Type(NamedTuple):
    type: str
    dimensions: list[int]
    scale: float = 0.0
    zeroPoint: int = 0
    extraParams: SymmPerChannelQuantParams | None = None

    @classmethod
    def of(cls, first: Any, text: str | None = None) -> "Type":
        """Parses a type from `(name, dimensions, ...)`, or from a name and "{2, 3}, 0.5f, 128"."""
        if not isinstance(first, str):
            name, dimensions, *rest = first
            return cls(name, [int(size) for size in dimensions], *rest)
        sizes, _, rest = (text or "").partition("}")
        dimensions = [int(size) for size in sizes.strip(" {").split(",") if size.strip()]
        scale, zero_point, *_ = (*(part.strip(" f") for part in rest.split(",")[1:]), 0, 0)
        return cls(first, dimensions, float(scale or 0), int(zero_point or 0))


def flat(value: ArrayLike) -> list[Any]:
    return np.asarray(value).ravel().tolist()


class Operand:
    """An operand of a spec. Operands compare by name, so a copy still finds its data in a feed."""

    role = "internal"  # or "input", "output" or "constant"
    ignored = False
    may_be_input = False  # for all_tensors_as_inputs
    may_be_internal = True  # for all_inputs_as_internal

    def __init__(
        self,
        name: str,
        opType: str | Sequence[Any],
        text: str | None = None,
        *,
        value: ArrayLike | None = None,
        extraParams: SymmPerChannelQuantParams | None = None,
    ) -> None:
        self.name, self.type = current_file.get().unique(name), Type.of(opType, text)
        if extraParams is not None:
            self.type = self.type._replace(extraParams=extraParams)
        check_size(self.name, self.type.dimensions)
        self.value = None if value is None else flat(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operand) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name

    def ShouldNeverBeInternal(self) -> Self:
        self.may_be_internal = False
        return self

    def array(self) -> np.ndarray:
        try:
            return np.reshape(np.array(self.value), self.type.dimensions)
        except ValueError:
            raise CaseError(f"the data of {self} does not fill {self.type.dimensions}") from None

    def in_case(self) -> CaseOperand:
        code, channels = operand_code(self.type.type), self.type.extraParams
        return CaseOperand(
            name=self.name,
            type=code,
            dimensions=tuple(self.type.dimensions),
            scale=self.type.scale,
            zero_point=self.type.zeroPoint,
            channel_quant=None if channels is None or channels.hide else channels[:2],
            constant=self.role == "constant",
            ignored=self.ignored,
            data=None if self.value is None else typed(self.name, code, self.value),
        )


class Internal(Operand):
    pass


class Input(Operand):
    role = "input"


class Output(Operand):
    role = "output"


class IgnoredOutput(Output):
    ignored = True


class Constant(Operand):
    role = "constant"


class Parameter(Constant):
    may_be_input = True

    def __init__(
        self,
        name: str,
        opType: str | Sequence[Any],
        shape: Any = None,
        value: ArrayLike | None = None,
        extraParams: SymmPerChannelQuantParams | None = None,
    ) -> None:
        if not isinstance(opType, str) and value is None:
            shape, value = None, shape
        super().__init__(name, opType, shape, value=value, extraParams=extraParams)


class _Scalar(Constant):
    kind: str

    def __init__(self, name: str, value: float) -> None:
        super().__init__(name, (self.kind, []), value=value)


class Int32Scalar(_Scalar):
    kind = "INT32"


class Float32Scalar(_Scalar):
    kind = "FLOAT32"


class Float16Scalar(_Scalar):
    kind = "FLOAT16"


class BoolScalar(_Scalar):
    kind = "BOOL"


class Int32Vector(Constant):
    def __init__(self, name: str, value: Sequence[int]) -> None:
        super().__init__(name, ("TENSOR_INT32", [len(value)]), value=value)


class Float32Vector(Constant):
    def __init__(self, name: str, value: Sequence[float]) -> None:
        super().__init__(name, ("TENSOR_FLOAT32", [len(value)]), value=value)


class SubgraphReference(Constant):
    """A model as an operand of IF or WHILE. Such cases are skipped, so the model is not kept."""

    def __init__(self, name: str, model: object) -> None:
        super().__init__(name, ("SUBGRAPH", []))
