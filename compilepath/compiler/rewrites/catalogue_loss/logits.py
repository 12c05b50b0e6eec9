"""Follows logits back to the product of hidden states and a table, and makes that path carry the hidden states.

Hidden states are shaped as their logits are, with the embedding dim on the items' axis. So whatever the model does
to the rows of the logits can be done to them instead.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compilepath.compiler.nodes import become, example
from compilepath.compiler.rewrites.catalogue_loss.calls import are_alike, have_one_shape, is_tensor, name_of, snapshot

_COPIES = {"contiguous", "clone", "float", "to"}
_PERMUTATIONS = {"transpose", "swapaxes", "swapdims", "permute", "movedim", "t", "T", "mT", "numpy_T"}
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(("truediv", "itruediv", "div", "div_"), operator.truediv),
    **dict.fromkeys(("mul", "imul", "mul_"), operator.mul),
    **dict.fromkeys(("add", "iadd", "add_"), operator.add),
    **dict.fromkeys(("sub", "isub", "sub_"), operator.sub),
}


@dataclass
class Factors:
    """What the hidden states must meet to give the logits."""

    table: fx.Node  # [items, dim]
    bias: fx.Node | None
    all_hidden: fx.Node | None = None  # as they were before some rows were selected


class Step(NamedTuple):
    """A call between the product and the loss."""

    node: fx.Node
    source: Any  # the logits that it reads
    source_axis: int  # where those have their items
    kind: Literal["rows", "selection", "arithmetic", "log_softmax"]
    move: Callable[[Factors], None] = lambda factors: None  # edits the call, if hidden states need another


class Product(NamedTuple):
    node: fx.Node
    axis: int
    hidden: Any
    table: Any
    transposed: bool  # whether the table is given as [dim, items]
    bias: Any = None
    equation: str | None = None  # for an einsum, what puts the hidden states into the order of its result

    @property
    def dim(self) -> Any:
        return example(self.table).size(0 if self.transposed else 1)


class Logits(NamedTuple):
    product: Product
    steps: list[Step]  # in the order they run

    @property
    def nodes(self) -> list[fx.Node]:
        return [self.product.node, *(step.node for step in self.steps)]

    def remove(self) -> Factors:
        """From now on, each of `nodes` gives hidden states."""
        axes = [*(step.source_axis for step in self.steps), 1]
        factors = _remove_product(self.product)
        for node, axis in zip(self.nodes, axes):
            for reader in _item_counts(node, axis):
                become(reader, "size", factors.table, 0)
            shape = list(example(node).shape)
            shape[axis] = self.product.dim
            node.meta["example_value"] = example(node).new_empty(shape)
        for step in self.steps:
            with step.node.graph.inserting_before(step.node):
                step.move(factors)
        return factors


def find_logits(node: fx.Node, loss: fx.Node) -> Logits | None:
    """`loss` reads the items along axis 1 of `node`. None if anything else reads the logits' values on the way."""
    steps: list[Step] = []
    reader, axis = loss, 1
    while are_alike(node, loss) and example(node).dim() >= 2:
        if not all(user is reader or _reads_sizes(user) for user in node.users):
            return None
        if product := _product_at(node, axis):
            return Logits(product, steps)
        if (step := _step_at(node, axis)) is None:
            return None
        steps.insert(0, step)
        reader, node, axis = node, step.source, step.source_axis
    return None


def _reads_sizes(node: fx.Node) -> bool:
    """One at a time, so that the number of items can be told from the rest."""
    if name_of(node) not in ("size", "sym_size"):
        return False
    if _dim_of(node) is not None:
        return isinstance(_dim_of(node), int)
    return all(name_of(user) == "getitem" and isinstance(_dim_of(user), int) for user in node.users)


def _dim_of(node: fx.Node) -> Any:
    return node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")


def _item_counts(logits: fx.Node, axis: int) -> list[fx.Node]:
    sizes = filter(_reads_sizes, logits.users)
    readers = [each for size in sizes for each in (size.users if _dim_of(size) is None else [size])]
    return [each for each in readers if _dim_of(each) % example(logits).dim() == axis]


