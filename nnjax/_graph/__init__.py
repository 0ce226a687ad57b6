"""The operand graph that TFLite and NNAPI models share, its operators, and its lowering to JAX."""
