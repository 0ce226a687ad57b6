"""`nnjax.tflite.load`, and the `Model` that it returns."""

import dataclasses
import functools
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnjax._base import checks, files
from nnjax._base.interface import TensorInfo, check_names, fit, fit_all, inputs_by_name, reading
from nnjax._graph import failures
from nnjax._graph.graph import GraphError
from nnjax._graph.tensor import Value
from nnjax.tflite._format import reader
from nnjax.tflite._format.graph import File, FileTensor, Key
from nnjax.tflite._load import cells, learned_scales, saving, shapes
from nnjax.tflite._load.kept import with_kept_state
from nnjax.tflite._load.runner import Results, Runner, Tree, canonical
from nnjax.tflite._targets import TARGETS, Target, writing

# The types of a call's outputs, and of its state by name.
_ResultTypes: TypeAlias = tuple[tuple[jax.ShapeDtypeStruct, ...], dict[str, jax.ShapeDtypeStruct]]


def load(
    path: str | os.PathLike[str],
    *,
    signature: str | None = None,
    state: Mapping[str, str] | None = None,
    target: Target = "litert",
    trainable: bool = False,
    learn_scales: bool = False,
) -> "Model":
    """Loads a `.tflite` file as a pure JAX function.

    Args:
        path: The file.
        signature: The name of the signature to run. By default the first subgraph runs.
        state: For a model that passes its state through inputs and outputs, a dict from each such
            input to the output that feeds it, as in `{"h_in": "h_out"}`. Each pair is removed from
            `inputs` and `outputs`, and becomes part of the model's state, starting at zero. A file
            that is written from the model keeps that state internally too.
        target: The runtime whose integer rounding to follow: `"litert"`, or `"micro"` for TFLite
            Micro.
        trainable: Whether to give a fully integer model float32 `params`, inputs, outputs and
            state, so that it can be fine-tuned. The forward pass still computes exactly what the
            device does. The gradient is that of the float operators at the same values, and zero
            where a value was clamped. Other models are trainable without this option.
        learn_scales: Whether to train the quantization scales too, which needs `trainable`.
            `params` gets an entry `"NAME/log_scale"` for each scale that can change. It is the
            natural logarithm of a factor on the file's scale, starts at zero, and is clipped to
            [-1, 1] when used. The forward pass still computes exactly what the device does.

    Raises:
        ValueError: The file is damaged, or uses features that nnjax does not support. The message
            lists all such features.
    """
    checks.choice("target", target, TARGETS)
    checks.flag("trainable", trainable)
    checks.flag("learn_scales", learn_scales)
    if learn_scales and not trainable:
        raise ValueError("learn_scales=True goes with trainable=True.")
    check_names("state", state)
    with reading(path):
        file = reader.read(path)
        file = with_kept_state(file, signature, state) if state else file
        return Model(file, signature, target, trainable, learn_scales)


