"""What every rank runs. test_sharded.py lists the cases."""

import torch
from harness import REPLICATED, ROW_WISE, Pair, Ranker, Spec, batch, columns, on, steps
from support import graphs_compiled
from torchrec.optim import RowWiseAdagrad

FOLDER = None  # shared by the ranks
ROW_ADAGRAD = (RowWiseAdagrad, {"lr": 0.1, "eps": 1e-3})


def mixed_specs():
    return {
        "replica": Spec("ad", REPLICATED, 4),
        "rows": Spec("b", ROW_WISE, 8, mean=True, optimizer=ROW_ADAGRAD),
        "first": Spec("ab", on(0), 12, optimizer=ROW_ADAGRAD),
        "split": Spec("c", columns(1, 0, 1), 24),
        "summed": Spec("c", ROW_WISE, 4, rows=41),
        "second": Spec("d", on(1), 8, mean=True),
    }


def mixed(route, **options):
    specs = mixed_specs()
    return Pair(lambda: Ranker(specs), {"tables": specs}, route, **options)


def one_graph_serves_every_placement_and_batch():
    pair, before = mixed("step"), graphs_compiled()
    pair.train([*steps(), *steps(variable=True), *steps(1, keys=list("xdcab")), *steps(1, longest=0)])
    pair.train([lambda rank: batch(7, rank, variable=bool(rank)), lambda rank: batch(8, rank, id_type=torch.int32)])
    assert graphs_compiled() == before + 1
    pair.train(
        [lambda rank: batch(9, rank, samples=5 * rank), lambda rank: batch(9, rank, samples=1 + rank), *steps(1)]
    )
