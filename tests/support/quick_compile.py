"""Less work for XLA's code generator, since compiling takes most of the tests' time.

`XLA_FLAGS` would hold for a whole process and its children, and JAX has no public way to set
options for every compilation. So this wraps the private function that gathers them.
"""

import functools

import jax
from jax._src import compiler

_NO_LLVM_PASSES = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}
_OLD_EMITTERS = {"xla_cpu_use_fusion_emitters": False}
_usual = compiler.get_compile_options


@functools.cache
def _quick():
    options = _NO_LLVM_PASSES | _OLD_EMITTERS
    try:
        jax.jit(lambda: 0).lower().compile(options)
    except jax.errors.JaxRuntimeError:  # newer versions of XLA have no old emitters
        options = _NO_LLVM_PASSES

    def get_compile_options(*args, env_options_overrides=None, **kwargs):
        overrides = options | (env_options_overrides or {})
        return _usual(*args, env_options_overrides=overrides, **kwargs)

    return get_compile_options


def switch(on):
    """Accelerators keep their defaults."""
    wanted = _quick() if on and jax.default_backend() == "cpu" else _usual
    if compiler.get_compile_options is not wanted:
        compiler.get_compile_options = wanted
        jax.clear_caches()  # jit would reuse code that was compiled the other way