class Model:
    """A `.tflite` model as a pure function, which works under `jit`, `vmap` and `grad`.

    Get one from `load`, and call it as `outputs, state = model(model.params, x)`.

    Attributes:
        params: The weights, by their tensors' names. Float, float16 and hybrid weights (8-bit
            weights of a float operator) are float32 here. The weights of fully integer operators
            are integers, unless the model was loaded as `trainable`.
        inputs: A `TensorInfo` for each input, by name, in the file's order. The names are the
            signature's if the file has one, and otherwise the tensors'.
        outputs: A `TensorInfo` for each output, named and ordered in the same way.

    A model can be pickled, to go to a worker process for example. The pickle holds the whole file.
    """

    __module__ = "nnjax.tflite"  # so that a pickle names no private module

    def __init__(
        self,
        stored: File,
        signature: str | None,
        target: Target = "litert",
        trainable: bool = False,
        learn_scales: bool = False,
    ) -> None:
        self._stored = stored
        self._signature = signature
        self._options = {"target": target, "trainable": trainable, "learn_scales": learn_scales}
        self._runner = runner = Runner(stored, signature, target, trainable, learn_scales)
        self._weights = runner.weights
        self.inputs = {name: info_of(tensor) for name, tensor in runner.inputs.items()}
        self.outputs = {name: info_of(tensor) for name, tensor in runner.outputs.items()}
        is_open = any(tensor.open_axes for tensor in runner.inputs.values())
        self._jitted = jax.jit(self._run)
        params = {name: weight.parameter() for name, weight in self._weights.items()}
        params |= learned_scales.first_parameters(runner.scales.values())
        with jax.ensure_compile_time_eval():
            self.params: Tree = jax.device_put(params)
            coded = {n: w.stored_operand() for n, w in self._weights.items() if w.hybrid}
            # For each hybrid weight, its parameter as loaded and the file's codes for it.
            self._as_loaded = {n: (self.params[n], a) for n, a in jax.device_put(coded).items()}
        self._first_params = dict(self.params)
        self._param_types = jax.tree.map(jax.typeof, self.params)
        self._traces: dict[Hashable, _ResultTypes] = {}
        try:
            results, _ = self._result_types(runner.input_types())
        except GraphError:
            # The file declares a placeholder for an open size, and the model may not run at it.
            if not is_open:
                raise
            return
        # Correct any output shape that the file declares wrongly.
        for (name, tensor), result in zip(runner.outputs.items(), results, strict=True):
            if not shapes.fits(tensor, result.shape):
                shape = (None,) * result.ndim if is_open else result.shape
                self.outputs[name] = dataclasses.replace(self.outputs[name], shape=shape)

    def __getstate__(self) -> dict[str, Any]:
        """Returns the file, the options of `load`, and any weights that were replaced since."""
        replaced = {n: a for n, a in self.params.items() if a is not self._first_params.get(n)}
        return {
            "content": self._stored.content,
            "options": {"signature": self._signature, **self._options},
            "params": jax.device_get(replaced),
        }

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        Model.__init__(self, reader.parse(state["content"]), **state["options"])
        with jax.ensure_compile_time_eval():
            self.params |= jax.device_put(state["params"])

    def _result_types(self, inputs: Sequence[Array | jax.ShapeDtypeStruct]) -> _ResultTypes:
        """Returns the types of the outputs and of the state, for inputs of these shapes."""
        if (key := (*(x.shape for x in inputs), canonical(np.dtype(int)))) not in self._traces:
            types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
            self._traces[key] = self._jitted.eval_shape(
                *self._split_params(self.params), types, None
            )
        return self._traces[key]

    def _initial_state(self, inputs: Sequence[jax.ShapeDtypeStruct]) -> Tree:
        return self._runner.first_state(self._operands(*self._split_params(self.params)))

    def __call__(
        self,
        params: Mapping[str, ArrayLike],
        /,
        *inputs: ArrayLike,
        state: Mapping[str, ArrayLike] | None = None,
        **named_inputs: ArrayLike,
    ) -> tuple[tuple[Array, ...], Tree]:
        """Invokes the model once.

        Args:
            params: The weights, with the same names and shapes as `model.params`.
            *inputs: The inputs, in the file's order.
            state: The state that an earlier call returned. None starts from the state of a fresh
                interpreter.
            **named_inputs: Any inputs not given by position, by their names in `model.inputs`.

        Returns:
            A tuple of the outputs in the file's order, and the new state, which is a dict of the
            model's variables by name.
        """
        return self._jitted(*self._arguments(params, inputs, state, named_inputs))

    def _arguments(
        self,
        params: Mapping[str, ArrayLike],
        inputs: Sequence[ArrayLike],
        state: Mapping[str, ArrayLike] | None,
        named_inputs: Mapping[str, ArrayLike],
    ) -> tuple[Tree, dict[str, Value], list[Array], Mapping[str, ArrayLike] | None]:
        """Checks the arguments of a call, and returns them in the form that `_run` takes."""
        given = inputs_by_name([*self.inputs], inputs, named_inputs)
        checked = [fit(f"input {name!r}", x, self.inputs[name]) for name, x in given.items()]
        if state is not None:
            _, needed = self._result_types(checked)
            state = fit_all("state", state, needed) or None  # so {} shares None's trace
        return *self._split_params(params), checked, state

    def save(self, path: str | os.PathLike[str], params: Mapping[str, ArrayLike]) -> None:
        """Writes the model to `path` with these weights, atomically.

        Everything else in the file, such as its signatures and metadata, is kept.
        """
        on_host = jax.device_get(fit_all("params", params, self._param_types))
        changed = saving.changed_tensors(self._stored, self._runner, on_host)
        file = self._stored.with_tensors(changed)
        files.write_atomically(path, writing.serialize(file) if changed else file.content)

    def cells(self, params: Mapping[str, ArrayLike] | None = None) -> list[Any]:
        """Returns the fused recurrent operators as nnjax's parameter classes, in the file's order.

        A bidirectional operator gives a pair `(fw, bw)`. Integer LSTMs keep their integer weights.
        Hybrid weights, and the weights of integer operators for which nnjax has no class, become
        float32.

        Args:
            params: The weights to use, with the same names and shapes as `model.params`, which is
                the default.
        """
        params = self.params if params is None else fit_all("params", params, self._param_types)
        weights = {weight.key: params[name] for name, weight in self._weights.items()}
        return cells.find(self._with_true_shapes, self._runner.index, weights)

    @functools.cached_property
    def _with_true_shapes(self) -> File:
        return self._runner.file.with_tensors(shapes.corrections(self._stored))

    @functools.cached_property
    def _reporting(self) -> Callable[..., Results]:
        return failures.reporting(self._run)

    def _split_params(self, params: Mapping[str, ArrayLike]) -> tuple[Tree, dict[str, Value]]:
        """Checks `params`, and sets apart the hybrid weights that are still the loaded arrays.

        Returns the other parameters, and the file's own codes for those weights, which need no
        rounding.
        """
        fitted = fit_all("params", params, self._param_types)
        ready = {n: codes for n, (loaded, codes) in self._as_loaded.items() if params[n] is loaded}
        return {name: a for name, a in fitted.items() if name not in ready}, ready

    def _run(
        self, params: Tree, ready: Mapping[str, Value], inputs: Sequence[Array], state: Tree | None
    ) -> Results:
        return self._runner(self._operands(params, ready), inputs, state)

    def _operands(self, params: Tree, ready: Mapping[str, Value]) -> dict[Key, Value]:
        """Returns the value that operators receive for each weight and each learned scale."""
        weights = {
            w.key: ready[name] if name in ready else w.operand(params[name])
            for name, w in self._weights.items()
        }
        return weights | {key: s.operand(params) for key, s in self._runner.scales.items()}


def invoke(model: Model, inputs: Sequence[ArrayLike], state: Tree | None) -> Results:
    """Calls the model with its own `params`, and raises `GraphError` where a device would fail."""
    return model._reporting(*model._arguments(model.params, inputs, state, {}))


def info_of(tensor: FileTensor) -> TensorInfo:
    scale, zero_point, _ = tensor.quantization or (None, 0, None)
    shape = tuple(None if i in tensor.open_axes else size for i, size in enumerate(tensor.shape))
    return TensorInfo(shape=shape, dtype=tensor.dtype, scale=scale, zero_point=zero_point)
