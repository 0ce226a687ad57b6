"""LiteRT's reference kernels in a child process, since a bad file can abort them."""

import faulthandler
import pickle
import subprocess
import sys


class Runtime:
    def __init__(self):
        self.child = None

    def run(self, content, inputs):
        """The outputs of one invocation, or None if LiteRT refuses the file or dies of it."""
        if self.child is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self.child = subprocess.Popen(
                [sys.executable, __file__], stderr=subprocess.DEVNULL, **pipes
            )
        try:
            pickle.dump((content, inputs), self.child.stdin)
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


def _invoke(content, inputs):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.BUILTIN_REF
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    for details, value in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(details["index"], value)
    interpreter.invoke()
    return [interpreter.get_tensor(d["index"]) for d in interpreter.get_output_details()]


if __name__ == "__main__":
    while True:
        request = pickle.load(sys.stdin.buffer)
        faulthandler.dump_traceback_later(5, exit=True)  # or it can loop for ever
        try:
            reply = _invoke(*request)
        except (RuntimeError, ValueError):
            reply = None
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()
