"""The integer graph while it is being written, with each tensor in every encoding it needs."""

from collections.abc import Mapping

import numpy as np

from nnjax._graph.graph import Quantization
from nnjax.tflite._format.draft import Draft
from nnjax.tflite._format.graph import FileTensor, Key
from nnjax.tflite._quantize.plan import Plan
from nnjax.tflite._quantize.rounding import FLOAT, Encoding


class EncodedDraft(Draft):
    """A draft in which each float tensor has the encoding that the plan stores it in.

    An operator that needs another encoding gets a copy of the tensor, called a *form*. Tensors are
    passed and returned as indices.
    """

    def __init__(self, plan: Plan, index: int, rounded: Mapping[Key, np.ndarray]) -> None:
        """`rounded` has the weights and biases from `compensation`, for the integer operators."""
        super().__init__(index, plan.file.graphs[index])
        self.plan, self._rounded = plan, rounded
        self._forms: dict[tuple[int, Encoding], int] = {}
        self._quotients: dict[tuple[int, bytes, Encoding], int] = {}
        for i, tensor in enumerate(self.tensors):
            if tensor.type == "float32":
                home = plan.stored((index, i))
                self.tensors[i] = self._encoded(i, home)
                self._forms[i, home] = i

    def _encoded(self, index: int, encoding: Encoding) -> FileTensor:
        tensor = self.old.tensors[index]
        return tensor if encoding == FLOAT else encoding.applied(self._for_integers(index))

    def _for_integers(self, index: int) -> FileTensor:
        """Returns the float tensor, with its `rounded` values as its data if it has any."""
        tensor = self.old.tensors[index]
        return tensor._replace(data=self._rounded.get((self.index, index), tensor.data))

    def form(self, index: int, encoding: Encoding) -> int:
        """Returns the tensor's form in this encoding. It adds no operator to compute a new form."""
        if (index, encoding) not in self._forms:
            tensor = self._encoded(index, encoding)
            suffix = f"/{encoding.type}" * (tensor.data is None)
            self._forms[index, encoding] = self.add(tensor._replace(name=tensor.name + suffix))
        return self._forms[index, encoding]

    def read(self, index: int, encoding: Encoding) -> int:
        """Returns the tensor's form in this encoding, and converts to it on first use."""
        is_new, form = (index, encoding) not in self._forms, self.form(index, encoding)
        if is_new and self.tensors[form].data is None:
            self.convert(index, form)
        return form

    def convert(self, source: int, result: int) -> int:
        kind = "DEQUANTIZE" if self.tensors[result].type == "float32" else "QUANTIZE"
        return self.emit(kind, [source], result)

    def plain(self, index: int) -> int:
        """Returns a tensor's codes as int32 without a scale, for an exact comparison.

        Given quantized operands, a comparison would rescale them and so round them again.
        """
        if (codes := self.tensors[index].data) is not None:
            return self.constant(codes)
        return self.emit(
            "CAST", [index], self.like(index, "codes", type="int32", quantization=None)
        )

    def bias(self, index: int, size: int, encoding: Encoding) -> int:
        """Returns the bias as a vector of `size` codes, even if it was a row or was omitted."""
        if index >= 0 and self.old.tensors[index].shape == (size,):
            return self.read(index, encoding)
        name, data = "bias", np.zeros(size, np.float32)
        if index >= 0:
            name = self.old.tensors[index].name
            data = np.resize(np.asarray(self.old.tensors[index].data), size)
        return self.add(encoding.applied(FileTensor(name, "float32", (size,), data=data)))

    def divided(self, index: int, divisors: np.ndarray, encoding: Encoding) -> int:
        """Returns a constant divided by `divisors` and then encoded, or zeros if it is omitted.

        Calls with equal arguments share one tensor.
        """
        if (key := (index, divisors.tobytes(), encoding)) not in self._quotients:
            tensor = self._for_integers(index) if index >= 0 else FileTensor("bias", "float32", ())
            data = np.zeros(1) if tensor.data is None else tensor.data
            data = (data if divisors.ndim > 1 else data.ravel()) / divisors
            self._quotients[key] = self.add(
                encoding.applied(tensor._replace(shape=data.shape, data=data))
            )
        return self._quotients[key]

    def for_ids(self, index: int, in_float: bool) -> int:
        """Returns the input for token ids: int32 with a scale of 1, or float if `in_float`."""
        tensor = self.tensors[index]
        if not in_float:
            self.tensors[index] = tensor._replace(quantization=Quantization(1.0))
            return index
        outer = self.add(tensor._replace(type="float32"))
        self.tensors[index] = tensor._replace(name=f"{tensor.name}/inside")
        self.emit("CAST", [outer], index)
        return outer

    def boundary(self, index: int, *, is_input: bool) -> int:
        """Returns the tensor that the caller sees for an input or an output of the model.

        If the caller's encoding differs from the stored one, that is a new tensor, joined by a
        conversion. It takes over the original's name.
        """
        tensor, key = self.old.tensors[index], (0, index)
        if tensor.type != "float32" or self.plan.port(key) == self.plan.stored(key):
            return index
        outer = self.add(self.plan.port(key).applied(tensor)._replace(data=None))
        self.tensors[index] = self.tensors[index]._replace(name=f"{tensor.name}/inside")
        self.convert(*((outer, index) if is_input else (index, outer)))
        return outer
