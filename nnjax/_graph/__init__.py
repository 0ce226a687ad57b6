"""The operand graph that the front ends share, its operators and its lowering."""
