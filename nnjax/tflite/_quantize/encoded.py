"""A graph whose float tensors have become integer ones, in any encoding that an operator wants."""

import numpy as np

from nnjax._graph.graph import Quantization
from nnjax.tflite._format.draft import Draft
from nnjax.tflite._format.graph import FileTensor
from nnjax.tflite._quantize.plan import Plan
from nnjax.tflite._quantize.rounding import Encoding


class EncodedDraft(Draft):
    def __init__(self, plan: Plan, index: int) -> None:
        super().__init__(index, plan.file.graphs[index])
        self.plan, self._forms = plan, dict[tuple[int, Encoding], int]()
        self._quotients: dict[tuple[int, bytes, Encoding], int] = {}
        for i, tensor in enumerate(self.tensors):
            if tensor.type == "float32":
                home = plan.stored((index, i))
                self.tensors[i], self._forms[i, home] = home.applied(tensor), i

    def form(self, index: int, encoding: Encoding) -> int:
        """The tensor for these values in this encoding, which may still have to be written."""
        if (index, encoding) not in self._forms:
            tensor = encoding.applied(self.old.tensors[index])
            suffix = f"/{encoding.type}" * (tensor.data is None)
            self._forms[index, encoding] = self.add(tensor._replace(name=tensor.name + suffix))
        return self._forms[index, encoding]

    def read(self, index: int, encoding: Encoding) -> int:
        is_new, form = (index, encoding) not in self._forms, self.form(index, encoding)
        if is_new and self.tensors[form].data is None:
            self.emit("QUANTIZE", [index], form)
        return form

    def bias(self, index: int, size: int, encoding: Encoding) -> int:
        """A vector, also where the float operator has a row or nothing."""
        if index >= 0 and self.old.tensors[index].shape == (size,):
            return self.read(index, encoding)
        name, data = "bias", np.zeros(size, np.float32)
        if index >= 0:
            name, data = (
                self.old.tensors[index].name,
                np.resize(np.asarray(self.old.tensors[index].data), size),
            )
        return self.add(encoding.applied(FileTensor(name, "float32", (size,), data=data)))

    def divided(self, index: int, divisors: np.ndarray, encoding: Encoding) -> int:
        """A constant over these divisors, or zeros if it is omitted. Equal ones are one tensor."""
        if (key := (index, divisors.tobytes(), encoding)) not in self._quotients:
            tensor = self.old.tensors[index] if index >= 0 else FileTensor("bias", "float32", ())
            data = np.zeros(1) if tensor.data is None else tensor.data
            data = (data if divisors.ndim > 1 else data.ravel()) / divisors
            self._quotients[key] = self.add(
                encoding.applied(tensor._replace(shape=data.shape, data=data))
            )
        return self._quotients[key]

    def for_ids(self, index: int, in_float: bool) -> int:
        """The caller's tensor for an input of token ids, each of which is its own code."""
        tensor = self.tensors[index]
        if not in_float:
            self.tensors[index] = tensor._replace(quantization=Quantization(1.0))
            return index
        outer = self.add(tensor._replace(type="float32"))
        self.tensors[index] = tensor._replace(name=f"{tensor.name}/inside")
        self.emit("CAST", [outer], index)
        return outer

    def boundary(self, index: int, in_float: bool, *, is_input: bool) -> int:
        """A tensor for the caller, which takes over the name."""
        tensor, key = self.old.tensors[index], (0, index)
        if tensor.type != "float32":
            return index
        if not in_float:
            is_state = any(key in pair for pair in self.plan.groups.state_pairs)
            if is_state or self.plan.stored(key).type == self.plan.activation_type:
                return index
            tensor = self.plan.for_reader(key, self.plan.activation_type).applied(tensor)
        outer = self.add(tensor._replace(data=None))
        self.tensors[index] = self.tensors[index]._replace(name=f"{tensor.name}/inside")
        if is_input:
            self.emit("QUANTIZE", [outer], index)
        else:
            self.emit("DEQUANTIZE" if in_float else "QUANTIZE", [index], outer)
        return outer
