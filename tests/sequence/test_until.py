"""`nnjax.scan` with no x, and with `until`."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cells import reversed_gradient
from flax import linen
from helpers import assert_close, equations, int8_lstms, layer, normal, sweep, sweep_product
from hypothesis import given, settings
from jax import lax
from jax.experimental import checkify
from plain_scan import plain_scan

import nnjax
from nnjax._loop import lowering

UNITS = 4
W = {"h": 0.5 * normal(0, UNITS, UNITS), "x": normal(1, 2, UNITS), "b": normal(2, UNITS)}


@pytest.fixture(params=["kernel", "scan"])
def implementation(request):
    """A GPU has no kernel for `until`, but its gradient may take one."""
    has_kernel = jax.default_backend() == "cpu" and not request.config.getoption("emulate")
    chosen = request.param if has_kernel or request.param == "scan" else "experimental"
    with nnjax.implementation(chosen):
        yield chosen


class State(NamedTuple):
    h: jax.Array
    left: jax.Array  # steps


def step(w, x, state, *, harmless=False):
    """A step that gives NaN past a row's end, as does its derivative, unless `harmless`."""
    left = state.left.astype(jnp.float32)
    root = jnp.sqrt((jnp.maximum(left, 1) if harmless else left) - 0.5 + 0.01 * state.h[0])
    h = jnp.tanh(state.h @ w["h"] + w["b"] * root + (0 if x is None else x @ w["x"]))
    return 2 * h, State(h, state.left - 1)


def has_ended(state):
    return state.left <= 0


def start(left):
    left = np.asarray(left, np.int32)
    return State(0.5 * normal(3, *left.shape, UNITS), left)


def decode(w, x, state, **options):
    cell = functools.partial(step, w)
    return nnjax.scan(cell, x, state, until=has_ended, batch_ndim=state.left.ndim, **options)


def expected(w, x, state, length=None, lengths=None, mask=None, **options):
    """A plain scan with a mask of each row's first `left` steps, among those that are included."""
    options.pop("checkpoint", None)
    axis = 0 if options.get("time_major") else state.left.ndim
    steps = x.shape[axis] if length is None else length
    included = np.ones((*state.left.shape, steps), bool)
    if lengths is not None:
        included &= np.arange(steps) < lengths[..., None]
    if mask is not None:
        included &= np.moveaxis(mask, axis, -1)
    order = slice(None, None, -1 if options.get("reverse") else 1)
    counts = included[..., order].cumsum(-1)[..., order]
    ran = np.moveaxis(included & (counts <= np.asarray(state.left)[..., None]), -1, axis)
    x = None if x is None else jnp.where(ran[..., None], x, 0)
    cell = functools.partial(step, w, harmless=True)
    return plain_scan(cell, x, state, batch_ndim=state.left.ndim, mask=ran, **options)


def loss_of(f, left, **options):
    def loss(w, x, h):
        y, last = f(w, x, State(h, left), **options)
        return jnp.sin(y).sum() + (last.h**2).sum(), (y, last)

    return loss


def assert_agrees(x, state, *, gradient=True, **options):
    losses = (loss_of(f, state.left, **options) for f in (decode, expected))
    ours, theirs = (jax.value_and_grad(f, (0, 1, 2), True) if gradient else f for f in losses)
    assert_close(jax.jit(ours)(W, x, state.h), jax.jit(theirs)(W, x, state.h), atol=1e-4)


