"""Reads AOSP's `.mod.py` test specs. A spec is Python, so reading one runs its code.

A spec builds a `Model` from operands, gives it `Example`s of inputs and outputs, and asks for
*variations* of them, such as a float16 or a quantized copy. Each combination becomes one `Case`.
The classes and methods that specs call keep AOSP's names and spelling, typos included.
"""

import contextlib
import sys
import traceback
from pathlib import Path

from nnjax._conform import json_cases
from nnjax._conform.case import Case, CaseError
from nnjax._conform.spec import converters, examples, lifetimes, models, operands

_PREDEFINED = {
    name: getattr(module, name)
    for module, names in {
        operands: "Operand Input Output IgnoredOutput Internal Parameter SubgraphReference "
        "Int32Scalar Float32Scalar Float16Scalar BoolScalar Int32Vector Float32Vector "
        "SymmPerChannelQuantParams",
        models: "Model",
        examples: "Example",
        converters: "DataTypeConverter RelaxedModeConverter DataLayoutConverter "
        "ActivationConverter",
        lifetimes: "AllTensorsAsInputsConverter AllInputsAsInternalCoverter "
        "AllOutputsAsInternalCoverter",
    }.items()
    for name in names.split()
}


def read(path: Path) -> list[Case]:
    source = json_cases.read_bytes(path)
    # Specs may set Configuration.use_shm_for_weights, which does not affect any result.
    configuration = type("Configuration", (), {"use_shm_for_weights": False})
    names = {**_PREDEFINED, "Configuration": configuration, "__file__": str(path)}
    with operands.new_file() as file, contextlib.redirect_stdout(sys.stderr):
        try:
            exec(compile(source, str(path), "exec", dont_inherit=True), names)
            return examples.cases(path.name.partition(".")[0], file.examples)
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f"line {frame.lineno}: " for frame in frames if frame.filename == str(path)]
            kind = "" if isinstance(error, CaseError) else f"{type(error).__name__}: "
            raise CaseError(f"{''.join(lines[-1:])}{kind}{error}") from None
