"""An optimizer's step for one element, as a function of tensors and as source code for the sweep kernels."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

MAX_STATES = 3

# With their spelling, which is the same in C++ and Triton.
OPERATIONS: dict[Any, str] = {
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.truediv: "{} / {}",
    torch.sqrt: "square_root({})",
    torch.sign: "sign({})",
    torch.maximum: "maximum({}, {})",
}


class Formula(NamedTuple):
    apply: Callable[[Any, Any, list[Any], list[Any]], list[Any]]  # as `Rule.apply`
    states: int
    coefficients: int

    def source(self, state: str, coefficient: str) -> tuple[list[tuple[str, str]], list[str]]:
        """Each variable with its expression, and the variables that hold the new weight and state.

        Expressions read `weight` and `grad`. `state` and `coefficient` format an index into the code that reads one.
        """
        graph = fx.Graph()
        tracer, names = fx.proxy.GraphAppendingTracer(graph), dict[fx.Node, str]()

        def given(code: str) -> fx.Proxy:
            node = graph.placeholder(f"given_{len(names)}")
            names[node] = code
            return fx.Proxy(node, tracer)

        results = self.apply(
            given("weight"),
            given("grad"),
            [given(state.format(index)) for index in range(self.states)],
            [given(coefficient.format(index)) for index in range(self.coefficients)],
        )
        assignments: list[tuple[str, str]] = []
        for node in graph.nodes:
            if node not in names:
                names[node] = f"value_{len(assignments)}"
                assignments.append((names[node], OPERATIONS[node.target].format(*map(names.get, node.args))))
        return assignments, [names[result.node] for result in results]