@pytest.mark.usefixtures("implementation")
class TestValuesAndGradients:
    def test_without_an_input(self):
        assert_agrees(None, start([3, 0, 5, 1]), length=7)

    @pytest.mark.parametrize(
        ("time_major", "reverse", "padding", "checkpoint"),
        sweep_product(
            [False, True], [False, True], [None, "lengths", "mask"], [None, 4], plain=[], every=4
        ),
    )
    def test_with_an_input(self, time_major, reverse, padding, checkpoint):
        leading = (9, 5) if time_major else (5, 9)
        given = {"lengths": np.array([7, 8, 2, 0, 6]), "mask": normal(5, *leading) > -0.5}
        options = {padding: given[padding]} if padding else {}
        options |= {"time_major": time_major, "reverse": reverse, "checkpoint": checkpoint}
        assert_agrees(normal(4, *leading, 2), start([3, 0, 5, 1, 4]), **options)

    @pytest.mark.parametrize(
        ("time_major", "reverse"), sweep_product([False, True], [False, True], plain=[(True, True)])
    )
    def test_each_layout_is_zero_after_the_end(self, time_major, reverse):
        options = {"length": 9, "time_major": time_major, "reverse": reverse}
        assert_agrees(None, start([[3, 0, 5], [1, 2, 2]]), gradient=False, **options)

    @pytest.mark.thorough
    @pytest.mark.parametrize(("left", "length"), [([40, 3], 101), ([2, 200], 96), ([0, 0], 70)])
    def test_a_long_loop(self, left, length):
        x = normal(4, 2, length, 2)
        x[0, left[0] :] = np.nan
        assert_agrees(x, start(left), reverse=False)

    @pytest.mark.thorough
    @pytest.mark.parametrize(("left", "length"), [(3, 5), ([2, 0], 1), ([2, 1], 0), ([], 3)])
    def test_small_sizes(self, left, length):
        assert_agrees(None, start(left), length=length)

    @pytest.mark.thorough
    @pytest.mark.parametrize("reverse", [False, True])
    def test_a_reset_acts_as_it_does_under_a_mask(self, reverse):
        x, h, reset = normal(4, 6, 8, 2), normal(5, 6, UNITS), normal(6, 6, 8) > 0.8

        def cell(x, h):
            h = jnp.tanh(h @ W["h"] + x @ W["x"])
            return h, h

        def until(h):
            return h[0] > 0.9

        options = {"reset": reset, "reverse": reverse}
        every, _ = plain_scan(cell, x, h, batch_ndim=1, **options)
        order = slice(None, None, -1 if reverse else 1)
        before = np.concatenate([h[:, None], every[:, order]], 1)[:, :-1]
        ran = ~np.logical_or.accumulate(before[..., 0] > 0.9, 1)[:, order]
        assert (reset & ~ran).any()
        assert (reset & ran).any()
        found = nnjax.scan(cell, x, h, until=until, **options)
        assert_close(found, plain_scan(cell, x, h, batch_ndim=1, mask=ran, **options))

    @pytest.mark.thorough
    def test_until_closes_over_a_traced_value(self):
        def halvings(limit, h):
            def cell(_, h):
                return h, h / 2

            return nnjax.scan(cell, None, h, length=6, batch_ndim=1, until=lambda h: h < limit)[1]

        h, limits = np.float32([8, 3, 0.5]), np.float32([1, 4])
        found = jax.jit(jax.vmap(halvings, (0, None)))(limits, h)
        assert_close(found, np.array([[0.5, 0.75, 0.5], [2, 3, 0.5]]))
        gradients = jax.grad(lambda *a: halvings(*a).sum(), (0, 1))(1.0, h)
        assert_close(gradients, (0, np.array([1 / 16, 1 / 4, 1])))

    @pytest.mark.thorough
    @pytest.mark.parametrize("length", [6, pytest.param(70, marks=pytest.mark.exhaustive)])
    def test_forward_mode_and_second_order(self, length):
        state = start([3, 0, 5])

        def derivatives(f):
            def loss(w):
                return loss_of(f, state.left, length=length)(w, None, state.h)[0]

            return jax.jit(
                lambda w: (jax.jvp(loss, (w,), (w,)), jax.jvp(jax.grad(loss), (w,), (w,)))
            )(W)

        assert_close(derivatives(decode), derivatives(expected), atol=1e-4)

    @pytest.mark.thorough
    def test_the_jvp_of_a_gradient_through_a_custom_vjp(self):
        state = start([3, 0, 5])

        def second(scan, **options):
            def loss(w):
                def cell(_, state):
                    return step(
                        w, None, state._replace(h=reversed_gradient(state.h)), harmless=True
                    )

                return jnp.sin(
                    scan(cell, np.zeros((3, 6)), state, batch_ndim=1, **options)[0]
                ).sum()

            return jax.jit(lambda w: jax.jvp(jax.grad(loss), (w,), (w,)))(W)

        actual = second(nnjax.scan, until=has_ended)
        assert_close(actual, second(plain_scan, lengths=state.left), atol=1e-4)

    @pytest.mark.thorough
    def test_a_linear_loop_can_be_transposed(self):
        def sums(x):
            def cell(x, state):
                return state.h + x, State(state.h + x, state.left - 1)

            first = State(jnp.zeros(2), np.int32([2, 3]))
            return nnjax.scan(cell, x, first, batch_ndim=1, until=has_ended)[0]

        (found,) = jax.linear_transpose(sums, jnp.ones((2, 4)))(jnp.ones((2, 4)))
        assert_close(found, np.array([[2, 1, 0, 0], [3, 2, 1, 0]]))

    @pytest.mark.thorough
    @pytest.mark.parametrize("length", [6, 70])
    @pytest.mark.parametrize("over", ["rows", "weights"])
    def test_vmap(self, over, length):
        state = start([3, 0, 5])
        if over == "rows":

            def mapped(w, x, state, **options):
                return jax.vmap(lambda state: decode(w, x, state, **options))(state)

            ours, theirs = (
                jax.grad(loss_of(f, state.left, length=length), has_aux=True)
                for f in (mapped, expected)
            )
            w = W
        else:
            ours, theirs = (
                jax.vmap(
                    jax.grad(loss_of(f, state.left, length=length), has_aux=True), (0, None, None)
                )
                for f in (decode, expected)
            )
            w = jax.tree.map(lambda a: np.stack([a, -a]), W)
        assert_close(jax.jit(ours)(w, None, state.h), jax.jit(theirs)(w, None, state.h), atol=1e-4)

    @pytest.mark.thorough
    @pytest.mark.parametrize("length", [6, 70])
    @pytest.mark.parametrize("mode", ["shard_map", "explicit"])
    def test_sharding(self, mode, length, implementation):
        if jax.device_count() < 2:
            pytest.skip("it needs two devices")
        state, rows = start([1, 0, 40, 3]), jax.P("rows")

        def sharded(w, x, state, **options):
            f = functools.partial(decode, **options)
            if mode == "shard_map":
                f = jax.shard_map(f, in_specs=(jax.P(), None, rows), out_specs=rows)
            return f(w, x, jax.sharding.reshard(state, rows))

        ours, theirs = (
            jax.jit(jax.grad(loss_of(f, state.left, length=length), has_aux=True))
            for f in (sharded, expected)
        )
        chosen = implementation if mode == "shard_map" else "auto"
        with jax.set_mesh(jax.make_mesh((2,), ("rows",))), nnjax.implementation(chosen):
            found = ours(W, None, state.h)
        assert_close(found, theirs(W, None, state.h), atol=1e-4)

    @pytest.mark.thorough
    def test_keys_in_x_are_drawn_from_a_chunk_at_a_time(self):
        keys, left = jax.random.split(jax.random.key(0), (2, 100)), np.int32([45, 2])

        def cell(key, state):
            h = state.h + jax.random.normal(key, (UNITS,))
            return h, State(h, state.left - 1)

        found = nnjax.scan(cell, keys, start(left), batch_ndim=1, until=has_ended)
        assert_close(found, plain_scan(cell, keys, start(left), batch_ndim=1, lengths=left))

    @pytest.mark.thorough
    def test_sampling_with_a_key_in_the_state(self):
        first = jax.random.split(jax.random.key(0), 5), normal(0, 5, UNITS), np.ones(5, np.int32)

        def cell(w, _, state):
            key, used = jax.random.split(state[0])
            h = jnp.tanh(state[1] @ w + 1)
            word = jax.random.categorical(used, h)
            return (word, h[word]), (key, h, word)

        def total(scan, w, **options):
            (words, y), _ = scan(functools.partial(cell, w), None, first, batch_ndim=1, **options)
            return y.sum(), words

        run = jax.value_and_grad(total, 1, has_aux=True)
        every = np.asarray(total(plain_scan, W["h"], mask=np.ones((5, 20), bool))[1])
        ran = np.arange(20) <= (every == 0).argmax(1)[:, None]
        found = run(nnjax.scan, W["h"], length=20, until=lambda state: state[2] == 0)
        assert_close(found, run(plain_scan, W["h"], mask=ran))

    @pytest.mark.thorough
    def test_a_loop_that_stops_inside_a_cell(self):
        def by_hand(w, state):
            for _ in range(3):
                after = step(w, None, state, harmless=True)[1]
                state = jax.tree.map(functools.partial(jnp.where, state.left > 0), after, state)
            return state

        def total(inner, w):
            def cell(x, h):
                h = inner(w, State(h + x @ w["x"], jnp.where(x[0] > 0, 3, 1))).h
                return h, h

            return nnjax.scan(cell, normal(0, 3, 6, 2), jnp.zeros((3, UNITS)))[0].sum()

        run = jax.jit(jax.value_and_grad(total, 1), static_argnums=0)
        found = run(lambda w, state: decode(w, None, state, length=5)[1], W)
        assert_close(found, run(by_hand, W), atol=1e-4)

    @pytest.mark.thorough
    def test_a_few_rows_with_large_weights(self):
        w, state = 0.05 * normal(0, 512, 512), State(normal(1, 2, 512), np.int32([3, 20]))

        def cell(_, state):
            h = jnp.tanh(state.h @ w)
            return h, State(h, state.left - 1)

        found = nnjax.scan(cell, None, state, length=64, batch_ndim=1, until=has_ended)
        ran = np.arange(64) < state.left[:, None]
        assert_close(found, plain_scan(cell, None, state, batch_ndim=1, mask=ran))

    @pytest.mark.thorough
    @pytest.mark.parametrize("time_major", [False, True])
    def test_many_blocks_of_rows(self, time_major):
        left = np.random.default_rng(0).integers(0, 9, 203)
        assert_agrees(None, start(left), gradient=False, length=500, time_major=time_major)

    @pytest.mark.thorough
    @pytest.mark.exhaustive
    @settings(max_examples=1)
    @given(int8_lstms())
    def test_a_built_in_cell_puts_out_its_zero_point(self, case):
        params, x, state = case
        every, _ = nnjax.lstm(params, x, state)
        limit = np.median(every[..., 0]).astype(np.int8)
        before = np.concatenate([state.h[:, None], every], 1)[:, :-1]
        ran = ~np.logical_or.accumulate(before[..., 0] > limit, 1)
        found = nnjax.scan(params, x, state, until=lambda state: state.h[0] > limit)
        assert_close(found, nnjax.lstm(params, x, state, mask=ran), atol=0, rtol=0)

    @pytest.mark.thorough
    @pytest.mark.parametrize("policy", ["bfloat16"])
    def test_policies(self, policy):
        params, x = layer("gru"), normal(4, 5, 8, 3)

        def own(x, h):
            return nnjax.gru_cell(params, x, h)

        scan, first = nnjax.with_policy(nnjax.scan, policy), np.zeros((5, 4), np.float32)
        for cell in params, own:
            every, _ = scan(cell, x, first)
            lengths = 1 + np.argmax(np.append(every[:, :-1, 0] < 0, [[True]] * 5, 1), 1)
            found = scan(cell, x, first, until=lambda h: h[0] < 0)
            assert lengths.min() < 8
            assert_close(found, scan(cell, x, first, lengths=lengths))


