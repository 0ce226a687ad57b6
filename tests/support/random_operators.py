"""A recipe for a random use of each .tflite operator that nnjax loads.

A recipe takes a `Draw` and the main operand, and returns the inputs, the results and the options.
It keeps types and shapes consistent, since LiteRT checks only some, and leaves it to LiteRT to say
which types an operator takes.
"""

import functools

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from tflite_models import Tensor, options, result

RECIPES = {}
BOOL, FLOAT, INT = result("bool"), result("float32"), result("int32")


def recipe(kinds, rank=None):
    """Registers a recipe for the operators in `kinds`. `rank` fixes the main operand's rank."""

    def register(f):
        for kind in kinds.split():
            RECIPES[kind] = functools.partial(f, kind), rank
        return f

    return register


class Draw:
    """Draws random operands and options."""

    def __init__(self, rng):
        self.rng = rng

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def between(self, low, high, shape=None):
        values = self.rng.integers(low, high + 1, shape)
        return int(values) if shape is None else values

    def shape(self, rank=None):
        return tuple(self.between(1, 4, self.between(0, 5) if rank is None else rank).tolist())

    def axis(self, rank):
        return self.between(-rank, rank - 1)

    def role(self):
        return self.pick("constant", "input")

    def quantization(self, dtype):
        scale = self.pick(2.0 ** -self.between(3, 8), *[float(self.rng.uniform(0.005, 0.1))] * 3)
        if dtype in ("int16", "int32"):
            return scale / 128, 0
        return scale, self.pick(0, self.between(-100, 100)) + 128 * (dtype == "uint8")

    def tensor(self, shape, dtype=None, coded=None):
        if dtype is None:
            coded = self.chance(0.45)
            plain = *["float32"] * 5, "int32", "int32", "int64", "bool", "float16"
            narrow = "int8", "uint8", "int16"
            dtype = (
                self.pick(*["int8"] * 3, *narrow, "int32") if coded else self.pick(*plain, *narrow)
            )
        dtype = np.dtype(dtype)
        if dtype.kind in "fb":
            values = self.rng.normal(size=shape) * self.pick(1, 1, 4)
            values = values > 0 if dtype.kind == "b" else values
        elif coded:
            info = np.iinfo(dtype if dtype.itemsize < 4 else np.int16)
            values = self.between(info.min + 1, info.max, shape)
        else:
            values = self.between(-9 * (dtype.kind == "i"), 9, shape)
        quantization = self.quantization(dtype.name) if coded else ()
        return Tensor(np.array(values, dtype), *quantization)._replace(role=self.role())

    def like(self, x, shape=None):
        """Draws a tensor of x's type. Half the time it has x's scale too."""
        other = self.tensor(x.value.shape if shape is None else shape, x.value.dtype, x.scale)
        return other._replace(scale=x.scale, zero_point=x.zero_point) if self.same(x) else other

    def same(self, x):
        return np.ndim(x.scale) == 0 and self.chance()

    def beside(self, x):
        """Draws a tensor like x, in a shape that broadcasts against it."""
        shape = [self.pick(n, n, 1) if n > 1 else self.pick(1, 2) for n in x.value.shape]
        return self.like(x, self.pick(None, shape, shape[self.between(0, len(shape)) :]))

    def out(self, x):
        return self.like(x, ())._replace(role="result")

    def ints(self, values, wide=True):
        """An operand that holds indices."""
        dtype = self.pick("int32", "int32", "int32", "int64" if wide else "int32")
        return Tensor(np.array(values, dtype), role=self.role())

    def sizes(self, values, wide=True):
        """An operand that decides a shape, which nnjax refuses as an input."""
        return self.ints(values, wide)._replace(role=self.pick("input", *["constant"] * 19))

    def activation(self):
        return self.pick(0, 0, 1, 2, 3)

    def weights(self, x, shape, axis=None, hybrid=None):
        """Draws weights for a product with x. With an `axis`, each channel may have a scale."""
        hybrid = self.chance(0.6) if hybrid is None else hybrid
        if x.scale is None and not (x.value.dtype == np.float32 and hybrid):
            return self.like(x, shape)
        dtype = "uint8" if x.value.dtype == np.uint8 else "int8"
        w = self.tensor(shape, dtype, True)
        shifted = dtype == "uint8" or (x.scale is None and self.chance(0.1))
        w = w._replace(scale=w.scale / 8, zero_point=w.zero_point * shifted)
        if axis is not None and dtype == "int8" and self.chance():
            w = w._replace(scale=w.scale * self.rng.uniform(0.5, 1, shape[axis]), axis=axis)
        return w

    def bias(self, x, w, shape):
        if x.scale is None:
            return self.like(x, shape)
        dtype = "int64" if x.value.dtype == np.int16 else "int32"
        scale = np.float32(x.scale) * np.float32(w.scale)
        values = self.between(-3000, 3000, shape).astype(dtype)
        return Tensor(values, scale, axis=len(shape) - 1, role=self.role())


