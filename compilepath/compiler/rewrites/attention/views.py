"""ATen's many view operators, as three kinds: a reshape, a permutation, and a run along one dimension."""

from typing import Any, NamedTuple

from compilepath.compiler.rewrites.attention.values import Value

RESHAPES = ("view", "unsafe_view", "reshape", "squeeze", "unsqueeze", "alias", "clone")
PERMUTATIONS = ("t", "transpose", "permute")
RUNS = ("slice", "select", "split", "split_with_sizes", "unbind")


class Run(NamedTuple):
    dim: int
    start: Any  # a size, which counts from the end if it is negative
    step: Any
    drops_dim: bool


def is_reshape(value: Value) -> bool:
    return value.name in RESHAPES and value.fake.dtype == value.input.fake.dtype


def permutation(value: Value) -> list[int]:
    """For each of its dimensions, that of its input."""
    rank = value.fake.dim()
    if value.name == "permute":
        return [dim % rank for dim in value.given["dims"]]
    order = list(range(rank))
    first, second = value.given.get("dim0", 0), value.given.get("dim1", -1)
    if order:
        order[first], order[second] = order[second], order[first]
    return order


def run_of(value: Value) -> Run:
    given, part = value.given, value.part or 0
    dim = given["dim"] % value.input.fake.dim()
    if value.name == "slice":
        return Run(dim, 0 if given["start"] is None else given["start"], given["step"], False)
    if value.name in ("select", "unbind"):
        return Run(dim, given.get("index", part), 1, True)
    return Run(dim, given["split_size"] * part if value.name == "split" else sum(given["split_sizes"][:part]), 1, False)