@pytest.mark.parametrize("impl", sweep(["auto", "scan"], "auto"))
def test_no_input_and_no_until(impl):
    class Counter:
        def zero_state(self):
            return {"count": 0, "table": jnp.arange(6).reshape(2, 3)}

        def __call__(self, x, state):
            assert x is None
            return state["count"], state | {"count": state["count"] + state["table"][0, 1]}

    with nnjax.implementation(impl):
        assert nnjax.scan(Counter(), None, length=3)[0].tolist() == [0, 1, 2]
        state = Counter().zero_state() | {"count": np.int32([5])}
        assert nnjax.scan(Counter(), None, state, length=2, batch_ndim=1)[0].tolist() == [[5, 6]]


class TestTheLoopEnds:
    def test_a_callback_runs_only_until_all_rows_have_ended(self):
        calls = []

        def cell(x, state):
            jax.debug.callback(lambda: calls.append(None))
            return step(W, x, state)

        state = start([3, 1])
        found = nnjax.scan(cell, None, state, length=50, batch_ndim=1, until=has_ended)
        assert_close(found, expected(W, None, state, length=50))
        jax.effects_barrier()
        assert len(calls) == 3

    @pytest.mark.thorough
    @pytest.mark.usefixtures("implementation")
    @pytest.mark.parametrize("mapped", [False, True])
    def test_a_loop_of_two_billion_steps_returns(self, mapped):
        """Running all the steps would take hours, so the loop must really stop early."""
        w = 0.1 * normal(0, 128, 128)

        def cell(_, state):
            return (), State(jnp.tanh(state.h @ w), state.left - 1)

        def run(state):
            options = {"length": 2**31 - 1, "batch_ndim": state.left.ndim, "until": has_ended}
            return nnjax.scan(cell, None, state, **options)[1].left

        state = State(normal(1, 3, 128), np.int32([3, 30, -1]))
        assert jax.jit(jax.vmap(run) if mapped else run)(state).tolist() == [0, 0, -1]

    @pytest.mark.thorough
    def test_a_gradient_has_no_product_over_all_the_steps(self):
        state = start([3, 0, 5])
        gradient = jax.grad(loss_of(decode, state.left, length=512), has_aux=True)
        found = equations(jax.make_jaxpr(gradient)(W, None, state.h).jaxpr)
        products = [e for e in found if e.primitive.name in ("dot_general", "outer_sum")]
        assert any(e.invars[0].aval.ndim == 3 for e in products)
        assert max(v.aval.size for e in products for v in e.invars) <= 3 * 32 * UNITS

    @pytest.mark.thorough
    def test_devices_agree_on_the_end_if_the_cell_has_a_collective(self):
        if jax.device_count() < 2:
            pytest.skip("it needs two devices")

        def cell(_, left):
            return lax.psum(1 + 0 * left, "rows"), left - 1

        @jax.shard_map(in_specs=jax.P("rows"), out_specs=jax.P("rows"))
        def run(left):
            return nnjax.scan(cell, None, left, length=4, batch_ndim=1, until=lambda n: n == 0)[0]

        with jax.set_mesh(jax.make_mesh((2,), ("rows",))):
            found = jax.jit(run)(jax.device_put(np.int32([1, 3]), jax.P("rows")))
        assert found.tolist() == [[2, 0, 0, 0], [2, 2, 2, 0]]