def _size(x, axis):
    return x.value.shape[axis]


@recipe("""ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOG NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND
    RSQRT SIGN SIN SQRT SQUARE ZEROS_LIKE""")
def _unary(kind, d, x):
    return [x], [d.out(x)], None


@recipe("TANH LOGISTIC SOFTMAX LOG_SOFTMAX L2_NORMALIZATION")
def _bounded(kind, d, x):
    out = d.out(x)
    if x.scale is not None and d.chance(0.8):
        scale, zero_point = {
            "TANH": (1 / 128, 0),
            "L2_NORMALIZATION": (1 / 128, 0),
            "LOG_SOFTMAX": (1 / 16, 127),
        }.get(kind, (1 / 256, -128))
        out = out._replace(scale=scale, zero_point=zero_point + 128 * (x.value.dtype == np.uint8))
        if x.value.dtype == np.int16:
            out = out._replace(scale=2.0**-15, zero_point=0)
        if kind == "SOFTMAX":
            out = out._replace(scale=out.scale * d.pick(1, 1.0001))
    tables = {
        "SOFTMAX": options("Softmax", beta=d.pick(1.0, 0.3)),
        "L2_NORMALIZATION": options("L2Norm"),
    }
    return [x], [out], tables.get(kind)


@recipe("GELU LEAKY_RELU")
def _with_an_option(kind, d, x):
    if kind == "GELU":
        return [x], [d.out(x)], options("Gelu", approximate=d.chance())
    return [x], [d.out(x)], options("LeakyRelu", alpha=d.pick(0.2, -0.5, 1.5))


@recipe("""ADD SUB MUL DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM POW PRELU SQUARED_DIFFERENCE""")
def _binary(kind, d, x):
    table = None
    if kind in ("ADD", "SUB", "MUL", "DIV"):
        table = options(kind.title(), fusedActivationFunction=d.activation())
        table.potScaleInt16 = d.chance()
    if kind == "DIV" and x.scale and abs(np.int32(x.value) - x.zero_point).min() < 8:
        raise ValueError("LiteRT's shift overflows for a small quotient")
    other = d.beside(x)
    if kind == "POW" and x.value.dtype.kind == "i":  # an overflow is undefined
        other = other._replace(value=np.array(other.value % (2 if x.scale else 4)))
    return [x, other], [d.out(x)], table


@recipe("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL LOGICAL_AND LOGICAL_OR")
def _comparison(kind, d, x):
    return [x, d.beside(x)], [BOOL], None


@recipe("LOGICAL_NOT")
def _not(kind, d, x):
    return [x], [BOOL], None


@recipe("ADD_N")
def _add_n(kind, d, x):
    return [x, d.like(x), d.like(x)], [d.out(x)], None


@recipe("SELECT SELECT_V2")
def _select(kind, d, x):
    shape, other = x.value.shape, d.like(x) if kind == "SELECT" else d.beside(x)
    shape = d.pick(shape, (), shape[:1] if kind == "SELECT" else shape[1:])
    # With one element, LiteRT keeps the declared shape.
    out = d.out(x)._replace(value=np.zeros_like(x.value + other.value))
    return [d.tensor(shape, "bool"), x, other], [out], None


