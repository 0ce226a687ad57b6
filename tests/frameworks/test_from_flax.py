import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from flax_nnx import needs_nnx, nnx
from helpers import assert_close, normal, randomized

import nnjax

pytestmark = pytest.mark.usefixtures("standard_promotion")
both_apis = pytest.mark.parametrize(
    "api", [linen, pytest.param(nnx, marks=needs_nnx)], ids=["linen", "nnx"]
)

KEY = jax.random.key(0)
X = normal(0, 4, 6, 3)
LENGTHS = np.array([4, 6, 1, 3])
# The weights are replaced, and the usual initializers are slow to compile.
ZEROS = dict.fromkeys(("kernel_init", "recurrent_kernel_init"), jax.nn.initializers.zeros)


def cell(api, kind="GRUCell", inputs=3, units=5, **options):
    if api is linen:
        return getattr(linen, kind)(units, **ZEROS | options)
    return getattr(nnx, kind)(inputs, units, rngs=nnx.Rngs(0), **ZEROS | options)


def weighted(module, *args):
    """Returns arguments for `from_flax` with random biases, since zeros could hide a fault."""
    if isinstance(module, linen.Module):
        return module, randomized(jax.eval_shape(module.init, KEY, *args or (X,)))
    nnx.update(module, randomized(nnx.state(module, nnx.Param)))
    return module, None


def call(module, variables, *args, **options):
    return (module if variables is None else module.bind(variables))(*args, **options)


def flipped(state):
    """Converts between our (h, c) and the (c, h) that Flax's LSTM carries."""
    return (state.c, state.h) if isinstance(state, nnjax.LSTMState) else state


@both_apis
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SimpleCell", {}),
        ("SimpleCell", {"residual": True}),
        ("GRUCell", {}),
        ("LSTMCell", {}),
        ("OptimizedLSTMCell", {}),
        ("GRUCell", {"activation_fn": linen.relu}),
        ("LSTMCell", {"activation_fn": linen.sigmoid}),
    ],
)
def test_cells_match(api, kind, options):
    start = normal(1, 4, 5)
    if "LSTM" in kind:
        start = nnjax.LSTMState(start, normal(2, 4, 5))
    source = weighted(cell(api, kind, **options), flipped(start), X[:, 0])
    y, [state] = nnjax.step(nnjax.from_flax(*source), X[:, 0], [start])
    assert_close((flipped(state), y), call(*source, flipped(start), X[:, 0]), rtol=0)


@needs_nnx
@pytest.mark.parametrize(
    "function", [linen.relu6, linen.hard_tanh, jax.nn.identity, jax.lax.logistic]
)
def test_activations_match(function):
    source, x = weighted(cell(nnx, "SimpleCell", activation_fn=function)), 8 * X[:, 0]
    y, _ = nnjax.step(nnjax.from_flax(*source), x)
    assert_close(y, call(*source, np.zeros((4, 5), np.float32), x)[1], rtol=0)


@both_apis
def test_bidirectional_matches_with_lengths(api):
    fw, bw = api.RNN(cell(api, "LSTMCell"), reverse=True), api.RNN(cell(api, units=2))
    source = weighted(api.Bidirectional(fw, bw, return_carry=True))
    carry, expected = call(*source, X, seq_lengths=LENGTHS)
    y, [state] = nnjax.stack(nnjax.from_flax(*source), X, lengths=LENGTHS)
    included = np.arange(6)[:, None] < LENGTHS[:, None, None]
    assert_close((y, [*map(flipped, state)]), (np.where(included, expected, 0), carry), rtol=0)


@both_apis
def test_a_cell_that_both_directions_share_matches(api):
    shared = cell(api, "SimpleCell")
    source = weighted(api.Bidirectional(api.RNN(shared), api.RNN(shared)))
    assert_close(nnjax.stack(nnjax.from_flax(*source), X)[0], call(*source, X), rtol=0)


@both_apis
def test_a_time_major_sequential_matches(api):
    rnns = [api.RNN(c, time_major=True) for c in (cell(api), cell(api, "SimpleCell", 5, 2))]
    source = weighted(linen.Sequential(rnns) if api is linen else nnx.Sequential(*rnns))
    y, _ = nnjax.stack(nnjax.from_flax(*source), X, time_major=True)
    assert_close(y, call(*source, X), rtol=0)