@pytest.mark.thorough
class TestElsewhere:
    def test_disable_jit_calls_the_cell_once_for_each_step_taken(self):
        seen, state = [], start([2, 0, 1])

        def cell(x, state):
            seen.append(int(state.left))
            return step(W, x, state)

        with jax.disable_jit():
            found = nnjax.scan(cell, None, state, length=4, batch_ndim=1, until=has_ended)
            mapped = jax.vmap(functools.partial(decode, W, None, length=4))(state)
            none = decode(W, None, start([0, 0]), length=2)[0]
        assert seen == [2, 1, 1]
        assert_close((found, mapped), [expected(W, None, state, length=4)] * 2)
        assert_close(none, np.zeros((2, 2, UNITS)))

    def test_no_tool_blames_a_step_after_the_end(self):
        state = start([2, 0, 1])
        with jax.debug_nans(True):
            decode(W, None, state, length=4)
            cell = functools.partial(step, W)
            with pytest.raises(FloatingPointError, match="step 2 of row"):
                nnjax.scan(
                    cell, None, start([2]), length=4, batch_ndim=1, until=lambda s: s.left < 0
                )
        run = checkify.checkify(functools.partial(decode, length=4), checkify.nan_checks)
        assert run(W, None, state)[0].get() is None

    def test_an_eager_call_compiles_once(self, compilations):
        decode(W, None, start([2, 0, 1]), length=4)
        compilations.clear()
        decode(W, None, start([1, 4, 2]), length=4)
        assert not compilations

    @pytest.mark.parametrize("shapes", ["3, 6", "b, t"])
    @pytest.mark.parametrize("platforms", [None, ["cpu", "cuda", "tpu"]])
    def test_jax_export(self, shapes, platforms):
        x, state, (rows, steps) = (
            normal(4, 3, 6, 2),
            start([2, 0, 5]),
            jax.export.symbolic_shape(shapes),
        )
        types = [((rows, steps, 2), "float32"), ((rows, UNITS), "float32"), ((rows,), "int32")]

        def run(x, h, left):
            y, last = decode(W, None, State(h, left), length=x.shape[1])
            return y, *last, decode(W, x, State(h, left), reverse=True)[0]

        export = jax.export.export(jax.jit(run), platforms=platforms)
        exported = export(*(jax.ShapeDtypeStruct(*t) for t in types))
        wanted = expected(W, None, state, length=6), expected(W, x, state, reverse=True)[0]
        assert_close(exported.call(x, *state), wanted)

    @pytest.mark.parametrize("reverse", [False, True])
    def test_the_scan_for_accelerators(self, reverse, monkeypatch):
        monkeypatch.setattr(lowering, "definition_in_chunks", lowering.definition_on_accelerator)
        with nnjax.implementation("scan"):
            assert_agrees(normal(4, 3, 11, 2), start([6, 0, 2]), gradient=False, reverse=reverse)
            assert_agrees(None, start([20, 9]), gradient=False, length=11, reverse=reverse)

    @pytest.mark.usefixtures("standard_promotion")
    def test_linen_modules_in_the_cell_and_in_until(self):
        class Ponder(linen.Module):
            @linen.compact
            def __call__(self, h):
                think, halt = linen.Dense(UNITS), linen.Dense(1)

                def cell(_, h):
                    return 1, jnp.tanh(think(h))

                options = {"length": 5, "batch_ndim": 1, "until": lambda h: halt(h)[0] > 0}
                return nnjax.scan(cell, None, h, **options)[0].sum(1)

        h, counts = normal(0, 8, UNITS), np.zeros(8, int)
        variables = jax.jit(Ponder().init)(jax.random.key(0), h)
        found = Ponder().apply(variables, h)
        think, halt = (variables["params"][f"Dense_{i}"]["kernel"] for i in range(2))
        for _ in range(5):
            runs = np.asarray(h @ halt <= 0)
            h, counts = np.where(runs, np.tanh(h @ think), h), counts + runs[:, 0]
        assert found.tolist() == counts.tolist()
        assert len(set(counts)) > 1


