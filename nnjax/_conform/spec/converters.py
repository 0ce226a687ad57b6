"""The variations that change a model's types, layout, activation or axis."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from nnjax._conform.case import CaseError, operand_code
from nnjax._conform.spec.models import Model
from nnjax._conform.spec.operands import Operand, Type, flat
from nnjax._numerics.activations import BOUNDS
from nnjax.nnapi._operands import DTYPES

ACTIVATIONS = "none", "relu", "relu1", "relu6"  # by code
LAYOUTS = {"nchw": (0, 3, 1, 2), "nhwc": (0, 2, 3, 1)}


class Converter:
    """The base class of variations, which is also the default variation that changes nothing."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name
        self.targets: dict[Operand, Any] = {}

    def Identify(self, *groups: Any) -> Self:
        """Selects the operands to change. A group is a list, or a dict from operand to new type."""
        self.targets = {}
        for group in groups:
            self.targets.update(group if isinstance(group, Mapping) else dict.fromkeys(group or ()))
        return self

    def label(self) -> str:
        """Returns this variation's part of a case's name."""
        return self.default_name() if self.name is None else self.name

    def default_name(self) -> str:
        return ""

    def apply(self, model: Model) -> bool:
        """Changes the model, or returns False if this variation does not apply to it."""
        for operand in self.chosen(model):
            self.change(operand)
        return True

    def chosen(self, model: Model) -> list[Operand]:
        for target in self.targets:
            if isinstance(target, Operand) and target not in model.operands:
                raise CaseError(f"a variation identifies {target}, which is not in the model")
        return [operand for operand in model.operands.values() if operand in self.targets]

    def change(self, operand: Operand) -> None:
        pass


class RelaxedModeConverter(Converter):
    def __init__(self, isRelaxed: bool = True, name: str | None = None) -> None:
        super().__init__(name)
        self.relaxed = bool(isRelaxed)

    def default_name(self) -> str:
        return "relaxed" if self.relaxed else "float"

    def apply(self, model: Model) -> bool:
        model.relaxed = self.relaxed
        return True


# An unnamed DataTypeConverter is named after the first of these types that it converts to.
_TARGETS = {
    "channelQuant8": "TENSOR_QUANT8_SYMM_PER_CHANNEL",
    "quant8": "TENSOR_QUANT8_ASYMM",
    "quant8_signed": "TENSOR_QUANT8_ASYMM_SIGNED",
    "int32": "TENSOR_INT32",
    "float16": "TENSOR_FLOAT16",
}


class DataTypeConverter(Converter):
    def __init__(
        self,
        targetType: str | None = None,
        name: str | None = None,
        scale: float | None = None,
        zeroPoint: int | None = None,
    ) -> None:
        super().__init__(name)
        self.target = targetType and targetType.lower()
        self.retypes: dict[str, tuple[Any, ...]] = {}
        if self.target in ("float16", "int32"):
            scalar = self.target.upper()
            self.retypes = {"TENSOR_FLOAT32": (f"TENSOR_{scalar}",), "FLOAT32": (scalar,)}
        elif self.target in ("quant8", "quant8_signed"):
            self.retypes = {"TENSOR_FLOAT32": (_TARGETS[self.target], scale, zeroPoint)}
        elif targetType is not None:
            raise CaseError(f"{targetType!r} is no type to convert to")

    def default_name(self) -> str:
        types = {new[0] for new in self.targets.values() if isinstance(new, tuple | list)}
        return self.target or next((k for k, v in _TARGETS.items() if v in types), "float32")

    def chosen(self, model: Model) -> list[Operand]:
        return super().chosen(model) if self.targets else list(model.operands.values())

    def change(self, operand: Operand) -> None:
        old, wanted = operand.type, self.targets.get(operand)
        if not isinstance(wanted, tuple | list) and not (wanted := self.retypes.get(old.type)):
            return
        new = Type(wanted[0], old.dimensions, *wanted[1:])
        if operand.value and 0 not in old.dimensions:
            operand.value = flat(_encode(_decode(operand.array(), old), new))
        operand.type = new


