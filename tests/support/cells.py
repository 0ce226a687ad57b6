"""Cells as users write them: `cell(weights, x, state)` for one row, with random arguments."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from helpers import normal
from jax import lax
from jax.nn import sigmoid

INPUTS, UNITS = 5, 6


class Case(NamedTuple):
    cell: object
    weights: dict
    x: object = (INPUTS,)  # one row's shape
    state: object = ((UNITS,),)

    def arguments(self, *leading, batch):
        """Returns random weights, an x with these `leading` axes, and a state for `batch`."""
        weights = {n: normal(i, *shape) / 2 for i, (n, shape) in enumerate(self.weights.items())}
        state = tuple(abs(normal(20 + i, *batch, *shape)) for i, shape in enumerate(self.state))
        return weights, normal(10, *leading, *self.x), state


ON_THE_KERNEL, AS_A_SCAN = {}, {}
PLAIN = {"w": (UNITS, INPUTS), "r": (UNITS, UNITS), "b": (UNITS,)}


def case(table, weights=PLAIN, **shapes):
    def register(cell):
        table[cell.__name__] = Case(cell, weights, **shapes)

    return register


@case(ON_THE_KERNEL)
def a_matrix_used_twice(p, x, state):
    h = jnp.tanh(p["r"] @ jnp.tanh(p["w"] @ x + p["r"] @ state[0]) + state[0] @ p["r"] + p["b"])
    return h, (h,)


@case(ON_THE_KERNEL)
def operands_made_in_the_step(p, x, state):
    scaled = p["r"] * p["b"] / jnp.linalg.norm(p["r"])
    h = jnp.tanh(scaled @ (sigmoid(p["w"] @ jnp.sin(x * p["b"][:INPUTS])) * state[0]))
    return p["w"].T @ h, (h,)


@jax.custom_jvp
def rounded(x):
    return jnp.round(4 * x) / 4


rounded.defjvp(lambda primals, tangents: (rounded(*primals), tangents[0]))


@jax.custom_jvp
def damped_product(w, v):
    return w @ v


damped_product.defjvps(lambda dw, _, w, v: 0.5 * dw @ v, lambda dv, _, w, v: 3 * w @ dv)


@case(ON_THE_KERNEL)
def custom_jvp(p, x, state):
    h = rounded(jnp.tanh(rounded(p["w"]) @ x + damped_product(p["r"], state[0])))
    return jax.nn.relu(h) + p["b"], (h,)


@jax.custom_vjp
def clipped_gradient(x):
    return x


clipped_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


@case(ON_THE_KERNEL)
def custom_vjp(p, x, state):
    h = jnp.tanh(clipped_gradient(p["w"] @ x + p["r"] @ state[0]) + p["b"])
    return h, (h,)


@case(ON_THE_KERNEL, {"w": (4 * UNITS, INPUTS), "r": (2, 12, 3)}, state=[(UNITS,)] * 4)
def slstm_with_heads(p, x, state):
    h, c, n, m = state
    recurrent = jnp.einsum("hoi,hi->ho", p["r"], h.reshape(2, 3)).reshape(2, 4, 3)
    i, f, z, o = (p["w"] @ x).reshape(4, UNITS) + recurrent.swapaxes(0, 1).reshape(4, UNITS)
    top = jnp.maximum(jax.nn.log_sigmoid(f) + m, i)
    i, f = jnp.exp(i - top), jnp.exp(jax.nn.log_sigmoid(f) + m - top)
    c, n = f * c + i * jnp.tanh(z), f * n + i
    h = sigmoid(o) * c / n
    return h, (h, c, n, top)


@case(ON_THE_KERNEL, {"w": (3, UNITS, INPUTS), "mix": (4, UNITS)}, state=[(UNITS, UNITS)])
def a_matrix_as_state(p, x, state):
    q, k, v = p["w"] @ x
    memory = 0.8 * state[0] + jnp.outer(v, jax.nn.softmax(k))
    return (memory @ q, p["mix"] @ memory, memory.T @ p["mix"].T), (memory,)


@case(ON_THE_KERNEL)
def norms(p, x, state):
    sums = p["w"] @ x + p["r"] @ state[0]
    z = jax.nn.standardize(sums) * p["b"]
    h = z * lax.rsqrt(jnp.mean(z**2) + 1e-6) - jax.nn.logsumexp(z) + sums.max() - sums.min()
    return {"h": h, "best": jnp.argmax(z), "any": (z > 0).any()}, (jnp.tanh(h),)


@case(ON_THE_KERNEL, state=[(UNITS,), (UNITS,), ()])
def layout(p, x, state):
    h, older, total = state
    z = jnp.stack([h[::-1], jnp.roll(older, 2), jnp.pad(x, (1, 0))], -1).T.reshape(-1)
    new = jnp.tanh(jnp.concatenate([p["w"], p["r"]], 1) @ z[1::2][:9].repeat(2)[:11])
    return jnp.tile(new[:2], 2), (new, h, total + p["b"] @ new)


@case(ON_THE_KERNEL, {"table": (7, UNITS), "r": (UNITS, UNITS)})
def embedding(p, x, state):
    h = jnp.tanh(p["table"][jnp.argmax(x)] + p["r"] @ state[0])
    return p["table"] @ h, (h,)


@case(ON_THE_KERNEL, {"filter": (1, 1, 3), "r": (UNITS, UNITS)}, x=(1, 1, UNITS))
def convolved_input(p, x, state):
    h = jnp.tanh(lax.conv(x, p["filter"], (1,), "SAME")[0, 0] + p["r"] @ state[0])
    return h, (h,)


@case(ON_THE_KERNEL)
def singular_at_zero(p, x, state):
    h = jnp.tanh(p["w"] @ (x / jnp.linalg.norm(x)) + p["r"] @ state[0] + p["b"] * jnp.log(x @ x))
    return h, (h,)


@case(ON_THE_KERNEL)
def checkpointed(p, x, state):
    h = jax.checkpoint(lambda h: jnp.tanh(p["w"] @ x + p["r"] @ h + p["b"]))(state[0])
    return h, (h,)


@case(ON_THE_KERNEL)
def broadcast_matrices(p, x, state):
    h = jnp.tanh(
        p["w"] @ x + state[0] @ jnp.full((UNITS, UNITS), 0.25) + state[0] @ p["b"][:, None]
    )
    return h @ p["r"][None], (h,)


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))


@case(ON_THE_KERNEL)
def custom_vjp_of_weights_and_input(p, x, state):
    h = jnp.tanh(p["w"] @ clipped_gradient(x) + reversed_gradient(p["r"]) @ state[0] + p["b"])
    return h, (h,)


@case(ON_THE_KERNEL)
def singular_with_a_cond(p, x, state):
    unit = x / jnp.linalg.norm(x)
    h = lax.cond(x[0] > 0, lambda: p["w"] @ unit, lambda: p["b"]) + state[0]
    h = lax.cond(x[1] > 0, lambda: jnp.tanh(p["r"] @ h), lambda: h)
    return h, (h,)


@case(AS_A_SCAN)
def the_inputs_product_in_custom_vjp(p, x, state):
    h = jnp.tanh(sign_feedback(p["w"], x) + p["r"] @ state[0] + p["b"])
    return h, (h,)


@case(ON_THE_KERNEL, {"b": (30,)}, x=(30,), state=[(30, 30)])
def two_large_matrices_of_a_row(p, x, state):
    memory = jnp.tanh(state[0] @ state[0] / 30 + jnp.outer(x, p["b"]))
    return memory[0], (memory,)


@case(ON_THE_KERNEL)
def cond(p, x, state):
    h = lax.cond(state[0][0] > 0, lambda h: jnp.tanh(p["r"] @ h), lambda h: p["b"] * h, state[0])
    return h, (h + p["w"] @ x,)


@case(ON_THE_KERNEL, {"filter": (2, 4, 3)}, x=(2, 5), state=[(2, 5)])
def convolved_state(p, x, state):
    h = jnp.tanh(lax.conv(jnp.concatenate([x, state[0]])[None], p["filter"], (1,), "SAME")[0])
    return h, (h,)


@case(AS_A_SCAN)
def spectrum(p, x, state):
    h = jnp.fft.fft(jnp.tanh(p["w"] @ x + p["r"] @ state[0]) + p["b"]).real / UNITS
    return h, (h,)


@jax.custom_vjp
def sign_feedback(w, v):
    return w @ v


sign_feedback.defvjp(
    lambda w, v: (w @ v, (w, v)), lambda kept, g: (jnp.outer(g, kept[1]), g @ jnp.sign(kept[0]))
)


@case(AS_A_SCAN)
def a_product_in_custom_vjp(p, x, state):
    h = jnp.tanh(sign_feedback(p["w"], x) + sign_feedback(p["r"], state[0]) + p["b"])
    return h, (h,)


CASES = ON_THE_KERNEL | AS_A_SCAN