@needs_nnx
def test_a_list_takes_a_list_of_variables():
    first = weighted(linen.RNN(cell(linen)))
    second = weighted(nnx.RNN(cell(nnx, "SimpleCell", 5, 2)))
    layers = nnjax.from_flax([first[0], second[0]], [first[1], None])
    assert_close(nnjax.stack(layers, X)[0], call(*second, call(*first, X)), rtol=0)


@needs_nnx
def test_an_nnx_list_is_a_list():
    cells = [weighted(cell(nnx))[0], weighted(cell(nnx, "SimpleCell", 5, 2))[0]]
    assert_close(nnjax.from_flax(nnx.List(cells)), nnjax.from_flax(cells), atol=0, rtol=0)


def test_every_form_of_linen_variables_gives_the_same_layers():
    module, variables = weighted(linen.RNN(cell(linen)))
    boxed = jax.tree.map(lambda a: linen.Partitioned(a, (None,) * a.ndim), variables)
    other = module.bind(randomized(variables, seed=1))
    expected = nnjax.from_flax(module, variables)
    for source in [
        (module, variables["params"]),
        (module, flax.core.freeze(variables)),
        (module, flax.core.freeze(variables["params"])),
        (module, boxed),
        (module.bind(variables),),
        (module.cell, variables["params"]["cell"]),
        (other, variables),
    ]:
        assert_close(nnjax.from_flax(*source), expected, atol=0, rtol=0)


def test_a_bound_submodule_matches():
    class Model(linen.Module):
        def setup(self):
            self.encoder = linen.RNN(cell(linen))

        def __call__(self, x):
            return self.encoder(x)

    model, variables = weighted(Model())
    bound = model.bind(variables)
    for given in None, variables["params"]["encoder"]:
        assert_close(nnjax.stack(nnjax.from_flax(bound.encoder, given), X)[0], bound(X), rtol=0)


@both_apis
def test_gradients_reach_the_flax_weights_under_jit(api):
    module, weights = weighted(api.RNN(cell(api)))
    if api is nnx:
        graph, weights, rest = nnx.split(module, nnx.Param, ...)

    def losses(weights):
        source = (
            (module, weights)
            if api is linen
            else (nnx.merge(graph, weights, rest, copy=True), None)
        )
        ys = nnjax.stack(nnjax.from_flax(*source), X)[0], call(*source, X)
        return [jnp.sin(y).sum() for y in ys]

    assert_close(*jax.jit(jax.jacrev(losses))(weights))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("on_host", [False, True])
def test_arrays_are_copies_in_the_same_dtype(dtype, on_host):
    module, variables = weighted(
        linen.RNN(cell(linen, "SimpleCell", param_dtype=dtype, dtype=dtype))
    )
    weights = variables["params"]["cell"]
    before = [
        weights["i"]["kernel"].T.copy(),
        weights["h"]["kernel"].T.copy(),
        weights["i"]["bias"].copy(),
    ]
    variables = variables if on_host else jax.tree.map(jnp.array, variables)
    [params] = nnjax.from_flax(module, variables)
    for leaf in jax.tree.leaves(variables):
        leaf.fill(0) if on_host else leaf.delete()
    assert all(isinstance(a, jax.Array) and a.dtype == dtype for a in jax.tree.leaves(params))
    assert_close(params, before, atol=0, rtol=0)


def doubled(api):
    class Doubled(api.RNN):
        def __call__(self, x):
            return super().__call__(2 * x)

    return Doubled(cell(api))


def summed(api):
    return api.Bidirectional(api.RNN(cell(api)), api.RNN(cell(api)), merge_fn=jnp.add)


@both_apis
@pytest.mark.filterwarnings("ignore:carry_init is provided")
@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda api: cell(api, activation_fn=api.gelu), ValueError, "activation_fn is gelu"),
        (lambda api: cell(api, gate_fn=api.hard_sigmoid), ValueError, "gate_fn is hard_sigmoid"),
        (lambda api: cell(api, carry_init=api.initializers.ones), ValueError, "carry_init is not"),
        (lambda api: api.RNN(cell(api), reverse=True), ValueError, "module.reverse is True"),
        (summed, ValueError, "module.merge_fn is not the default"),
        (doubled, TypeError, "Doubled that overrides __call__"),
        (lambda api: api.Bidirectional(abs, abs), TypeError, "module.forward_rnn must be"),
    ],
)
def test_refusals_of_options(api, make, error, message):
    module = make(api)
    with pytest.raises(error, match=message):
        nnjax.from_flax(module)