@recipe("CAST QUANTIZE DEQUANTIZE")
def _conversion(kind, d, x):
    out = d.tensor(())._replace(role="result")
    if kind == "QUANTIZE":
        out = d.tensor((), d.pick("int8", "int8", "uint8", "int16", "int32"), True)
        if x.scale is None and x.value.ndim and d.chance(0.4):
            axis = d.between(0, x.value.ndim - 1)
            scales = out.scale * d.rng.uniform(0.5, 1, _size(x, axis))
            out = out._replace(
                value=np.zeros(x.value.shape, out.value.dtype), scale=scales, axis=axis
            )
    return [x], [FLOAT if kind == "DEQUANTIZE" else out._replace(role="result")], None


@recipe("MEAN SUM REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD")
def _reduction(kind, d, x):
    axes = [d.axis(x.value.ndim) for _ in range(d.between(0, 3))]
    return [x, d.sizes(axes, False)], [d.out(x)], options("Reducer", keepDims=d.chance())


@recipe("ARG_MAX ARG_MIN")
def _position(kind, d, x):
    dtype, code = d.pick(("int32", 2), ("int64", 4))
    table = options(kind.title().replace("_", ""), outputType=code)
    return [x, d.sizes([d.axis(x.value.ndim)])], [result(dtype)], table


@recipe("CUMSUM")
def _cumsum(kind, d, x):
    table = options("Cumsum", exclusive=d.chance(), reverse=d.chance())
    return [x, d.sizes(d.axis(x.value.ndim), False)], [d.out(x)], table


@recipe("TOPK_V2")
def _top_k(kind, d, x):
    return [x, d.sizes(d.between(1, _size(x, -1)), False)], [d.out(x), INT], None


@recipe("SHAPE RANK")
def _measure(kind, d, x):
    return [x], [INT], options("Shape", outType=2) if kind == "SHAPE" else None


@recipe("RESHAPE EXPAND_DIMS BROADCAST_TO TILE TRANSPOSE REVERSE_V2")
def _rearrangement(kind, d, x):
    shape, rank = x.value.shape, x.value.ndim
    argument = {
        "RESHAPE": lambda: d.pick([-1], shape[::-1], [1, -1, *shape[-1:]]),
        "EXPAND_DIMS": lambda: d.axis(rank + 1),
        "BROADCAST_TO": lambda: [*d.pick([], [2]), *(n if n > 1 else d.pick(1, 3) for n in shape)],
        "TILE": lambda: d.between(1, 2, rank),
        # LiteRT does not write the transpose of a scalar.
        "TRANSPOSE": lambda: d.rng.permutation(rank) + d.axis(rank) // rank * rank,
        "REVERSE_V2": lambda: sorted({d.axis(rank) % rank for _ in range(2)}),
    }[kind]()
    return [x, d.sizes(argument, kind in ("BROADCAST_TO", "TILE"))], [d.out(x)], None


@recipe("SQUEEZE")
def _squeeze(kind, d, x):
    axes = [i - d.pick(0, x.value.ndim) for i, n in enumerate(x.value.shape) if n == 1]
    return [x], [d.out(x)], options("Squeeze", squeezeDims=axes[d.between(0, len(axes)) :] or None)


@recipe("CONCATENATION PACK")
def _join(kind, d, x):
    parts, axis = [x, *(d.like(x) for _ in range(d.between(0, 2)))], d.axis(x.value.ndim)
    if kind == "PACK":
        return parts, [d.out(x)], options("Pack", valuesCount=len(parts), axis=axis)
    fused = d.pick(0, 0, d.activation())
    return parts, [d.out(x)], options("Concatenation", axis=axis, fusedActivationFunction=fused)


@recipe("SPLIT SPLIT_V UNPACK")
def _part(kind, d, x):
    axis = d.axis(x.value.ndim)
    count, at = _size(x, axis), d.sizes(axis, False)
    outs = [d.out(x)] * count
    if kind == "SPLIT":
        return [at, x], outs, options("Split", numSplits=count)
    if kind == "UNPACK":
        return [x], outs, options("Unpack", num=count, axis=axis)
    sizes = d.sizes([1, d.pick(-1, count - 1)])
    return [x, sizes, at], outs[:1] * 2, options("SplitV", numSplits=2)


