"""The SVDF cell: a low-rank filter over the latest inputs."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from nnjax._base import checks
from nnjax._base.pytree import public, pytree, static
from nnjax._cells.base import Affine, Apply, Cell, Port, Ports, Recurrence, Vectors
from nnjax._cells.fields import Fields
from nnjax._cells.weights import glorot, split_key
from nnjax._numerics.activations import ACTIVATIONS, Activation
from nnjax._numerics.quantized import Weights, shape_of


@public
@pytree
class SVDFParams:
    """An SVDF layer with I inputs, U units, F = U * rank filters and a memory of M steps.

        y[t] = activation(b + sum over a unit's filters of
                              sum over m of Wt[:, m] * (Wf·x[t - M + 1 + m]))

    Unit u owns the `rank` consecutive filters from `u * rank`. The state, `[..., F*M]`,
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
    """Draws Glorot-uniform weights for `units * rank` filters of `memory` steps.

    The bias is zero.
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


def _ports(params: SVDFParams, name: str) -> Ports:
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
    return Ports(Port(input_size), None, Port(filters // rank), state=Port(filters * memory))


def _recurrence(params: SVDFParams) -> Recurrence:
    activation, rank = ACTIVATIONS[params.activation], params.rank
    filters, memory = shape_of(params.time_weights)

    def step(apply: Apply, vectors: Vectors, state: Array) -> tuple[Array, Array]:
        batch = state.shape[:-1]
        past = state.reshape(*batch, filters, memory)[..., :-1]
        newest = apply("features")[..., None]
        window = jnp.concatenate([past, newest], axis=-1)
        y = (window * vectors["time"]).sum(-1).reshape(*batch, filters // rank, rank).sum(-1)
        if vectors["bias"] is not None:
            y += vectors["bias"]
        shifted = jnp.concatenate([window[..., 1:], jnp.zeros_like(newest)], axis=-1)
        return activation(y), shifted.reshape(state.shape)

    return Recurrence(
        maps={"features": Affine(input=params.feature_weights)},
        vectors={"time": params.time_weights, "bias": params.bias},
        step=step,
    )


SVDF = Cell(_ports, _recurrence, lambda _: {"feature_weights": 1, "time_weights": 1})
