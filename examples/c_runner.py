"""Compiles the C that `nnjax.c.export` writes, and runs it here or on an emulated Cortex-M4.

A small generated `main` reads the inputs from one file and writes the outputs to another. The
emulator needs Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm.
"""

import math
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

STRICT = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
CORTEX_M4 = ["-O2", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]

Frame = Sequence[np.ndarray] | None  # the inputs of one invocation, or None to reset the state

# The file `in` has a record for each frame: the byte 0 for a reset, or the byte 1 and the inputs.
_MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include "{header}"
{platform}
static {name}_state state;

int main(void) {{
    FILE *in = fopen("in", "rb"), *out = fopen("out", "wb");
    {declarations}
#ifdef {macro}_SELF_TEST
    static {name}_test test;
    if ({name}_self_test(&test)) return fputs("The self-test failed.", stderr), 1;
#endif
    {name}_reset(&state);
    for (int kind; (kind = fgetc(in)) != EOF;) {{
        if (!kind) {{
            {name}_reset(&state);
            continue;
        }}
        {reads}
        MEASURED({name}_run(&state, {arguments}));
        {writes}
    }}
    REPORT();
    {frees}
    return fclose(in) | fclose(out);
}}
"""

_HOST = """
#define MEASURED(call) call
#define REPORT() printf("%d\\n", (int)sizeof state)
"""

# The startup code and the measurements for QEMU's board. Under `-icount shift=0` an instruction
# takes a nanosecond, and the board's timer ticks every 40 ns, so a tick is 40 instructions.
_BOARD = """
#define TIMER ((volatile uint32_t *)0x40000000)
#define PAINTED 1024 /* words below the stack, of which a call overwrites those that it uses */
static uint32_t ticks, stack;
#define MEASURED(call) do { \\
        volatile uint32_t *top; \\
        __asm__ volatile("mov %0, sp" : "=r"(top)); \\
        for (int i = 1; i <= PAINTED; ++i) top[-i] = 0xDEADBEEF; \\
        const uint32_t start = TIMER[1]; \\
        call; \\
        ticks += start - TIMER[1]; \\
        for (int i = stack + 1; i <= PAINTED; ++i) if (top[-i] != 0xDEADBEEF) stack = i; \\
    } while (0)
#define REPORT() printf("%d %lu %lu\\n", (int)sizeof state, 4 * stack, ticks)

__attribute__((noinline)) int main(void); /* or it could use floats before they are on */
void initialise_monitor_handles(void);
void _fini(void) {}

void _start(void) {
    *(volatile uint32_t *)0xE000ED88 = 0xF << 20; /* turns the floating-point unit on */
    TIMER[2] = TIMER[1] = 0xFFFFFFFF, TIMER[0] = 1;
    initialise_monitor_handles();
    exit(main());
}

__attribute__((section(".vectors"))) void (*const vectors[])(void) = {
    (void (*)(void))0x20400000, _start, abort, abort
};
"""


class Port(NamedTuple):
    """The type of one of a model's inputs or outputs."""

    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


class Run(NamedTuple):
    """What a run of the C returned, and what it cost."""

    outputs: list[list[np.ndarray]]  # of each invocation
    state_bytes: int
    # The rest are measured only on the Cortex-M4.
    stack_bytes: int = 0
    instructions: int = 0  # for each invocation, on average
    code_bytes: int = 0


def interface(source: Path) -> tuple[str, list[Port], list[Port]]:
    """Reads the header beside `source`. Returns the names' prefix, the inputs and the outputs."""
    header = source.with_suffix(".h").read_text()

    def ports(role: str) -> list[Port]:
        found = re.findall(rf'^/\* {role} ".*", (\w+)\[(.*)\]', header, re.MULTILINE)
        return [Port(jnp.dtype(t), tuple(map(int, re.findall(r"\d+", s)))) for t, s in found]

    return (
        re.findall(r"^void (\w+)_reset", header, re.MULTILINE)[0],
        ports("Input"),
        ports("Output"),
    )


def state_bytes(source: Path) -> int:
    """Returns the size of the C struct `NAME_state`, as the header states it."""
    (size,) = re.findall(r"^ \* RAM: +([\d,]+)", source.with_suffix(".h").read_text(), re.MULTILINE)
    return int(size.replace(",", ""))


