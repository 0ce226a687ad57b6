import copy
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from helpers import assert_close, normal, sweep

import nnjax

torch = pytest.importorskip("torch", reason="needs the frameworks extra")
nn, rnn_utils = torch.nn, torch.nn.utils.rnn
prune = pytest.importorskip("torch.nn.utils.prune")

X = normal(0, 6, 4, 3)  # time-major, as is PyTorch's default
LENGTHS = np.array([4, 6, 1, 3])
DEEP = {"num_layers": 2, "bidirectional": True}
MODULES = {
    "rnn": lambda: nn.RNN(3, 5, **DEEP),
    "rnn_relu_no_bias": lambda: nn.RNN(3, 5, nonlinearity="relu", bias=False),
    "gru": lambda: nn.GRU(3, 5, **DEEP),
    "gru_no_bias": lambda: nn.GRU(3, 5, bias=False, batch_first=True),
    "lstm": lambda: nn.LSTM(3, 5, num_layers=2, dropout=0.5, batch_first=True).eval(),
    "lstm_projected": lambda: nn.LSTM(3, 5, proj_size=2, **DEEP),
    "lstm_projected_no_bias": lambda: nn.LSTM(3, 5, proj_size=2, bias=False),
}

pytestmark = pytest.mark.filterwarnings(
    "ignore:LSTM with projections is not supported with oneDNN",
    "ignore:`torch.jit.* is deprecated",
    "ignore::torch.jit.TracerWarning",
)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def arrays(tree):
    return jax.tree.map(lambda tensor: tensor.numpy(force=True), tree)


def our_state(module, state):
    """PyTorch stacks the states of all layers and directions on one axis."""
    cells = map(nnjax.LSTMState, *arrays(state)) if isinstance(state, tuple) else arrays(state)
    cells = list(cells)
    return list(zip(cells[::2], cells[1::2], strict=True)) if module.bidirectional else cells


def assert_same_outputs(layers, module):
    y, _ = nnjax.stack(layers, X, time_major=True)
    assert_close(y, arrays(module(torch.tensor(X))[0]), rtol=0)


@pytest.mark.parametrize("name", MODULES)
def test_outputs_and_states_match(name):
    module = MODULES[name]()
    x = X.swapaxes(0, 1) if module.batch_first else X
    _, start = module(torch.tensor(-x))
    y, state = module(torch.tensor(x), start)
    ours = nnjax.stack(
        nnjax.from_torch(module), x, our_state(module, start), time_major=not module.batch_first
    )
    assert_close(ours, (arrays(y), our_state(module, state)), rtol=0)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["rnn", "gru", "lstm_projected", "rnn_relu_no_bias"])
def test_packed_sequences_and_their_gradients_match(name):
    module, x = MODULES[name](), torch.tensor(X, requires_grad=True)
    packed, state = module(rnn_utils.pack_padded_sequence(x, LENGTHS, enforce_sorted=False))
    y, _ = rnn_utils.pad_packed_sequence(packed)
    sum(part.sin().sum() for part in jax.tree.leaves((y, state))).backward()

    def loss(layers, x):
        out = nnjax.stack(layers, x, lengths=LENGTHS, time_major=True)
        return sum(jnp.sin(part).sum() for part in jax.tree.leaves(out)), out

    (grads, x_grad), out = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(
        nnjax.from_torch(module), X
    )
    assert_close(out, (arrays(y), our_state(module, state)), rtol=0)
    assert_close(x_grad, arrays(x.grad), rtol=0)

    expected = arrays({key: value.grad for key, value in module.named_parameters()})
    for i, layer in enumerate(grads):
        cells = (
            {f"l{i}": layer[0], f"l{i}_reverse": layer[1]}
            if module.bidirectional
            else {f"l{i}": layer}
        )
        for suffix, cell in cells.items():
            assert_close(cell.input_weights, expected[f"weight_ih_{suffix}"])
            assert_close(cell.recurrent_weights, expected[f"weight_hh_{suffix}"])
            assert_close(cell.bias, expected.get(f"bias_ih_{suffix}"))
            if name == "gru":
                assert_close(cell.recurrent_bias, expected[f"bias_hh_{suffix}"][-5:])
            if module.proj_size:
                assert_close(cell.projection_weights, expected[f"weight_hr_{suffix}"])


