"""`load` and the `Model` that it returns.

The model is jitted, so an input is normally a tracer. But some inputs decide a shape or a branch,
as Silero VAD's sample rate does. If tracing fails for that reason, the call is repeated with such
inputs *pinned*: passed as a static argument, so that each value compiles its own code.
"""

import copy
import functools
import operator
import os
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnjax._base import checks, files
from nnjax._base.interface import (
    TensorInfo,
    as_arrays,
    check_names,
    check_storable,
    fit,
    fit_all,
    inputs_by_name,
    reading,
)
from nnjax._base.placement import varying_alike
from nnjax._base.types import AnyArray
from nnjax._graph import failures
from nnjax.onnx import _file, _roles, _support
from nnjax.onnx._cells import Layers
from nnjax.onnx._graph import Stored, main_graph
from nnjax.onnx._interpreter import Interpreter
from nnjax.onnx._messages import Message, package
from nnjax.onnx._operators.values import (
    NotKnown,
    bounded,
    cast,
    integers,
    is_float,
    jax_type,
    narrowed,
)
from nnjax.onnx._ports import Ports, checked_constant

Tree = dict[str, Array]
Results = tuple[tuple[Array, ...], Tree]  # the outputs and the next state
# The name, shape and flat values of each pinned input, in a hashable form.
Pinned = tuple[tuple[str, tuple[int, ...], tuple[float, ...]], ...]

_MOST_COMPILED_IN = 2**25  # the most bytes of weights to compile in as constants
_MOST_PINNED = 256  # the most elements that a pinned input may have


def load(
    path: str | os.PathLike[str],
    *,
    state: Mapping[str, str] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
) -> "Model":
    """Loads an ONNX file as a pure JAX function.

    Args:
        path: The file. Any external data must be in the same folder or below it.
        state: For a streaming model, maps each state input to the output that feeds it on the next
            call, as in `{"h_in": "h_out"}`. These inputs and outputs are removed from
            `model.inputs` and `model.outputs`, and become the model's state, which starts at zero.
        constants: Values for inputs that never change, as in `{"sr": 16000}`. These inputs are
            removed from `model.inputs`. Unlike a traced input, a constant may decide a shape.

    Raises:
        ValueError: The file is damaged, or uses features that nnjax does not support. The message
            lists all such features.
    """
    check_names("state", state)
    check_names("constants", constants)
    with reading(path):
        return Model(_file.read(path), state or {}, constants or {})


