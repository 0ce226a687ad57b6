"""A graph whose float tensors have become integer ones, in any encoding that an operator wants."""

from collections.abc import Mapping

import numpy as np

from nnjax._graph.graph import Quantization
from nnjax.tflite._format.draft import Draft
from nnjax.tflite._format.graph import FileTensor, Key
from nnjax.tflite._quantize.plan import Plan
from nnjax.tflite._quantize.rounding import FLOAT, Encoding


class EncodedDraft(Draft):
    def __init__(self, plan: Plan, index: int, rounded: Mapping[Key, np.ndarray]) -> None:
        """`rounded` has the values that some weights and biases take in integer operators."""
        super().__init__(index, plan.file.graphs[index])
        self.plan, self._rounded, self._forms = plan, rounded, dict[tuple[int, Encoding], int]()
        self._quotients: dict[tuple[int, bytes, Encoding], int] = {}
        for i, tensor in enumerate(self.tensors):
            if tensor.type == "float32":
                home = plan.stored((index, i))
                self.tensors[i], self._forms[i, home] = self._encoded(i, home), i

    def _encoded(self, index: int, encoding: Encoding) -> FileTensor:
        tensor = self.old.tensors[index]
        return tensor if encoding == FLOAT else encoding.applied(self._for_integers(index))

    def _for_integers(self, index: int) -> FileTensor:
        tensor = self.old.tensors[index]
        return tensor._replace(data=self._rounded.get((self.index, index), tensor.data))

    def form(self, index: int, encoding: Encoding) -> int:
        """The tensor for these values in this encoding, which may still have to be written."""
        if (index, encoding) not in self._forms:
            tensor = self._encoded(index, encoding)
            suffix = f"/{encoding.type}" * (tensor.data is None)
            self._forms[index, encoding] = self.add(tensor._replace(name=tensor.name + suffix))
        return self._forms[index, encoding]

    def read(self, index: int, encoding: Encoding) -> int:
        is_new, form = (index, encoding) not in self._forms, self.form(index, encoding)
        if is_new and self.tensors[form].data is None:
            self.convert(index, form)
        return form

    def convert(self, source: int, result: int) -> int:
        kind = "DEQUANTIZE" if self.tensors[result].type == "float32" else "QUANTIZE"
        return self.emit(kind, [source], result)

    def plain(self, index: int) -> int:
        """The codes as int32 without a scale. A comparison would round them further otherwise."""
        if (codes := self.tensors[index].data) is not None:
            return self.constant(codes)
        return self.emit(
            "CAST", [index], self.like(index, "codes", type="int32", quantization=None)
        )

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
            tensor = self._for_integers(index) if index >= 0 else FileTensor("bias", "float32", ())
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

    def boundary(self, index: int, *, is_input: bool) -> int:
        """A tensor for the caller, which takes over the name."""
        tensor, key = self.old.tensors[index], (0, index)
        if tensor.type != "float32" or self.plan.port(key) == self.plan.stored(key):
            return index
        outer = self.add(self.plan.port(key).applied(tensor)._replace(data=None))
        self.tensors[index] = self.tensors[index]._replace(name=f"{tensor.name}/inside")
        self.convert(*((outer, index) if is_input else (index, outer)))
        return outer