def _is_last(axis: int, node: fx.Node) -> bool:
    return axis == example(node).dim() - 1


def _product_at(node: fx.Node, axis: int) -> Product | None:
    name, product = name_of(node), None
    if name == "linear" and _is_last(axis, node):
        given = dict(zip(("input", "weight", "bias"), node.args), **node.kwargs)
        product = Product(node, axis, given["input"], given["weight"], transposed=False, bias=given.get("bias"))
    elif name in ("matmul", "mm", "addmm") and not node.kwargs and len(node.args) == 2 + (name == "addmm"):
        bias, left, right = node.args if name == "addmm" else (None, *node.args)
        if _is_last(axis, node):
            product = Product(node, axis, left, right, transposed=True, bias=bias)
        elif example(node).dim() == 2:
            product = Product(node, axis, right, left, transposed=False, bias=bias)
    elif name == "einsum":
        product = _einsum_at(node, axis)
    if product is None or not (are_alike(node, product.hidden) and are_alike(node, product.table)):
        return None  # such as under autocast
    if example(product.table).dim() != 2 or example(product.hidden).dim() != example(node).dim():
        return None
    if statically_known_true(product.dim == 0):
        return None
    return product if product.bias is None or _is_bias(product.bias, node, axis) else None


def _einsum_at(node: fx.Node, axis: int) -> Product | None:
    equation, *operands = node.args
    if not isinstance(equation, str) or len(operands) != 2 or not all(map(is_tensor, operands)):
        return None
    inputs, _, output = equation.replace(" ", "").partition("->")
    if not output or ("..." in output and not (_is_last(axis, node) and output[-1] != ".")):
        return None
    item = output[-1] if "..." in output else output[axis]
    subscripts = inputs.split(",")
    if item in subscripts[0]:
        subscripts.reverse()
        operands.reverse()
    (of_hidden, of_table), (hidden, table) = subscripts, operands
    summed = of_table.replace(item, "", 1)
    if len(summed) != 1 or summed in output or sorted(of_hidden) != sorted(output.replace(item, summed)):
        return None
    before, _, after = of_hidden.partition(summed)
    dim = example(hidden).size(-1 - len(after) if "..." in before else len(before))
    if not statically_known_true(dim == example(table).size(of_table.index(summed))):  # einsum would broadcast
        return None
    reordering = f"{of_hidden}->{output.replace(item, summed)}"
    return Product(node, axis, hidden, table, of_table[0] == summed, equation=reordering)


def _remove_product(product: Product) -> Factors:
    graph, hidden = product.node.graph, product.hidden
    with graph.inserting_before(product.node):
        table, bias = snapshot(product.table), snapshot(product.bias)
        if product.transposed:
            table = graph.call_method("t", (table,))
        if product.equation:
            hidden = graph.call_function(torch.einsum, (product.equation, hidden))
    become(product.node, "clone", hidden)  # the model may go on to change them in place
    return Factors(table, bias)


def _is_bias(bias: Any, logits: fx.Node, axis: int) -> bool:
    """Whether it broadcasts one number for each item."""
    if not are_alike(bias, logits):
        return False
    value, place = example(bias), axis - example(logits).dim()
    if not -place <= value.dim() <= example(logits).dim():
        return False
    wanted = [1] * value.dim()
    wanted[place] = example(logits).size(axis)
    return all(statically_known_true(size == each) for size, each in zip(value.shape, wanted))


def _step_at(node: fx.Node, axis: int) -> Step | None:
    name = name_of(node)
    if name in _ARITHMETIC:
        return _arithmetic_at(node, axis)
    if not node.args or not is_tensor(source := node.args[0]):
        return None
    if name in _COPIES:
        return Step(node, source, axis, "rows", lambda factors: become(node, "clone", source))
    if name in _PERMUTATIONS and len(node.all_input_nodes) == 1:
        return Step(node, source, _axis_before_permutation(node, axis), "rows")
    if name == "log_softmax":
        if isinstance(dim := _dim_of(node), int) and dim % example(node).dim() == axis:
            return Step(node, source, axis, "log_softmax", lambda factors: become(node, "clone", source))
        return None
    last = example(source).dim() - 1
    if last < 0 or not _is_last(axis, node):
        return None
    if not statically_known_true(example(node).size(-1) == example(source).size(-1)):
        return None
    if name in ("view", "reshape"):
        return _reshape_at(node, last)
    if name in ("flatten", "unsqueeze") or (name == "squeeze" and _dim_of(node) in range(last)):
        return Step(node, source, last, "rows")
    if name == "getitem" and _selects_rows(node.args[1], last + 1):
        return Step(node, source, last, "selection", lambda factors: _note_selection(factors, source))
    return None