@recipe("PAD PADV2 MIRROR_PAD")
def _pad(kind, d, x):
    widths = d.between(0, 2, (x.value.ndim, 2))
    if kind == "MIRROR_PAD":
        mode = d.pick(0, 1)
        widths = np.minimum(widths.T, np.array(x.value.shape) - 1 + mode).T.copy()
        return [x, d.sizes(widths)], [d.out(x)], options("MirrorPad", mode=mode)
    return [x, d.sizes(widths), *[d.like(x, ())] * (kind == "PADV2")], [d.out(x)], None


@recipe("SLICE")
def _slice(kind, d, x):
    begin = [d.between(0, n - 1) for n in x.value.shape]
    size = [
        d.pick(-1, *[d.between(1, n - b)] * 4) for n, b in zip(x.value.shape, begin, strict=True)
    ]
    return [x, d.ints(begin, False), d.sizes(size, False)], [d.out(x)], None


@recipe("STRIDED_SLICE")
def _strided_slice(kind, d, x):
    count = d.pick(x.value.ndim, x.value.ndim, d.between(1, max(x.value.ndim, 1)))
    begin = [d.between(-n, n - 1) for n in x.value.shape[:count]]
    strides = [d.pick(1, 1, 1, 2, -1, -2) for _ in range(count)]
    masks = {
        f"{name}Mask": d.between(0, 2**count - 1) * d.chance(0.4)
        for name in ("begin", "end", "shrinkAxis")
    }
    if d.chance(0.2):
        masks |= {d.pick("ellipsisMask", "newAxisMask"): 1 << d.between(0, count - 1)}
        masks["shrinkAxisMask"] = 0
    strides = [1 if masks["shrinkAxisMask"] >> i & 1 else s for i, s in enumerate(strides)]
    offset = d.chance()
    end = d.between(-5, 5, count)
    if offset:  # LiteRT reads wrongly unless the slice is inside
        sizes, end = x.value.shape, [s * d.between(1, 2) for s in strides]
        masks = {"shrinkAxisMask": masks["shrinkAxisMask"]}
        spans = zip(sizes, end, strict=False)
        begin = [d.between(max(0, -k), min(n - k, n - 1)) - d.pick(0, n) for n, k in spans]
    first = d.ints(begin, False) if offset else d.sizes(begin, False)
    bounds = [first, d.sizes(end, False), d.sizes(strides, False)]
    return [x, *bounds], [d.out(x)], options("StridedSlice", offset=offset, **masks)


@recipe("GATHER")
def _gather(kind, d, x):
    axis = d.axis(x.value.ndim)
    batch = d.pick(0, d.between(0, axis % x.value.ndim))
    shape = *x.value.shape[:batch], *d.shape(d.between(0, 2))
    indices = d.ints(d.between(0, _size(x, axis) - 1, shape))
    batch -= len(shape) * (batch < len(shape) and d.chance(0.2))
    return [x, indices], [d.out(x)], options("Gather", axis=axis, batchDims=batch)


@recipe("GATHER_ND")
def _gather_nd(kind, d, x):
    sizes = np.array(x.value.shape[: d.between(1, x.value.ndim)])
    indices = d.between(0, sizes - 1, (*d.shape(d.between(0, 2)), len(sizes)))
    return [x, d.ints(indices)], [d.out(x)], None


@recipe("EMBEDDING_LOOKUP", rank=2)
def _embedding(kind, d, x):
    out = d.pick(d.out(x), FLOAT) if x.scale is not None and x.value.itemsize == 1 else d.out(x)
    return [d.ints(d.between(0, _size(x, 0) - 1, 3), False), x], [out], None


@recipe("DYNAMIC_UPDATE_SLICE")
def _update(kind, d, x):
    update = d.like(x, [d.between(1, n) for n in x.value.shape])
    return [x, update, d.ints(d.between(-2, 5, x.value.ndim))], [d.out(x)], None


@recipe("REVERSE_SEQUENCE")
def _reverse_sequence(kind, d, x):
    batch, time = d.rng.choice(x.value.ndim, 2, replace=False).tolist()
    lengths = d.ints(d.between(0, _size(x, time), _size(x, batch)))
    return [x, lengths], [d.out(x)], options("ReverseSequence", seqDim=time, batchDim=batch)


