"""The SVDF (singular value decomposition filter): a low-rank filter over the latest inputs."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from nnjax._base import checks
from nnjax._base.pytree import public, pytree, static
from nnjax._cells.base import Arithmetic, Cell, CellSpecs, Parameters, VectorSpec
from nnjax._cells.fields import Fields
from nnjax._cells.weights import glorot, split_key
from nnjax._numerics.activations import ACTIVATIONS, Activation
from nnjax._numerics.quantized import Weights, shape_of, to_float


@public
@pytree
class SVDFParams(Parameters):
    """An SVDF layer with I inputs, U units, F = U * rank filters and a memory of M steps.

        y[t] = activation(b + sum over a unit's filters of
                              sum over m of Wt[:, m] * (Wf·x[t - M + 1 + m]))

    Unit u sums the `rank` consecutive filters that start at `u * rank`. The state, `[..., F*M]`,
    is laid out as in NNAPI: for each filter, its last M - 1 values of `Wf·x`, oldest
    first, and then a slot that is ignored on the way in and zero on the way out.

    Attributes:
        feature_weights: Wf, `[F, I]`.
        time_weights: Wt, `[F, M]`, oldest step first.
        bias: b, `[U]`.
        activation: The activation's name. Static.
        rank: The number of filters for each unit. Static.
    """

    feature_weights: Weights
    time_weights: Weights
    bias: Array | None = None
    activation: Activation = static(default="relu")
    rank: int = static(default=1)

    @property
    def input_size(self) -> int:
        """The width of x."""
        return shape_of(self.feature_weights)[-1]

    @property
    def output_size(self) -> int:
        """The width of y."""
        return shape_of(self.feature_weights)[-2] // self.rank


def init_svdf(
    key: Array,
    input_size: int,
    units: int,
    *,
    memory: int,
    rank: int = 1,
    activation: Activation = "relu",
    dtype: DTypeLike = jnp.float32,
) -> SVDFParams:
    """Returns the parameters of a new SVDF layer, with Glorot-uniform weights and a zero bias.

    Args:
        key: A PRNG key.
        input_size: The width of x.
        units: The width of the output.
        memory: The number of steps that each filter sees, the current one included.
        rank: The number of filters for each unit.
        activation: The activation's name.
        dtype: The dtype of every array.
    """
    checks.choice("activation", activation, ACTIVATIONS)
    checks.float_dtype("dtype", dtype)
    checks.count("input_size", input_size)
    checks.count("memory", memory)
    filters = checks.count("units", units) * checks.count("rank", rank)
    feature_key, time_key = split_key(key, 2)
    return SVDFParams(
        feature_weights=glorot(feature_key, filters, input_size, dtype),
        time_weights=glorot(time_key, filters, memory, dtype),
        bias=jnp.zeros(units, dtype),
        activation=activation,
        rank=int(rank),
    )


def _specs(params: SVDFParams, name: str) -> CellSpecs:
    fields = Fields(params, name)
    rank = checks.count(f"{name}.rank", params.rank)
    filters, input_size = fields.matrix("feature_weights")
    why = f"one for each row of feature_weights {filters, input_size}"
    memory = fields.columns("time_weights", filters, why)
    if memory < 1:
        raise fields.misshapen("time_weights", "have a column for at least one step")
    if filters % rank:
        raise fields.misshapen("feature_weights", f"have a multiple of rank = {rank} rows")
    fields.vector("bias", filters // rank, f"one value for every {rank} of {filters} filters")
    return CellSpecs(
        VectorSpec(input_size),
        None,
        VectorSpec(filters // rank),
        state=VectorSpec(filters * memory),
    )


def _step(p: SVDFParams, use: Arithmetic, x: Array, _: None, state: Array) -> tuple[Array, Array]:
    filters, memory = shape_of(p.time_weights)
    newest = (use.matrix(p.feature_weights) @ x)[:, None]
    window = jnp.concatenate([state.reshape(filters, memory)[:, :-1], newest], axis=1)
    filtered = (window * to_float(p.time_weights).astype(use.dtype)).sum(1)
    y = filtered.reshape(filters // p.rank, p.rank).sum(1)
    shifted = jnp.concatenate([window[:, 1:], jnp.zeros_like(newest)], axis=1)
    return ACTIVATIONS[p.activation](use.biased(y, p.bias)), shifted.reshape(state.shape)


SVDF = Cell(_specs, _step, lambda _: {"feature_weights": 1, "time_weights": 1})
