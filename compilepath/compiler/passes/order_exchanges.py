"""Keeps an id exchange inside the graph in its place among the collectives."""

from typing import Any

from torch import fx


def order_exchanges(graph: fx.Graph) -> None:
    """It communicates, unknown to Inductor, which schedules each rank's graph differently.

    It waits for every collective that starts before it. torch 2.14 has by now put each wait off until its first use.
    """
    waits = [node for node in graph.nodes if _name(node) == "_c10d_functional::wait_tensor"]
    for exchange in [node for node in graph.nodes if _name(node) == "compilepath::input_dist"]:
        started = [wait for wait in waits if wait.all_input_nodes[0] < exchange]
        for wait in started:
            if wait > exchange:
                exchange.prepend(wait)
        exchange.update_arg(len(exchange.args) - 1, started)


def _name(node: fx.Node) -> str | None:
    target: Any = node.target
    return target.name() if hasattr(target, "overloadpacket") else None