@recipe("FILL", rank=0)
def _fill(kind, d, x):
    return [d.sizes(d.shape()), x], [d.out(x)], None


@recipe("ONE_HOT", rank=0)
def _one_hot(kind, d, x):
    indices = d.ints(d.between(-2, 4, d.shape(d.between(0, 2))))
    table = options("OneHot", axis=d.between(-1, indices.value.ndim))
    return [indices, d.sizes(3, False), x, d.like(x)], [d.out(x)], table


@recipe("RANGE", rank=0)
def _range(kind, d, x):
    delta = np.array(d.pick(1, 2, -1) * (0.3 if x.value.dtype.kind == "f" else 1)).astype(
        x.value.dtype
    )
    limit = np.array(x.value + d.between(1, 9) * np.sign(delta), x.value.dtype)
    return [x, Tensor(limit), Tensor(delta)], [d.out(x)], None


@recipe("FULLY_CONNECTED")
def _dense(kind, d, x):
    units = d.between(1, 5)
    w = d.weights(x, (units, _size(x, -1)), 0)
    bias = d.pick(None, *(d.bias(x, w, shape) for shape in ((units,), (units,), (1, units))))
    table = options(
        "FullyConnected",
        fusedActivationFunction=d.activation(),
        keepNumDims=d.chance(),
        asymmetricQuantizeInputs=d.chance(),
    )
    return [x, w, bias], [d.out(x)], table


@recipe("BATCH_MATMUL")
def _batch_matmul(kind, d, x):
    adj_x, adj_y = d.chance(), d.chance()
    matrix = (_size(x, -2 if adj_x else -1), d.between(1, 4))[:: -1 if adj_y else 1]
    shape = *d.pick((), x.value.shape[:-2]), *matrix
    # LiteRT's hybrid product mixes up the scales of several batch axes.
    w = d.pick(d.like(x, shape), d.weights(x, shape, hybrid=x.value.ndim < 4))
    out = d.pick(d.out(x), INT, d.tensor((), "int32", True)) if x.scale else d.out(x)
    table = options("BatchMatMul", adjX=adj_x, adjY=adj_y, asymmetricQuantizeInputs=d.chance())
    return [x, w], [out._replace(role="result")], table


def _window(d):
    strides = {"strideW": d.between(1, 2), "strideH": d.between(1, 2)}
    return strides | {"padding": d.pick(0, 1), "fusedActivationFunction": d.activation()}


@recipe("CONV_2D DEPTHWISE_CONV_2D", rank=4)
def _convolution(kind, d, x):
    fields = _window(d) | {"dilationHFactor": d.pick(1, 1, 2), "dilationWFactor": d.pick(1, 1, 2)}
    channels, window, multiple = _size(x, 3), d.between(1, 2, 2).tolist(), d.between(1, 2)
    if kind == "CONV_2D":
        w = d.weights(x, (channels * multiple, *window, d.pick(channels, channels, 1)), 0)
        table = options("Conv2D", **fields)
    else:
        w = d.weights(x, (1, *window, channels * multiple), 3)
        if w.scale is not None and x.scale is None:  # LiteRT then reads a scale for each channel
            w = w._replace(scale=np.resize(w.scale, channels * multiple), axis=3)
        table = options("DepthwiseConv2D", depthMultiplier=multiple, **fields)
    return [x, w, d.bias(x, w, (channels * multiple,))], [d.out(x)], table


@recipe("TRANSPOSE_CONV", rank=4)
def _transposed_convolution(kind, d, x):
    fields, units, window = _window(d), d.between(1, 3), d.between(1, 4, 2).tolist()
    strides = fields["strideH"], fields["strideW"]
    sizes = [
        (size - 1) * stride + (taps if fields["padding"] else 1) + d.between(0, stride - 1)
        for size, stride, taps in zip(x.value.shape[1:3], strides, window, strict=True)
    ]
    w = d.weights(x, (units, *window, _size(x, 3)), 0)
    inputs = [d.sizes([_size(x, 0), *sizes, units], wide=False), w, x]
    inputs += [d.bias(x, w, (units,))] * d.chance(0.7)
    return inputs, [d.out(x)], options("TransposeConv", **fields)