def _axis_before_permutation(node: fx.Node, axis: int) -> int:
    """Found by trial, on a tensor whose sizes name its axes."""
    trial = torch.empty(tuple(range(example(node).dim())), device="meta")
    function: Any = getattr(torch.Tensor, str(node.target)) if node.op == "call_method" else node.target
    return function(trial, *node.args[1:], **node.kwargs).size(axis)


def _reshape_at(node: fx.Node, last: int) -> Step | None:
    source, *sizes = node.args
    shape: Any = sizes[0] if len(sizes) == 1 else sizes
    if not isinstance(shape, list | tuple) or len(shape) < 2:
        return None

    def move(factors: Factors) -> None:
        become(node, "reshape", source, (*shape[:-1], node.graph.call_method("size", (source, -1))))

    return Step(node, source, last, "rows", move)


def _selects_rows(index: Any, dims: int) -> bool:
    """Whether indexing leaves the last axis whole."""
    parts = index if isinstance(index, tuple) else (index,)
    if not parts or any(isinstance(part, list | tuple) for part in parts):
        return False

    def dims_taken(part: Any) -> int:
        is_mask = isinstance(example(part), torch.Tensor) and example(part).dtype in (torch.bool, torch.uint8)
        return example(part).dim() if is_mask else int(part is not None and part is not ...)

    reaches_last = sum(map(dims_taken, parts)) >= dims or any(part is ... for part in parts[:-1])
    return not reaches_last or parts[-1] == slice(None)


def _note_selection(factors: Factors, source: Any) -> None:
    factors.all_hidden = factors.all_hidden or source


def _arithmetic_at(node: fx.Node, axis: int) -> Step | None:
    """A temperature, or a bias for each item."""
    operation = _ARITHMETIC[name_of(node)]
    if len(node.args) != 2 or node.kwargs or node.args[0] is node.args[1]:
        return None
    orders: list[Any] = [node.args, node.args[::-1]] if name_of(node) in ("mul", "add") else [node.args]
    for source, other in orders:
        if not (is_tensor(source) and have_one_shape(source, node)):
            continue
        if operation in (operator.mul, operator.truediv) and _is_number(other, node):
            return _scaling(node, source, axis, operation, other)
        if operation in (operator.add, operator.sub) and _is_bias(other, node, axis):
            return _shifting(node, source, axis, operation, other)
    return None


def _is_number(argument: Any, logits: fx.Node) -> bool:
    if is_tensor(argument):
        value = example(argument)
        return value.dim() == 0 or (are_alike(argument, logits) and statically_known_true(value.numel() == 1))
    return isinstance(example(argument), int | float | torch.SymInt | torch.SymFloat)


def _scaling(node: fx.Node, source: fx.Node, axis: int, operation: Any, number: Any) -> Step:
    def move(factors: Factors) -> None:
        become(node, operation, source, number)
        if factors.bias is not None:
            factors.bias = node.graph.call_function(operation, (factors.bias, number))

    return Step(node, source, axis, "arithmetic", move)


def _shifting(node: fx.Node, source: fx.Node, axis: int, operation: Any, bias: fx.Node) -> Step:
    def move(factors: Factors) -> None:
        become(node, "clone", source)
        graph = node.graph
        before = 0 if factors.bias is None else graph.call_method("flatten", (factors.bias,))
        factors.bias = graph.call_function(operation, (before, graph.call_method("flatten", (bias,))))

    return Step(node, source, axis, "arithmetic", move)
