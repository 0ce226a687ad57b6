"""Runs LiteRT's reference kernels or TFLite Micro in a child process, as a file can crash them."""

import atexit
import faulthandler
import functools
import importlib.util
import os
import pickle
import subprocess
import sys

import numpy as np


class Runtime:
    def __init__(self, name="litert"):
        self.name, self.child = name, None

    def run(self, content, inputs):
        """Returns the outputs of one invocation, or None if the runtime refuses it or crashes."""
        return (self.stream(content, inputs) or [None])[0]

    def stream(self, content, *invocations):
        """Like `run`, for several invocations of one interpreter. In Micro, a None resets it."""
        if self.child is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self.child = subprocess.Popen(
                [sys.executable, __file__, self.name], stderr=subprocess.DEVNULL, **pipes
            )
        try:
            pickle.dump((content, invocations), self.child.stdin)
            self.child.stdin.flush()
            return pickle.load(self.child.stdout)
        except (EOFError, BrokenPipeError):
            self.close()
            return None

    def close(self):
        if self.child is not None:
            self.child.kill()
            self.child.communicate()
        self.child = None


@functools.cache
def micro():
    """Returns the one TFLite Micro that all tests share, or skips the test if it is missing."""
    import pytest

    if not importlib.util.find_spec("tflite_micro"):
        pytest.skip("needs the micro extra")
    runtime = Runtime("micro")
    atexit.register(runtime.close)
    return runtime


def in_micro(content, *invocations):
    results = micro().stream(content, *invocations)
    assert results is not None, "TFLite Micro does not run the file"
    return results


def _litert(content, invocations):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.BUILTIN_REF
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    for inputs in invocations:
        for details, value in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(details["index"], value)
        interpreter.invoke()
        yield [interpreter.get_tensor(d["index"]) for d in interpreter.get_output_details()]


def _micro(content, invocations):
    from ai_edge_litert.schema_py_generated import Model
    from tflite_micro.python.tflite_micro import runtime

    interpreter = runtime.Interpreter.from_bytes(content, arena_size=2**23)
    count = Model.GetRootAs(content).Subgraphs(0).OutputsLength()
    for inputs in invocations:
        if inputs is None:
            interpreter.reset()
            continue
        for position, value in enumerate(inputs):
            interpreter.set_input(np.array(value, order="C"), position)
        interpreter.invoke()
        yield [np.array(interpreter.get_output(position)) for position in range(count)]


if __name__ == "__main__":
    invoke, replies = {"litert": _litert, "micro": _micro}[sys.argv[1]], os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # keeps what the runtimes print out of the replies
    while True:
        request = pickle.load(sys.stdin.buffer)
        faulthandler.dump_traceback_later(20, exit=True)  # a runtime may loop for ever
        try:
            reply = list(invoke(*request))
        except (RuntimeError, ValueError):
            reply = None
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(reply, replies)
        replies.flush()
