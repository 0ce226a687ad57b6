"""`nnjax.c.export`, which assembles and writes the source file and its header."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from nnjax._base import checks, exporting, files
from nnjax._base.interface import LoadedModel
from nnjax._base.source import user_line
from nnjax._base.types import PyTree
from nnjax._jaxpr.native import writing_c
from nnjax._kernel.c.codegen import Signature, generate
from nnjax._kernel.c.layout import Array
from nnjax._kernel.program.support import Unsupported
from nnjax._loop.plain_types import x64_for_loop
from nnjax.c import _function, _header, _names, _self_test
from nnjax.c._function import Function, Port


def export(
    path: str | os.PathLike[str],
    fn: Callable[..., PyTree],
    *example_inputs: PyTree,
    state: PyTree = None,
) -> None:
    """Writes a JAX function or a loaded model as `NAME.c` and `NAME.h`, in C99.

    The header declares the struct `NAME_state`, the function `NAME_reset`, which initializes it,
    and the function `NAME_run`, which runs one invocation. The code allocates no memory, and needs
    only the standard C library. Compiling with `-DNAME_SELF_TEST` adds `NAME_self_test`, which
    compares the outputs on a few stored inputs with those that JAX computed.

    Args:
        path: The `.c` file. NAME is its stem. Both files are written atomically.
        fn: A function of the inputs. The arrays that it closes over become constant weights.
            It may also be a model from `nnjax.tflite.load` or `nnjax.onnx.load`, whose `params`
            are the weights. The C then keeps the model's state, and uses the names, dtypes and
            scales of the model's inputs and outputs.
        *example_inputs: Pytrees of arrays or `jax.ShapeDtypeStruct`s, which fix the shapes.
            `NAME_run` takes the inputs and outputs in pytree order. The self-test uses an example's
            values, or random ones if it is all zeros. An example of 32-bit or 64-bit integers is
            always used, since it may hold indices. A model with fixed shapes needs no examples.
        state: A pytree of initial values. With it, `fn(*inputs, state)` returns
            `(outputs, state)`, and `NAME_state` keeps the state between invocations.

    Raises:
        ValueError: `fn` uses operations that cannot be written as C. The message lists them all,
            with their source lines if `fn` is a function. No file is written.
        TypeError: `state` is given with a loaded model, which has its own.
    """
    exporting.check_arguments(path, fn)
    _names.prefix_for(Path(path))
    if not isinstance(fn, LoadedModel):
        function = _function.of_function(fn, example_inputs, state)
    elif state is None:
        function = _function.of_model(fn, example_inputs)
    else:
        raise TypeError("A loaded model has its own state. Give state= to load instead.")
    try:
        write(Path(path), function, has_lines=not isinstance(fn, LoadedModel))
    except NoForm as error:
        raise ValueError(f"Cannot export {os.fspath(path)}: {error}") from None


class NoForm(ValueError):
    """The function uses operations that have no form in C. The message lists them."""


class Sizes(NamedTuple):
    """What the written code needs from a device."""

    constants: int  # bytes of flash
    state: int  # bytes of RAM, including the scratch
    has_floats: bool


def write(path: Path, function: Function, *, has_lines: bool = False) -> Sizes:
    """Writes both files, or raises `NoForm`.

    With `has_lines`, that names the user's source lines.
    """
    name = _names.prefix_for(path)
    count = len(function.inputs)
    ports = [*function.inputs, *function.outputs]
    parameters = _names.identifiers((port.name for port in ports), "tensor")
    signature = Signature(
        f"{name}_state",
        _arrays(function.state, _names.identifiers((p.name for p in function.state), "state")),
        # The prefixes keep these apart from every other name in the source.
        _arrays(function.inputs, [f"in_{parameter}" for parameter in parameters[:count]]),
        _arrays(function.outputs, [f"out_{parameter}" for parameter in parameters[count:]]),
    )
    try:
        with writing_c(True), x64_for_loop(function.jaxpr.jaxpr):
            code = generate(function.jaxpr, [port.value for port in function.state], signature)
    except Unsupported as error:
        places = (
            (o.cause.removeprefix("it has no "), has_lines and user_line(o.source))
            for o in error.obstacles
        )
        lines = checks.tallied(f"{cause} ({line})" if line else cause for cause, line in places)
        raise NoForm("\n  ".join(["it uses what has no form in C:", *lines])) from None

    with x64_for_loop(function.jaxpr.jaxpr):
        self_test = _self_test.source(name, function, signature, code.has_floats)
    state_bytes = _header.state_bytes([*signature.state, *code.work])
    header = _header.text(name, function, signature, parameters, code)
    source = "\n\n".join(
        [
            f'/* Generated by nnjax. {path.stem}.h describes it. */\n#include "{path.stem}.h"',
            "#include <limits.h>\n#include <math.h>\n#include <string.h>",
            code.definitions,
            "\n".join([f"void {name}_reset({name}_state *state) {{", *code.reset, "}"]),
            "\n".join([f"{_header.prototype(name, signature)} {{", *code.run, "}"]),
            f"#ifdef {name.upper()}_SELF_TEST",
            self_test,
            "#endif\n",
        ]
    )
    files.write_together({path: source.encode(), path.with_suffix(".h"): header.encode()})
    return Sizes(code.constant_bytes, state_bytes, code.has_floats)


def _arrays(ports: Sequence[Port], names: Sequence[str]) -> list[Array]:
    pairs = zip(names, ports, strict=True)
    return [Array(name, port.info.dtype, math.prod(port.shape)) for name, port in pairs]
