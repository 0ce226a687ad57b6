"""Turns LLVM's optimizations off in XLA, since compiling takes most of the tests' time.

`XLA_FLAGS` would hold for a whole process and its children, and JAX has no public way to set
options for every compilation. So this wraps the private function that gathers them.

Any JAX may rename that function. `switch` then does nothing, and `PROBLEM` says what to mend.
"""

import functools
import importlib
import inspect

import jax

MODULE, FUNCTION, PARAMETER = "jax._src.compiler", "get_compile_options", "env_options_overrides"
REMEDY = (
    "In tests/support/quick_compile.py, set MODULE, FUNCTION and PARAMETER to the function "
    "that gathers XLA's options in this JAX, and to its parameter for overriding them."
)

_NO_LLVM_PASSES = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}
_OLD_EMITTERS = {"xla_cpu_use_fusion_emitters": False}


def _find():
    """Returns JAX's module and its function. Raises `LookupError` if either has changed."""
    try:
        module = importlib.import_module(MODULE)
    except ImportError:
        raise LookupError(f"no module {MODULE}") from None
    function = getattr(module, FUNCTION, None)
    if not callable(function):
        raise LookupError(f"no function {MODULE}.{FUNCTION}")
    if PARAMETER not in inspect.signature(function).parameters:
        raise LookupError(f"no parameter {PARAMETER} in {MODULE}.{FUNCTION}")
    return module, function


try:
    _module, _usual = _find()
    PROBLEM = None
except LookupError as missing:
    PROBLEM = f"JAX {jax.__version__} has {missing}. {REMEDY}"


@functools.cache
def _quick():
    """Returns the wrapper. Options that a caller sets win over the quick ones."""
    options = _NO_LLVM_PASSES | _OLD_EMITTERS
    try:
        jax.jit(lambda: 0).lower().compile(options)
    except jax.errors.JaxRuntimeError:  # newer versions of XLA have no old emitters
        options = _NO_LLVM_PASSES
    signature = inspect.signature(_usual)

    def with_quick_options(*args, **kwargs):
        call = signature.bind(*args, **kwargs)
        call.arguments[PARAMETER] = options | (call.arguments.get(PARAMETER) or {})
        return _usual(*call.args, **call.kwargs)

    return with_quick_options


def switch(on):
    """Turns quick compiling on or off. Accelerators always keep XLA's default options."""
    if PROBLEM:
        return
    wanted = _quick() if on and jax.default_backend() == "cpu" else _usual
    if getattr(_module, FUNCTION) is not wanted:
        setattr(_module, FUNCTION, wanted)
        jax.clear_caches()  # jit would reuse code that was compiled the other way