def on_host(source: Path, frames: Sequence[Frame], *flags: str, compiler: str = "cc") -> Run:
    """Builds `source` for this machine with the compiler's `flags`, and runs it on the frames."""
    with tempfile.TemporaryDirectory() as folder:
        _prepare(Path(folder), source, frames, _HOST)
        files = "main.c", source.resolve(), f"-I{source.resolve().parent}", "-lm"
        _command(folder, compiler, *STRICT, *flags, *files, "-o", "main")
        printed = _command(folder, "./main")
        return Run(_outputs(Path(folder), source, frames), int(printed))


def has_cortex_m4() -> bool:
    return all(map(shutil.which, ("arm-none-eabi-gcc", "qemu-system-arm")))


def on_cortex_m4(source: Path, frames: Sequence[Frame], *flags: str) -> Run:
    """Builds `source` for a Cortex-M4, runs it on the frames in QEMU, and measures it."""
    with tempfile.TemporaryDirectory() as folder:
        _prepare(Path(folder), source, frames, _BOARD)
        compiler = "arm-none-eabi-gcc", *STRICT, *CORTEX_M4, *flags, f"-I{source.resolve().parent}"
        _command(folder, *compiler, "-c", source.resolve(), "-o", "model.o")
        link = "--specs=rdimon.specs", "-nostartfiles", "-Wl,--section-start=.vectors=0"
        _command(folder, *compiler, *link, "main.c", "model.o", "-lm", "-o", "main")
        board = "-M", "mps2-an386", "-icount", "shift=0", "-semihosting", "-nographic"
        printed = _command(folder, "qemu-system-arm", *board, "-nic", "none", "-kernel", "main")
        state, stack, ticks = map(int, printed.split()[-3:])
        outputs = _outputs(Path(folder), source, frames)
        # The code's size includes all that it needs from the C library and from libgcc.
        _command(folder, *compiler, "-r", "model.o", "-lm", "-lc", "-lgcc", "-o", "whole.o")
        sizes = _command(folder, "arm-none-eabi-size", "-A", "whole.o")
        code = sum(map(int, re.findall(r"^\.text\S*\s+(\d+)", sizes, re.MULTILINE)))
        return Run(outputs, state, stack, 40 * ticks // max(len(outputs), 1), code)


def _prepare(folder: Path, source: Path, frames: Sequence[Frame], platform: str) -> None:
    """Writes `main.c` and its input file to the folder."""
    name, inputs, outputs = interface(source)
    sizes = {f"a{i}": port.bytes for i, port in enumerate(inputs + outputs)}
    given, made = [*sizes][: len(inputs)], [*sizes][len(inputs) :]
    main = _MAIN.format(
        header=source.with_suffix(".h").name,
        name=name,
        macro=name.upper(),
        platform=platform,
        declarations=" ".join(f"void *{a} = malloc({size});" for a, size in sizes.items()),
        reads="\n".join(
            f"if (fread({a}, 1, {sizes[a]}, in) != {sizes[a]}) abort();" for a in given
        ),
        arguments=", ".join(sizes),
        writes=" ".join(f"fwrite({a}, 1, {sizes[a]}, out);" for a in made),
        frees=" ".join(f"free({a});" for a in sizes),
    )
    (folder / "main.c").write_text(main)
    with (folder / "in").open("wb") as file:
        for frame in frames:
            file.write(b"\0" if frame is None else b"\1")
            for a, port in zip(frame, inputs, strict=True) if frame is not None else ():
                file.write(np.asarray(a, port.dtype).reshape(port.shape).tobytes())


def _outputs(folder: Path, source: Path, frames: Sequence[Frame]) -> list[list[np.ndarray]]:
    ports = interface(source)[2]
    with (folder / "out").open("rb") as file:
        return [
            [np.frombuffer(file.read(port.bytes), port.dtype).reshape(port.shape) for port in ports]
            for frame in frames
            if frame is not None
        ]


def _command(folder: str, *words: str | Path) -> str:
    done = subprocess.run(
        words,
        cwd=folder,
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
        check=False,
        timeout=1200,
    )
    if done.returncode:
        raise RuntimeError(f"{words[0]} failed:\n{done.stderr[:4000]}")
    return done.stdout
