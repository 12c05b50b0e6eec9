"""Which input sizes vary, worked out from one example."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram

from compilepath._compat import export as compat
from compilepath.errors import ExportError, InvalidBatchError
from compilepath.export.fields import InputSpec


class Attempt(NamedTuple):
    """Only the tensors' shapes matter to a trace."""

    tensors: tuple[Tensor, ...]
    dynamic_shapes: tuple[dict[int, Any], ...]


def attempts(fields: Sequence[InputSpec], example: Sequence[Tensor]) -> Iterator[Attempt]:
    """From the most general to the least."""
    shapes = [list(tensor.shape) for tensor in example]
    varying = [[dim for dim, kind in enumerate(field.dims) if kind != "fixed"] for field in fields]
    leading = [dims[:1] for dims in varying]
    candidates = [(shapes, varying), (shapes, leading)]
    if any(shape[dim] < 2 for shape, dims in zip(shapes, varying) for dim in dims):
        # A size of one cannot be told from a broadcast, and code takes short cuts at zero. So trace a larger batch:
        # first with every leading size larger, which keeps offsets one longer than their bags, then only the small.
        small = [[dim for dim in dims if shape[dim] < 2] for shape, dims in zip(shapes, varying)]
        by = max(size for shape in shapes for size in shape) + 2
        both = [sorted({*first, *others}) for first, others in zip(leading, small)]
        larger = [_grown(shapes, dims, lambda size: size + by) for dims in (both, small)]
        # FBGEMM's offsets have one entry more than features times samples.
        larger.append(_grown(shapes, both, lambda size: by if size < 2 else (size - 1) * by + 1))
        candidates = [(sizes, varying) for sizes in larger] + candidates
    for i, (sizes, dims) in enumerate(candidates):
        if (sizes, dims) not in candidates[:i]:
            tensors = tuple(tensor.new_zeros(size) for tensor, size in zip(example, sizes))
            yield Attempt(tensors, tuple(dict.fromkeys(chosen, torch.export.Dim.AUTO) for chosen in dims))


def _grown(shapes: list[list[int]], dims: list[list[int]], grow: Callable[[int], int]) -> list[list[int]]:
    return [
        [grow(size) if dim in chosen else size for dim, size in enumerate(shape)] for shape, chosen in zip(shapes, dims)
    ]


class Sizes:
    """The input sizes that a traced program takes."""

    def __init__(self, fields: Sequence[InputSpec], program: ExportedProgram) -> None:
        names = program.graph_signature.user_inputs
        traced = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in names]
        self._fields, self._fixed_at = fields, compat.where_fixed(traced)
        sizes, guards = compat.symbolic_sizes(traced)
        # A size that varies is a symbol's name, or an expression of names.
        self.shapes = [[int(size) if size.is_number else str(size) for size in shape] for shape in sizes]
        # An input and a dimension for each symbol.
        self.sources: dict[Any, tuple[int, int]] = {}
        for position, shape in enumerate(sizes):
            for dim, size in enumerate(shape):
                if size.is_Symbol:
                    self.sources.setdefault(size, (position, dim))
        # What the model's own branches and assertions require, with the line that does.
        self.conditions = {test: line for test, line in guards.items() if test.free_symbols <= self.sources.keys()}

    def spell(self, test: Any) -> str:
        names = {symbol: f"{self._fields[i].name}.size({dim})" for symbol, (i, dim) in self.sources.items()}
        return str(test.xreplace({symbol: sympy.Symbol(name, integer=True) for symbol, name in names.items()}))

    def limits(self) -> list[str]:
        """The conditions that a valid batch can fail. That two inputs must agree in size is not one."""
        return [
            f"{self.spell(test)} {line}"
            for test, line in self.conditions.items()
            if not isinstance(test, sympy.Eq) or len(test.free_symbols) == 1
        ]

    def check(self, tensors: Sequence[Tensor]) -> None:
        seen: dict[str, tuple[str, int]] = {}
        for field, shape, tensor in zip(self._fields, self.shapes, tensors):
            for dim, (wanted, size) in enumerate(zip(shape, tensor.shape)):
                source, value = seen.setdefault(wanted, (field.name, size)) if isinstance(wanted, str) else ("", wanted)
                if size != value:
                    reason = f"{source} has {value}" if source else f"the model takes {value}"
                    raise InvalidBatchError(f"{field.name} has size {size} in dimension {dim}, but {reason}")
        for test, line in self.conditions.items():
            values = {symbol: sympy.Integer(tensors[i].size(dim)) for symbol, (i, dim) in self.sources.items()}
            if not test.xreplace(values):
                raise InvalidBatchError(f"the program holds only where {self.spell(test)} {line}")

    def refuse_fixed_batch(self) -> None:
        """A size of one may be fixed: one user's features, say, broadcast over many candidates."""
        leading = [
            next(((field.name, kind, size) for kind, size in zip(field.dims, shape) if kind != "fixed"), None)
            for field, shape in zip(self._fields, self.shapes)
        ]
        batches = [entry for entry in leading if entry and entry[1] != "ids"]
        fixed = [entry for entry in leading if entry and entry[1] != "free" and type(entry[2]) is int and entry[2] != 1]
        if not any(isinstance(size, str) for _, _, size in batches):
            fixed += batches
        if fixed:
            name, _, size = max(fixed, key=lambda entry: entry[2])
            raise ExportError(
                f"the model fixes a size of {name} at {size}{self._fixed_at}, so the program would serve no other "
                "batch. Use tensor.size(0) as it is: int(), range() and loops over a batch all fix it."
            )