@pytest.mark.parametrize("container", [list, nn.ModuleList])
def test_cells_match(container):
    cells = [nn.LSTMCell(3, 5), nn.GRUCell(5, 4), nn.RNNCell(4, 6, nonlinearity="relu")]
    cells += [nn.RNNCell(6, 2, bias=False)]
    layers, ours, theirs = nnjax.from_torch(container(cells)), None, [None] * len(cells)
    for x in X[:3]:
        _, ours = nnjax.step(layers, x, ours)
        y = torch.tensor(x)
        for i, cell in enumerate(cells):
            theirs[i] = cell(y, theirs[i])
            y = theirs[i][0] if isinstance(cell, nn.LSTMCell) else theirs[i]
    assert_close(ours, arrays(theirs), rtol=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_arrays_are_copies_in_the_same_dtype(dtype):
    module = nn.GRU(3, 64, dtype=getattr(torch, dtype))
    before = module.weight_hh_l0.double().numpy(force=True).copy()
    with jax.enable_x64(dtype == "float64"):
        [params] = nnjax.from_torch(module)
    module.reset_parameters()
    assert all(isinstance(a, jax.Array) and a.dtype == dtype for a in jax.tree.leaves(params))
    assert_close(params.recurrent_weights, before, atol=0, rtol=0)


def assert_same_layers(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_close(actual, expected, atol=0, rtol=0)


CELLS = {
    "rnn_cell": lambda: nn.RNNCell(3, 5),
    "rnn_cell_relu": lambda: nn.RNNCell(3, 5, nonlinearity="relu"),
    "gru_cell": lambda: nn.GRUCell(3, 5, bias=False),
    "lstm_cell": lambda: nn.LSTMCell(3, 5),
}


@pytest.mark.parametrize("name", MODULES | CELLS)
def test_a_state_dict_gives_the_layers_of_its_module(name):
    module = (MODULES | CELLS)[name]()
    model = nn.ModuleDict({"rnn": module, "rnn2": nn.GRU(2, 2), "head": nn.Linear(2, 2)})
    options = {"activation": getattr(module, "nonlinearity", "tanh")}
    expected = nnjax.from_torch(module=module)
    assert_same_layers(nnjax.from_torch(module.state_dict(), **options), expected)
    for prefix in "rnn.", "rnn":
        layers = nnjax.from_torch(arrays(model.state_dict()), prefix=prefix, **options)
        assert_same_layers(layers, expected)


@pytest.mark.parametrize(
    "derive",
    [
        lambda module, name: prune.l1_unstructured(module, name, 0.5),
        nn.utils.parametrizations.weight_norm,
    ],
)
def test_a_state_dict_with_derived_weights_is_refused(derive):
    module = nn.GRU(3, 5)
    derive(module, "weight_hh_l0")
    with pytest.raises(ValueError, match=r"weight_hh_l0.orig.*pass the module itself"):
        nnjax.from_torch(module.state_dict())


@pytest.mark.parametrize("options", [{"prefix": "rnn."}, {"activation": "relu"}])
def test_a_module_takes_no_option_of_state_dicts(options):
    with pytest.raises(TypeError, match="are for a state dict"):
        nnjax.from_torch(nn.RNN(3, 5), **options)


def traced(module):
    return torch.jit.trace(module, torch.tensor(X[0]), check_trace=False)


def reloaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("convert", [torch.jit.script, traced])
@pytest.mark.parametrize(
    "name", sweep(MODULES | CELLS, "rnn_relu_no_bias", "lstm_projected", "rnn_cell_relu")
)
def test_torchscript_gives_the_layers_of_its_module(name, convert):
    module = (MODULES | CELLS)[name]()
    script, expected = convert(module), nnjax.from_torch(module)
    assert_same_layers(nnjax.from_torch(script), expected)
    assert_same_layers(nnjax.from_torch(reloaded(script)), expected)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = nn.ModuleList([nn.RNNCell(3, 5), nn.RNNCell(5, 4, nonlinearity="relu")])
        self.unused = nn.RNNCell(3, 5)

    def forward(self, x):
        for cell in self.cells:
            x = cell(x).relu()
        return x


@pytest.mark.parametrize("convert", [torch.jit.script, traced])
def test_a_part_of_a_torchscript_model(convert):
    model = Model()
    loaded = reloaded(convert(model))
    assert_same_layers(nnjax.from_torch(loaded.cells), nnjax.from_torch(model.cells))


def weight_dropout(module, name):
    nn.utils.parametrize.register_parametrization(module, name, nn.Dropout(0.5))


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize(
    "derive",
    [
        lambda module, name: prune.l1_unstructured(module, name, 0.5),
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        weight_dropout,
    ],
)
def test_derived_weights_are_current_and_as_in_evaluation(derive):
    module = nn.GRU(3, 5)
    derive(module, "weight_hh_l0")
    for parameter in module.parameters():
        nn.init.uniform_(parameter, -0.2, 0.5)
    before = copy.deepcopy(module.state_dict())
    layers = nnjax.from_torch(module)
    assert all(part.training for part in module.modules())
    assert_close(arrays(module.state_dict()), arrays(before), atol=0, rtol=0)
    assert_same_outputs(layers, module.eval())


def test_a_subclass_that_computes_the_same_is_accepted():
    class Small(nn.GRU):
        def __init__(self):
            super().__init__(3, 5)

    module = Small()
    assert_same_outputs(nnjax.from_torch(module), module)


class Doubled(nn.GRU):
    def forward(self, x):
        return super().forward(2 * x)


class GRU(Doubled):
    """Has the name of PyTorch's class, and computes something else."""


def double(module, inputs: tuple[torch.Tensor, torch.Tensor | None], output: torch.Tensor):
    return 2 * output


def hooked_cell():
    cell = nn.GRUCell(3, 5)
    cell.register_forward_hook(double)
    return cell


def changed(change):
    module = nn.GRU(3, 5)
    change(module)
    return module


def sparsen(module):
    module.weight_ih_l0 = nn.Parameter(module.weight_ih_l0.detach().to_sparse())


@pytest.mark.filterwarnings("ignore:.*(deprecated|Complex modules)")
@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: [nn.GRU(3, 5), nn.Linear(5, 2)], TypeError, r"module\[1\] must be .*Linear"),
        (lambda: (nn.GRU(3, 5), nn.GRU(3, 5)), TypeError, "got a tuple .* in a list"),
        (lambda: torch.jit.script(nn.Linear(3, 5)), TypeError, "TorchScript of .*Linear"),
        (lambda: traced(GRU(3, 5)), TypeError, r"TorchScript of .*test_from_torch\.GRU"),
        (lambda: torch.jit.freeze(traced(nn.GRU(3, 5).eval())), ValueError, "module is frozen"),
        (lambda: traced(Model()).unused, ValueError, "nonlinearity is unknown"),
        (lambda: torch.jit.script(hooked_cell()), ValueError, "has the forward hook"),
        (lambda: linen.GRUCell(5), TypeError, "Use nnjax.from_flax"),
        (lambda: torch.ao.nn.quantized.dynamic.GRUCell(3, 5), TypeError, r"quantized\.dynamic"),
        (lambda: [], ValueError, "module is empty"),
        (lambda: Doubled(3, 5), TypeError, "Doubled that overrides forward"),
        (lambda: changed(lambda m: setattr(m, "forward", abs)), TypeError, "overrides forward"),
        (lambda: changed(lambda m: m.register_forward_hook(max)), ValueError, "hook max"),
        (lambda: changed(lambda m: m.register_forward_pre_hook(min)), ValueError, "hook min"),
        (lambda: changed(sparsen), TypeError, "module.weight_ih_l0 must be a plain dense"),
        (lambda: nn.GRU(3, 5, device="meta"), ValueError, "module.weight_ih_l0 is on the meta"),
        (lambda: nn.GRU(3, 5, dtype=torch.complex64), TypeError, "weight_ih_l0 .* complex64"),
        (lambda: nn.RNNCell(3, 5, nonlinearity="sigmoid"), ValueError, "module.nonlinearity"),
    ],
)
def test_refusals(make, error, message):
    module = make()
    with pytest.raises(error, match=message):
        nnjax.from_torch(module)


@pytest.mark.parametrize("importer", [nnjax.from_keras, nnjax.from_flax])
def test_the_other_importers_point_here(importer):
    with pytest.raises(TypeError, match=r"Use nnjax\.from_torch"):
        importer(nn.LSTM(3, 5))


def test_a_list_needs_one_layout():
    with pytest.raises(ValueError, match="differ in batch_first"):
        nnjax.from_torch([nn.LSTM(3, 4, batch_first=True), nn.GRU(4, 4)])
    with pytest.raises(ValueError, match="differ in batch_first"):
        nnjax.from_torch([nn.ModuleList([nn.GRU(3, 4)]), nn.GRU(4, 4, batch_first=True)])


def test_an_rnn_keeps_the_nonlinearity_that_it_was_made_with():
    module = nn.RNN(3, 4)
    module.nonlinearity = "relu"
    y, _ = nnjax.stack(nnjax.from_torch(module), X, time_major=True)
    assert_close(y, module(torch.tensor(X))[0].detach().numpy())