ERRORS = {
    "needs length": (ValueError, {"length": None}),
    "length must be at least 0": (ValueError, {"length": -1}),
    "length must be an int, got 2.0": (TypeError, {"length": 2.0}),
    "length is 3, but x has 5 steps": (ValueError, {"x": np.ones((2, 5, 2), np.float32)}),
    r"needs batch_ndim, the number of batch axes in state.h \(2, 4\)": (
        ValueError,
        {"batch_ndim": None},
    ),
    r"batch_ndim is 3, but state.h has only the shape \(2, 4\)": (ValueError, {"batch_ndim": 3}),
    r"state.left has shape \(2,\), but must start with": (ValueError, {"batch_ndim": 2}),
    "the batch's shape is unknown": (ValueError, {"state": ()}),
    r"mask has shape \(2, 4\), but must be \(2, 3\)": (ValueError, {"mask": np.ones((2, 4), bool)}),
    "until must be a function": (TypeError, {"until": np.ones(2, bool)}),
    "until must return a bool, got .*int32": (TypeError, {"until": lambda state: state.left}),
    "what until returns must be an array, got None": (TypeError, {"until": lambda state: None}),
    r"one bool for one row's state, got the shape \(4,\)": (
        ValueError,
        {"until": lambda state: state.h > 0},
    ),
    "nnjax called until for one row": (AttributeError, {"until": lambda state: state.done}),
    "GRUParams, which needs an input": (ValueError, {"cell": layer("gru")}),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    error, changes = ERRORS[message]
    given = {"cell": functools.partial(step, W), "x": None, "state": start([2, 1])}
    given |= {"length": 3, "batch_ndim": 1, "until": has_ended}
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: nnjax.scan(**given | changes))