@recipe("AVERAGE_POOL_2D MAX_POOL_2D", rank=4)
def _pool(kind, d, x):
    window = {"filterWidth": d.between(1, 3), "filterHeight": d.between(1, 3)}
    return [x], [d.out(x)], options("Pool2D", **window, **_window(d))


def _recurrent_options(d, name, **fields):
    """Draws a recurrent operator's options. LiteRT's LSTM gets the identity activation wrong."""
    fields |= {"asymmetricQuantizeInputs": d.chance(), "fusedActivationFunction": d.between(1, 4)}
    return options(name, **fields)


def _state(*shape):
    return Tensor(np.zeros(shape, np.float32), role="variable")


def _directions(kind, d, x, block):
    """`block(matrix, batch)` draws one direction's weights and states."""
    hybrid, both = d.chance(0.6), kind.startswith("BI")
    # These are the layouts that LiteRT's bidirectional operators get right.
    time_major = "LSTM" in kind if both else d.chance()
    batch = _size(x, int(time_major and x.value.ndim == 3))

    def matrix(*shape):
        return d.weights(x, shape, hybrid=hybrid)

    blocks = [block(matrix, batch) for _ in range(1 + both)]
    return blocks, {"timeMajor": time_major} if x.value.ndim == 3 else {}


@recipe("RNN", rank=2)
@recipe("UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN", rank=3)
def _rnn(kind, d, x):
    def block(matrix, batch):
        return [matrix(3, _size(x, -1)), matrix(3, 3), d.tensor(3, "float32"), _state(batch, 3)]

    blocks, layout = _directions(kind, d, x, block)
    name = {"R": "RNN", "U": "SequenceRNN", "B": "BidirectionalSequenceRNN"}[kind[0]]
    inputs = [x, *(t for b in blocks for t in b), *[None] * (3 * len(blocks) - 3)]
    return inputs, [FLOAT] * len(blocks), _recurrent_options(d, name, **layout)


@recipe("LSTM", rank=2)
@recipe("UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_LSTM", rank=3)
def _lstm(kind, d, x):
    cifg, peepholes, outputs = d.chance(), d.chance(), d.pick(3, 2)
    # Sometimes draw the one form that Micro runs: no variants, tanh, constant weights, and four
    # empty slots for layer norm.
    if plain := kind.startswith("UNI") and d.chance(0.3):
        cifg, peepholes, outputs = False, False, 3

    def block(matrix, batch):
        def gates(draw, *shape, count=4):
            return [None] * cifg + [draw(*shape) for _ in range(count - cifg)]

        weights = gates(matrix, 3, _size(x, -1)) + gates(matrix, 3, outputs)
        weights += gates(matrix, 3, count=3) if peepholes else [None] * 3
        weights += gates(d.tensor, 3, "float32")
        weights += [matrix(2, 3), d.tensor(2, "float32")] if outputs == 2 else [None] * 2
        return weights, [_state(batch, outputs), _state(batch, 3)]

    blocks, layout = _directions(kind, d, x, block)
    name = kind.title().replace("_", "").replace("Lstm", "LSTM")
    inputs = [x, *(t for part in zip(*blocks, strict=True) for b in part for t in b)]
    clips = {"cellClip": d.pick(0, 0.5), "projClip": d.pick(0, 0.5)}
    table = _recurrent_options(d, name, **layout, **clips)
    if plain:
        table.fusedActivationFunction = schema.ActivationFunctionType.TANH
        inputs[1:-2] = [t and t._replace(role="constant") for t in inputs[1:-2]]
    return inputs + [None] * (9 * len(blocks) - 9 + 4 * plain), [FLOAT] * len(blocks), table


@recipe("SVDF", rank=2)
def _svdf(kind, d, x):
    rank, hybrid = d.between(1, 2), d.chance(0.6)
    weights = (d.weights(x, (2 * rank, n), hybrid=hybrid) for n in (_size(x, 1), 3))
    inputs = [x, *weights, d.pick(None, d.tensor(2, "float32")), _state(_size(x, 0), 6 * rank)]
    return inputs, [FLOAT], _recurrent_options(d, "SVDF", rank=rank)
