"""The fields of an operator's record."""

import dataclasses
from collections.abc import Mapping
from typing import Literal, NamedTuple

from nnjax._graph.graph import Quantization

ALL_TYPES = "float32", "int8", "uint8", "int16", "int32", "int64", "bool"


class HybridVersions(NamedTuple):
    """The versions that an operator needs to take int8 weights beside a float input."""

    plain: int
    asymmetric: int  # if it quantizes its input with a zero point
    per_channel: int  # if its weights have a scale for each channel


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
    """What the runtimes know of one kind of operator.

    The defaults describe an operator that Micro lacks, that has no integer form, and that LiteRT
    has had in one version since release 1.14.
    """

    # "moves" only copies or selects values, as RESHAPE and MAXIMUM do. "compares" gives bools.
    # "wires" calls a subgraph or accesses a variable, and does no arithmetic of its own.
    role: Literal["computes", "moves", "compares", "wires"] = "computes"

    # The position of the input whose type decides which kernel a runtime uses.
    main_input: int = 0
    # For a dense layer or a convolution, the axis of the weights that runs over output channels,
    # and the position of the bias.
    channel_axis: int | None = None
    bias_input: int | None = None

    # The types of main input that TFLite Micro takes, or None if it lacks the operator. The tuple
    # is empty for an operator that Micro has, but whose tensors nnjax does not check.
    micro_types: tuple[str, ...] | None = None
    micro_constant_inputs: tuple[int, ...] = ()  # the positions of inputs that must be constants
    micro_max_rank: int | None = None

    # The types in which `quantize` may write the operator.
    integer_types: tuple[str, ...] = ()
    # Whether all its tensors must have one scale. An operator that moves or compares needs no flag.
    shares_scale: bool = False
    # By the output's type, the quantization that the kernels demand of it.
    fixed_output: Mapping[str, Quantization] = dataclasses.field(default_factory=dict)

    # A file states a version for each operator, so that an old LiteRT refuses what it would get
    # wrong. A use needs the highest version that applies to it. These follow `op_version.cc`.
    first_version: int = 1
    type_versions: Mapping[str, int] = dataclasses.field(default_factory=dict)  # by the main input
    option_versions: Mapping[str, int] = dataclasses.field(default_factory=dict)  # if it is set
    high_rank_version: int = 1  # for more than four axes
    high_rank_broadcast_version: int = 1  # for a broadcast over more than four axes
    hybrid_versions: HybridVersions | None = None
    # The release of LiteRT that brought each version, as in `runtime_version.cc`. Versions that
    # release 1.14 already had are left out.
    releases: Mapping[int, str] = dataclasses.field(default_factory=dict)
