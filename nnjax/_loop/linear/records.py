"""Choosing which primal values a derivative stores, and which it rematerializes.

Each residual must be either stored as a record, or recomputed from records. Both have a cost in
bytes. Storing a value costs its size, and rerunning an equation costs the bytes that could be
written and read back in the same time. For example, given `y = tanh(z)`, the residual `1 - y * y`
is cheaper to recompute from a stored y than to store as well. The cheapest choice overall is a
minimum cut of the step's data flow graph.
"""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence

import jax
from jax.extend.core import jaxprs_in_params

from nnjax._jaxpr.equations import Equation, JaxEquation, Variable, variables
from nnjax._kernel.program.indexing import VIEWS

# The cost of computing one element, in bytes. Powers of two keep all sums exact.
_ARITHMETIC, _MULTIPLICATION = 1 / 8, 1 / 2
_COSTS = {
    **dict.fromkeys((*VIEWS, "split", "dynamic_slice"), 0.0),
    **dict.fromkeys(("div", "rsqrt", "sqrt", "exp", "exp2", "expm1", "log", "log1p"), 1.0),
    **dict.fromkeys(("logistic", "tanh", "erf", "erfc", "erf_inv", "sin", "cos", "pow"), 1.0),
    **dict.fromkeys(("random_bits", "random_split", "random_fold_in", "threefry2x32"), 16.0),
    **dict.fromkeys(("sort", "top_k", "fft", "cholesky", "lu", "triangular_solve"), 16.0),
    **dict.fromkeys(("eigh", "svd", "qr", "pure_callback", "ffi_call"), 1024.0),
}
_UNKNOWN = 64  # a guess for a symbolic size, and for the iterations of a `while_loop`


def elements(shape: Sequence[int]) -> int:
    """Returns the number of elements in a shape, with a guess for each symbolic size."""
    return math.prod(_UNKNOWN if jax.export.is_symbolic_dim(n) else n for n in shape)


def price(value: Variable) -> float:
    """Returns the cost of storing a value, which is its size in bytes."""
    return elements(value.aval.shape) * value.aval.dtype.itemsize


def terms(original: JaxEquation) -> int:
    """Returns how many terms are summed for each output element of a product or a convolution."""
    numbers = original.params.get("dimension_numbers")
    shape = original.invars[1].aval.shape
    if original.primitive.name == "dot_general":
        return elements([shape[axis] for axis in numbers[0][1]])
    if original.primitive.name == "conv_general_dilated":
        return elements([shape[axis] for axis in numbers.rhs_spec[1:]])
    return elements(shape[-1:])


def is_costly(equation: Equation) -> bool:
    """Whether rerunning the equation would cost more than storing its results."""
    return cost_of([equation]) > sum(map(price, variables(equation.outputs)))


def cost_of(equations: Iterable[Equation]) -> float:
    return sum(_cost(equation.original) for equation in equations)


def cheapest_records(
    equations: Sequence[Equation], wanted: Sequence[Variable], given: Mapping[Variable, float]
) -> list[Variable]:
    """Returns the values to store, so that the `wanted` ones are available at the least cost.

    Any of the `equations` may be rerun. The `given` values cannot be recomputed, and cost their
    given price to store. Any other value that the equations read and do not compute is free.
    """
    made = {v: i for i, e in enumerate(equations) for v in variables(e.outputs)}
    prices = {v: price(v) for v in made} | dict(given)
    # A value is an edge from ("made", v) to v, and cutting that edge stores it. Equation i has an
    # edge from the source, whose capacity is its cost, and cutting that edge recomputes it.
    network = _Network()
    for v, cost in prices.items():
        network.connect(("made", v), v, cost)
    for i, equation in enumerate(equations):
        for v in prices.keys() & variables(equation.inputs):
            network.connect(v, i, math.inf)
    for v, i in made.items():
        network.connect(i, ("made", v), math.inf)
    for v in wanted:
        network.connect(v, _SINK, math.inf)

    for v in given:
        network.push(("made", v), math.inf)
    for i, equation in enumerate(equations):
        network.push(i, _cost(equation.original))
    return [v for v in prices if ("made", v) in network.cut_off and v not in network.cut_off]


def _cost(original: JaxEquation) -> float:
    """Returns the cost of running one of JAX's equations, in bytes of equivalent memory traffic."""
    name = original.primitive.name
    inner = [sum(map(_cost, jaxpr.eqns)) for jaxpr in jaxprs_in_params(original.params)]
    if name == "dynamic_update_slice" or name.startswith("scatter"):
        return 0  # it is done in place
    if inner:
        turns = _UNKNOWN if name == "while" else elements([original.params.get("length", 1)])
        return turns * max(inner)
    reads_all = name.startswith(("reduce_", "arg", "top_k"))
    sized = original.invars if reads_all else original.outvars
    size = max((elements(getattr(v.aval, "shape", ())) for v in sized), default=0)
    if name in ("dot_general", "conv_general_dilated", "integer_product"):
        return size * terms(original) * _MULTIPLICATION
    return size * _COSTS.get(name, _ARITHMETIC)


_SINK = "sink"


class _Network:
    """A flow network for a maximum flow to `_SINK`, by shortest augmenting paths.

    The source is implicit: each `push` stands for an edge from it. After the last push, `cut_off`
    is the source's side of a minimum cut.
    """

    def __init__(self) -> None:
        self._room: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)
        self.cut_off: set[Hashable] = set()

    def connect(self, start: Hashable, end: Hashable, capacity: float) -> None:
        self._room[start][end], self._room[end][start] = capacity, 0

    def push(self, start: Hashable, amount: float) -> None:
        """Sends as much of `amount` from `start` to the sink as the remaining capacities allow."""
        while amount and (path := self._path(start)):
            sent = min(amount, *(self._room[a][b] for a, b in path))
            for a, b in path:
                self._room[a][b] -= sent
                self._room[b][a] += sent
            amount -= sent

    def _path(self, start: Hashable) -> list[tuple[Hashable, Hashable]]:
        """Returns the edges of a shortest path to the sink with capacity left, or an empty list.

        If there is no path, no later push can open one, so the nodes that were reached join
        `cut_off`.
        """
        before, queue = {start: start}, deque([start])
        while queue and _SINK not in before:
            node = queue.popleft()
            for following, room in self._room[node].items():
                if room > 0 and following not in before and following not in self.cut_off:
                    before[following] = node
                    queue.append(following)
        if _SINK not in before:
            self.cut_off.update(before)
            return []
        path: list[tuple[Hashable, Hashable]] = [(before[_SINK], _SINK)]
        while (node := path[-1][0]) != start:
            path.append((before[node], node))
        return path
