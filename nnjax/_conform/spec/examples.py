"""A spec's examples, and the cases that result from applying their variations."""

import collections
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from nnjax._conform.case import Case, CaseError
from nnjax._conform.spec import converters, lifetimes
from nnjax._conform.spec.converters import Converter
from nnjax._conform.spec.models import Feed, Model
from nnjax._conform.spec.operands import Operand, current_file

# A converter, the name of one, or a tuple of that name and the groups of operands to change.
Variation = Converter | str | tuple[Any, ...] | list[Any]


class Example:
    """Data for a model, with groups of variations. A case takes one variation from each group."""

    def __init__(self, *feeds: Feed, model: Model | None = None, name: str | None = None) -> None:
        self.model, self.name = model or current_file.get().latest_model, name or ""
        if self.model is None:
            raise CaseError("an Example needs a Model")
        # As in AOSP, a single dict is copied here, but a pair of dicts is only read once the whole
        # spec has run. That matters to a spec that changes its dicts later.
        self.feeds = [dict(feed) if isinstance(feed, Mapping) else feed for feed in feeds]
        self.groups: list[list[Converter]] = []
        self.expect_failure, self.vary_lifetimes = False, True
        current_file.get().examples.append(self)

    @staticmethod
    def SetVersion(version: str, *names: str) -> None:
        pass

    def ExpectFailure(self) -> Self:
        self.expect_failure = True
        return self

    def DisableLifeTimeVariation(self) -> Self:
        self.vary_lifetimes = False
        return self

    def WithMultinomialDistributionTolerance(self, expectedTolerance: float) -> Self:
        return self.DisableLifeTimeVariation()

    def AddVariations(
        self, *variations: Variation, includeDefault: bool = True, defaultName: str | None = None
    ) -> Self:
        default = [Converter(defaultName)] if includeDefault else []
        self.groups.append([*default, *map(_converter, variations)])
        return self

    def AddRelaxed(self, isRelaxed: bool = True, **default: Any) -> Self:
        return self.AddVariations(converters.RelaxedModeConverter(isRelaxed), **default)

    def AddRelu(self, *xs: Operand, **default: Any) -> Self:
        return self.AddVariations(("relu", xs), **default)

    def AddNchw(self, *xs: Operand, **default: Any) -> Self:
        return self.AddVariations(("nchw", xs), **{"defaultName": "nhwc", **default})

    def AddAllActivations(self, *xs: Operand) -> Self:
        each = ((name, xs) for name in converters.ACTIVATIONS)
        return self.AddVariations(*each, includeDefault=False)

    def AddAxis(self, axis: int | Iterable[int], *xs: Operand, **default: Any) -> Self:
        return self._add_axes(xs, [(target, []) for target in _several(axis)], **default)

    def AddDims(self, dims: int | Iterable[int], *xs: Operand, **default: Any) -> Self:
        rank, axis, others = _axes(xs)
        return self._add_axes(xs, [(axis, others[: rank - r]) for r in _several(dims)], **default)

    def AddAllPositiveAxis(self, *xs: Operand) -> Self:
        return self.AddAxis(range(_axes(xs)[0]), *xs, includeDefault=False)

    def AddAllAxis(self, *xs: Operand) -> Self:
        return self.AddAxis(range(-_axes(xs)[0], _axes(xs)[0]), *xs, includeDefault=False)

    def AddAllDims(self, *xs: Operand) -> Self:
        return self.AddDims(range(_axes(xs)[0], 0, -1), *xs, includeDefault=False)

    def AddAllDimsAndPositiveAxis(self, *xs: Operand) -> Self:
        return self._add_dims_and_axes(xs, shifts=[0])

    def AddAllDimsAndAxis(self, *xs: Operand) -> Self:
        return self._add_dims_and_axes(xs, shifts=[0, _axes(xs)[0]])

    def _add_dims_and_axes(self, xs: Sequence[Operand], shifts: list[int]) -> Self:
        pairs = itertools.combinations_with_replacement(range(_axes(xs)[0]), 2)
        entries = [(j - shift, list(range(i))) for i, j in pairs for shift in shifts]
        return self._add_axes(xs, entries, includeDefault=False)

    def _add_axes(
        self, xs: Sequence[Operand], entries: Sequence[tuple[int, list[int]]], **default: Any
    ) -> Self:
        rank, origin, _ = _axes(xs)
        each = (converters.AxisConverter(rank, origin, *entry).Identify(xs) for entry in entries)
        return self.AddVariations(*each, **default)

    def varied(self) -> Iterator[tuple[list[str], Model]]:
        """Yields the parts of the name, and the model, for each variation of each feed."""
        groups = list(self.groups)
        if self.vary_lifetimes and len(self.model.operations) == 1:
            groups.append([Converter(), lifetimes.AllTensorsAsInputsConverter()])
            groups.append([Converter(), lifetimes.AllInputsAsInternalCoverter()])
        for feed, chosen in itertools.product(self.feeds, itertools.product(*groups)):
            model = self.model.fed(feed)
            if all(converter.apply(model) for converter in chosen):
                yield [model.name, self.name, *(converter.label() for converter in chosen)], model


def cases(stem: str, examples: Iterable[Example]) -> list[Case]:
    """Returns the cases of all the examples, with unique names that start with `stem`.

    Examples without variations are merged if they have the same model and name.
    """
    merged: dict[Hashable, Example] = {}
    for example in examples:
        key = example if example.groups else (example.model, example.name)
        if (first := merged.setdefault(key, example)) is not example:
            first.feeds += example.feeds
    result, seen = [], collections.Counter[str]()
    for example in merged.values():
        for parts, model in example.varied():
            name = "_".join(filter(None, [stem, *parts]))
            seen[name] += 1
            name += f"_{seen[name]}" if seen[name] > 1 else ""
            result.append(model.case(name, example.expect_failure))
    return result


def _converter(variation: Variation) -> Converter:
    if isinstance(variation, Converter):
        return variation
    name, *targets = (variation,) if isinstance(variation, str) else variation
    name, converter = name.lower(), Converter()
    if name == "relaxed":
        converter = converters.RelaxedModeConverter(True)
    elif name in ("float16", "int32"):
        converter = converters.DataTypeConverter(name)
    elif name in converters.LAYOUTS:
        converter = converters.DataLayoutConverter(name)
    elif name in converters.ACTIVATIONS:
        converter = converters.ActivationConverter(name)
    else:
        raise CaseError(f"{name!r} is no variation")
    return converter.Identify(*targets)


def _several(values: int | Iterable[int]) -> Iterable[int]:
    return [values] if isinstance(values, int) else values


def _axes(xs: Sequence[Operand]) -> tuple[int, int, list[int]]:
    """Returns the tensors' rank, the axis that the operation works on, and the other axes."""
    ranks = {len(x.type.dimensions) for x in xs if x.type.type != "INT32"}
    if len(ranks) != 1:
        raise CaseError(f"the tensors among {list(xs)} must have one rank")
    rank = ranks.pop()
    axis = next((x.value[0] for x in xs if x.type.type == "INT32" and x.value), rank - 1)
    return rank, axis, [other for other in range(rank) if other != axis % rank]
