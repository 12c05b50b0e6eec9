"""Keeps an id exchange inside the graph in its place among the collectives."""

from torch import fx


def order_exchanges(graph: fx.Graph) -> None:
    """It communicates, unknown to Inductor, which schedules each rank's graph differently."""
    waits: list[fx.Node] = []
    for node in graph.nodes:
        name = node.target.name() if hasattr(node.target, "overloadpacket") else None
        if name == "compilepath::exchange_ids":
            node.update_arg(len(node.args) - 1, list(waits))
        elif name == "_c10d_functional::wait_tensor":
            waits.append(node)