def gru_variables(**options):
    return weighted(linen.RNN(cell(linen), **options))[1]


def per_step_weights():
    options = {"variable_broadcast": False, "split_rngs": {"params": True}}
    return weighted(linen.RNN(cell(linen), variable_axes={"params": 0}, **options))


def with_dense(dense):
    module = cell(nnx)
    module.dense_i = dense
    return (module,)


def two_layouts():
    return (nnx.Sequential(nnx.RNN(cell(nnx)), nnx.RNN(cell(nnx, inputs=5), time_major=True)),)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: (linen.RNN(linen.MGUCell(5)),), TypeError, "module.cell must be .*MGUCell"),
        (lambda: (linen.ConvLSTMCell(5, (2,)),), TypeError, "module must be .*ConvLSTMCell"),
        (lambda: (cell(linen),), TypeError, "needs variables"),
        (lambda: (cell(linen), X), TypeError, "variables must be what init returns"),
        (lambda: ([cell(linen)], gru_variables()), TypeError, "an entry for each of 1 modules"),
        (lambda: (cell(linen), gru_variables()), ValueError, "variables has no ir/kernel"),
        (
            lambda: (linen.RNN(cell(linen, "LSTMCell")), gru_variables()),
            ValueError,
            "variables has no cell/ii/kernel",
        ),
        (
            lambda: (linen.RNN(cell(linen, units=4)), gru_variables()),
            ValueError,
            r"has shape \(3, 5\), but must be \[inputs, 4\]",
        ),
        (lambda: (linen.RNN(cell(linen)), {"cell": X}), ValueError, "has no cell/ir/kernel"),
        (per_step_weights, ValueError, r"has shape \(6, 3, 5\).* variable_axes"),
    ],
)
def test_refusals_of_linen_modules_and_variables(make, error, message):
    source = make()
    with pytest.raises(error, match=message):
        nnjax.from_flax(*source)


@needs_nnx
@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: (cell(nnx), {}), TypeError, "variables must be None"),
        (two_layouts, ValueError, "differ in time_major"),
        (lambda: (nnx.eval_shape(lambda: cell(nnx)),), TypeError, "array, got .*ShapeDtypeStruct"),
        (lambda: (cell(nnx, promote_dtype=lambda a, dtype: a),), ValueError, "promote_dtype is"),
        (
            lambda: with_dense(nnx.Linear(3, 15, dot_general=max, rngs=nnx.Rngs(0))),
            ValueError,
            "module.dense_i.dot_general is not the default",
        ),
        (
            lambda: with_dense(nnx.LoRALinear(3, 15, lora_rank=2, rngs=nnx.Rngs(0))),
            TypeError,
            "module.dense_i is .*LoRALinear that overrides __call__",
        ),
    ],
)
def test_refusals_of_nnx_modules(make, error, message):
    source = make()
    with pytest.raises(error, match=message):
        nnjax.from_flax(*source)


@pytest.mark.parametrize("importer", [nnjax.from_torch, nnjax.from_keras])
def test_the_other_importers_point_here(importer):
    with pytest.raises(TypeError, match=r"Use nnjax\.from_flax"):
        importer(cell(linen))


@pytest.mark.thorough
@pytest.mark.parametrize("time_major", [False, True])
def test_layouts_are_compared_at_any_depth(time_major):
    first = linen.Sequential([linen.RNN(linen.GRUCell(4), time_major=True)])
    module = linen.Sequential([first, linen.RNN(linen.GRUCell(4), time_major=time_major)])
    y, variables = module.init_with_output(jax.random.key(0), X)
    if time_major:
        assert_close(nnjax.stack(nnjax.from_flax(module, variables), X, time_major=True)[0], y)
        return
    for source in module, list(module.bind(variables).layers):
        with pytest.raises(ValueError, match="differ in time_major"):
            nnjax.from_flax(source, variables if source is module else None)