class Model:
    """An ONNX model as a pure function. Get one from `load`.

    A model can be pickled or copied, for example to send it to a worker process. The pickle holds
    the whole ONNX model, the `state` and `constants` that `load` was given, and the current
    `params`. It opens without the original files, and in later releases of nnjax. Compiled code is
    not stored, so a copy compiles again on its first call.

    Attributes:
        params: The weights, keyed by tensor name. Weights that the file stores as 16-bit floats are
            float32 here.
        inputs: A `TensorInfo` for each input, keyed by name, in the file's order.
        outputs: A `TensorInfo` for each output, keyed by name, in the file's order.
    """

    __module__ = "nnjax.onnx"  # so that a pickle refers to the class by its public name

    def __init__(
        self, message: Message, state: Mapping[str, str], constants: Mapping[str, ArrayLike]
    ) -> None:
        if lacking := _support.unsupported(message):
            raise ValueError("\n  ".join(["it uses what nnjax lacks:", *lacking]))
        self._message = message
        self._graph = main_graph(message)
        self._opset = _support.opset_of(message)
        self._ports = ports = Ports(message.graph, self._graph, state, constants)
        self.inputs: dict[str, TensorInfo] = ports.inputs
        self.outputs: dict[str, TensorInfo] = ports.outputs
        self._weights = _roles.weights_of(self._graph)
        with jax.ensure_compile_time_eval():
            loaded = jax.device_put([*map(_parameter, self._weights.values())])
        self.params: Tree = dict(zip(self._weights, loaded, strict=True))
        self._param_types = jax.tree.map(jax.typeof, self.params)
        # If a call passes these same array objects, the file's weights are compiled in as
        # constants. They are then rearranged once, while tracing, instead of at every call.
        self._as_loaded = loaded if sum(a.nbytes for a in loaded) <= _MOST_COMPILED_IN else None
        self._deciding = _roles.deciding_inputs(self._graph) & self.inputs.keys()
        self._pins = set[str]()  # the deciding inputs that an earlier call had to pin
        self._jitted = jax.jit(self._run, static_argnums=3)
        self._first_states: dict[Hashable, dict[str, np.ndarray]] = {}
        if not any(None in info.shape for info in self.inputs.values()):
            self._trace_once()

    def __getstate__(self) -> dict[str, Any]:
        # Users store pickles, so every later release must be able to read this dict. It holds only
        # built-in types and NumPy arrays: a pickled JAX array refers to a private module of JAX.
        params = {name: np.asarray(a) for name, a in as_arrays("params", self.params).items()}
        are_unchanged = params.keys() == self._weights.keys() and all(
            np.array_equal(params[name], _parameter(stored))
            for name, stored in self._weights.items()
        )
        return {
            "onnx": self._message.SerializeToString(),
            "state": self._ports.fed_by,
            "constants": self._ports.constants,
            # Unchanged weights are not stored twice, and the copy can still compile them in.
            "params": None if are_unchanged else params,
        }

    def __setstate__(self, pickled: Mapping[str, Any]) -> None:
        message = package().ModelProto.FromString(pickled["onnx"])
        with reading("the pickled model"):
            Model.__init__(self, message, pickled["state"], pickled["constants"])
        if (params := pickled["params"]) is not None:
            with jax.ensure_compile_time_eval():
                self.params = {name: jax.device_put(a) for name, a in params.items()}

    def _trace_once(self) -> None:
        """Traces the model to find the outputs' true shapes, and to raise a node's error early."""
        types = {
            name: jax.ShapeDtypeStruct(bounded(integers(info.shape)), jax_type(info.dtype))
            for name, info in self.inputs.items()
        }
        try:
            results, _ = self._jitted.eval_shape(None, types, self._first_state(types, ()), ())
        except NotKnown as error:
            if not self._deciding:
                raise self._advice(error) from None
        else:
            self._ports.correct_outputs(results)

    def __call__(
        self,
        params: Mapping[str, ArrayLike],
        /,
        *inputs: ArrayLike,
        state: Mapping[str, ArrayLike] | None = None,
        **named_inputs: ArrayLike,
    ) -> tuple[tuple[Array, ...], Tree]:
        """Runs the model once.

        Args:
            params: The weights: `model.params`, or a dict with the same keys and shapes.
            *inputs: Inputs by position, in the order of `model.inputs`.
            state: The state that an earlier call returned, or None to start from zeros.
            **named_inputs: The remaining inputs, by their names in `model.inputs`.

        Returns:
            A tuple of the outputs in the order of `model.outputs`, and the next state. The state is
                a dict keyed by input name, and is empty unless `load` was given `state`.
        """
        return self._call(self._jitted, params, inputs, state, named_inputs)

    def _call(
        self,
        run: Callable[..., Results],
        params: Mapping[str, ArrayLike],
        inputs: Sequence[ArrayLike],
        state: Mapping[str, ArrayLike] | None,
        named: Mapping[str, ArrayLike],
    ) -> Results:
        """Calls `run`, a jitted `_run`, and pins more inputs if tracing needs their values.

        Shapes and dtypes are checked inside `_run`, so a stream pays for that only when it traces.
        """
        tuned = None if self._are_as_loaded(params) else as_arrays("params", params)
        given = inputs_by_name([*self.inputs], inputs, named)
        pinned = self._pinned(given, self._pins) if self._pins else ()
        taken = [name for name, _, _ in pinned]
        free = {n: checks.array(f"input {n!r}", x) for n, x in given.items() if n not in taken}
        try:
            state = self._first_state(free, pinned) if state is None else as_arrays("state", state)
            return run(tuned, free, state, pinned)
        except NotKnown as error:
            more = {name for name, _, _ in self._pinned(given, self._deciding - self._pins)}
            if not more:
                raise self._advice(error) from None
        # Pin integer inputs first. A float may differ at every call, and would compile each time.
        self._pins |= {name for name in more if not is_float(self.inputs[name])} or more
        return self._call(run, params, inputs, state, named)

    def _are_as_loaded(self, params: Mapping[str, ArrayLike]) -> bool:
        if self._as_loaded is None or not isinstance(params, dict):
            return False
        given = map(params.get, self._weights)
        return len(params) == len(self._weights) and all(map(operator.is_, given, self._as_loaded))

    def _pinned(self, given: Mapping[str, ArrayLike], names: Set[str]) -> Pinned:
        """Returns the inputs in `names` as a static argument, except traced or large ones."""
        found = []
        for name, value in given.items():
            is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
            if name in names and not is_traced and np.size(value) <= _MOST_PINNED:
                array = checked_constant(name, value, self.inputs[name])
                found.append((name, array.shape, tuple(array.ravel().tolist())))
        return tuple(found)

    def _advice(self, error: NotKnown) -> ValueError:
        names = ", ".join(repr(name) for name in self.inputs if name in self._deciding)
        advice = f" If that is the value of {names}, give it in constants=, or with --constant."
        return ValueError(
            f"JAX needs every shape in advance, but here one depends on a value: {error}."
            + advice * bool(names)
        )

    def _initial_state(self, inputs: Sequence[jax.ShapeDtypeStruct]) -> dict[str, np.ndarray]:
        try:
            return self._first_state(dict(zip(self.inputs, inputs, strict=True)), ())
        except NotKnown as error:
            raise self._advice(error) from None

    def _first_state(
        self, inputs: Mapping[str, AnyArray | jax.ShapeDtypeStruct], pinned: Pinned
    ) -> dict[str, np.ndarray]:
        """Returns the zero state for inputs of these shapes.

        Where the file leaves a state's size open, this traces the model with one guess after
        another, and keeps the first that works.
        """
        if not self._ports.states:
            return {}
        types = {n: jax.ShapeDtypeStruct(x.shape, x.dtype) for n, x in inputs.items()}
        shapes = {name: x.shape for name, x in types.items()}
        shapes |= {name: shape for name, shape, _ in pinned}
        if (key := (*shapes.items(), pinned, jax_type(int))) in self._first_states:
            return self._first_states[key]
        jax.eval_shape(self._fitted, types)  # refuses a bad input before guessing from its shape
        errors = []
        for guess in self._ports.state_shapes([shapes[name] for name in self.inputs]):
            state = {
                name: np.broadcast_to(np.zeros((), jax_type(info.dtype)), guess[name])
                for name, info in self._ports.states.items()
            }
            try:
                self._jitted.eval_shape(None, types, state, pinned)
            except ValueError as error:
                errors.append(error)
            else:
                return self._first_states.setdefault(key, state)
        raise errors[0]

    def _run(self, params: Tree | None, inputs: Tree, state: Tree, pinned: Pinned) -> Results:
        """The function that is jitted. If `params` is None, it uses the file's weights."""
        arguments = params, self._fitted(inputs), fit_all("state", state, self._ports.states)
        # Under `shard_map`, a gradient is summed across devices at the point where its value is
        # cast to device-varying. Cast here, since a branch may run on only some of the devices.
        params, inputs, state = varying_alike(arguments, arguments)
        given = self._ports.constants | inputs | state
        for name, shape, values in pinned:
            given[name] = np.array(values, self.inputs[name].dtype).reshape(shape)
        results = Interpreter(self._opset, self._operands(params)).run(self._graph, given)
        if not all(hasattr(result, "shape") for result in results):
            raise ValueError("an output is no tensor.")
        found = dict(zip(self._graph.outputs, map(narrowed, results), strict=True))
        after = {name: self._ports.next_state(name, state[name], found) for name in state}
        return tuple(found[name] for name in self.outputs), after

    def _fitted(self, inputs: Mapping[str, ArrayLike]) -> Tree:
        return {name: fit(f"input {name!r}", x, self.inputs[name]) for name, x in inputs.items()}

    def _operands(self, params: Mapping[str, ArrayLike] | None) -> dict[Stored, AnyArray]:
        """Checks `params`, and casts each weight to the dtype of the tensor that it replaces."""
        if params is None:
            return {}
        tuned = fit_all("params", params, self._param_types)
        return {s: cast(tuned[name], s.array.dtype) for name, s in self._weights.items()}

    @functools.cached_property
    def _reporting(self) -> Callable[..., Results]:
        """Like `_jitted`, but raises for a run-time failure such as an index out of range."""

        @functools.cache
        def with_pinned(pinned: Pinned) -> Callable[..., Results]:
            return failures.reporting(functools.partial(self._run, pinned=pinned))

        return lambda *arguments: with_pinned(arguments[-1])(*arguments[:-1])

    def save(self, path: str | os.PathLike[str], params: Mapping[str, ArrayLike]) -> None:
        """Writes the model with the weights `params` as a single ONNX file, atomically.

        The new file has all the inputs and outputs of the original, whatever `state` and
        `constants` were given to `load`, since ONNX has no way to keep a state.
        """
        params = jax.device_get(fit_all("params", params, self._param_types))
        message = copy.deepcopy(self._message)
        for name, stored in _roles.weights_of(main_graph(message)).items():
            if not np.array_equal(values := np.asarray(params[name]), _parameter(stored)):
                check_storable(name, values, stored.array.dtype)
                tuned = values.astype(stored.array.dtype)
                stored.message.CopyFrom(
                    package().numpy_helper.from_array(tuned, stored.message.name)
                )
        files.write_atomically(path, message.SerializeToString())

    def cells(self, params: Mapping[str, ArrayLike] | None = None) -> list[Any]:
        """Returns the `LSTM`, `GRU` and `RNN` nodes as nnjax's parameter classes.

        They come in the file's order. A bidirectional node gives a pair `(fw, bw)`. For a node
        whose direction is "reverse", run its parameters with `reverse=True`.

        Args:
            params: The weights to use. The default is `model.params`.

        Raises:
            ValueError: A node has a clip or activations that its parameter class cannot express, or
                its weights depend on an input.
        """
        weights = self._operands(self.params if params is None else params)
        return Layers(self._graph, self._opset, self._ports.constants).find(weights)


def invoke(model: Model, inputs: Sequence[ArrayLike], state: Tree | None) -> Results:
    """Calls the model with its own weights, and raises where ONNX Runtime would fail."""
    return model._call(model._reporting, model.params, inputs, state, {})


def _parameter(stored: Stored) -> np.ndarray:
    """Returns a weight as `Model.params` holds it: as float32, but float64 stays in x64 mode."""
    return narrowed(stored.array.astype(np.float64 if stored.array.itemsize == 8 else np.float32))