def _channel_scales(kind: Type) -> np.ndarray | int:
    if kind.extraParams is None:
        return 1
    axes = [axis for axis in range(len(kind.dimensions)) if axis != kind.extraParams.channelDim]
    return np.expand_dims(kind.extraParams.scales, axes)


def _decode(data: np.ndarray, kind: Type) -> np.ndarray:
    real = (data.astype(np.float32) - kind.zeroPoint) * float(kind.scale or 1)
    return (real * _channel_scales(kind)).astype(np.float32)


def _encode(real: np.ndarray, kind: Type) -> np.ndarray:
    data = (real / float(kind.scale or 1) / _channel_scales(kind)).astype(real.dtype)
    data, dtype = data + kind.zeroPoint, DTYPES[operand_code(kind.type)]
    if dtype.kind not in "iu":
        return data
    low = -127 if kind.type.endswith("PER_CHANNEL") else np.iinfo(dtype).min
    return np.round(data).astype(np.float64).clip(low, np.iinfo(dtype).max)


class ActivationConverter(Converter):
    def __init__(self, act: str = "relu", name: str | None = None) -> None:
        super().__init__(name)
        self.code = ACTIVATIONS.index(act.lower())

    def default_name(self) -> str:
        return ACTIVATIONS[self.code]

    def change(self, operand: Operand) -> None:
        if operand.type.type == "INT32":
            operand.value = [self.code]
        elif operand.value:
            bounds = BOUNDS[ACTIVATIONS[self.code] if self.code else "identity"]
            operand.value = flat(
                np.clip(operand.value, *_encode(np.array(bounds, float), operand.type))
            )


def _rearrange(operand: Operand, order: Sequence[int], drop: Sequence[int] = ()) -> None:
    """Permutes a tensor's axes, then takes index 0 of those in `drop`."""
    if operand.value and 0 not in operand.type.dimensions:
        index = tuple(0 if axis in drop else slice(None) for axis in range(len(order)))
        operand.value = flat(operand.array().transpose(order)[index])
    sizes = [operand.type.dimensions[axis] for i, axis in enumerate(order) if i not in drop]
    operand.type = operand.type._replace(dimensions=sizes)


class DataLayoutConverter(Converter):
    def __init__(self, targetLayout: str = "nchw", name: str | None = None) -> None:
        super().__init__(name)
        self.layout = targetLayout.lower()
        self.order = LAYOUTS[self.layout]

    def default_name(self) -> str:
        return self.layout

    def change(self, operand: Operand) -> None:
        if len(operand.type.dimensions) == 4:
            _rearrange(operand, self.order)
        elif operand.type.type == "BOOL":
            operand.value = [self.layout == "nchw"]
        elif operand.value and len(operand.value) == 4:
            operand.value = [operand.value[axis] for axis in self.order]
        else:
            raise CaseError(f"{operand} has no layout to change")


class AxisConverter(Converter):
    """Moves the axis at `origin` to `target`, then drops the axes in `drop`."""

    def __init__(self, rank: int, origin: int, target: int, drop: Sequence[int] = ()) -> None:
        super().__init__()
        self.order = [axis for axis in range(rank) if axis != origin % rank]
        self.order.insert(target % rank, origin % rank)
        self.drop, self.negative = [axis % rank for axis in drop], target < 0
        self.rank = rank - len(drop)
        self.position = target % rank - sum(axis < target % rank for axis in self.drop)

    def default_name(self) -> str:
        return f"dim{self.rank}_axis{self.position}" + "_neg" * self.negative

    def change(self, operand: Operand) -> None:
        if operand.type.type == "INT32":
            operand.value = [self.position - self.rank * self.negative]
        else:
            _rearrange(operand, self.order, self.drop)
