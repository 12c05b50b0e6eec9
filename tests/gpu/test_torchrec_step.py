"""TorchRec models on the Triton kernels."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols
from twins import CLOSE, Twins

import compilepath
from compilepath._compat import compiler

pytest.importorskip("torchrec")

import support
import torchrec
from torchrec.optim import RowWiseAdagrad


class Batch(support.Batch):
    def to(self, device):
        return self._make(each.to(device) for each in self)


def batch(seed, samples=6, **options):
    return Batch(*support.batch(seed, samples, **options))


def ranker(device, weighted=False):
    model = support.Ranker(support.bag_tables((8, 4, 8), weighted, keys=(("a", "b"), ("b",), ("c",)))).to(device)
    return support.in_backward(model, RowWiseAdagrad, eps=1e-3)


def adam(model):
    return [torch.optim.Adam(model.head.parameters(), lr=0.01)]


@pytest.fixture
def traced(graphs, monkeypatch):
    """Each step's whole graph, as Inductor would lower it."""
    seen, run = [], compiler.run_inductor

    def note(graph):
        seen.append([(node.target, node.meta.get("val")) for node in graph.nodes])

    monkeypatch.setattr(compiler, "run_inductor", lambda *args: run(*args[:3], [*args[3], note]))
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield seen


@pytest.mark.filterwarnings("error::compilepath.errors.SlowPathWarning")
@pytest.mark.parametrize("variable", [False, True], ids=["fixed", "variable"])
def test_step_has_no_host_reads_and_replays(device, graphs, traced, variable):
    kind = {"variable": variable, "weighted": variable}
    twins = Twins(device, lambda device: ranker(device, variable), adam, mode="reduce-overhead")
    twins.train(batch(seed, **kind) for seed in range(4))
    twins.train((batch(4 + longest, longest=longest, **kind) for longest in (9, 0, 2)), steady=True)
    bad = batch(9, **kind)
    bad.features.values()[-1] = support.ROWS
    twins.refuse(bad, f"step 8: feature 'c' has id {support.ROWS}")
    assert graphs == {"recorded": 1, "replayed": 4}
    if variable:
        bad = batch(9, **kind)
        bad.features._weights = bad.features.weights()[:-1]
        twins.refuse(bad, "step 9: .*the weights have shape")
    twins.train([batch(10, keys=["c", "a", "b"], **kind), batch(11, **kind)])  # the recording has the other order
    twins.check()

    (nodes,) = traced
    assert {"compilepath.check_bags.default", "compilepath.pool.default"} <= {str(target) for target, _ in nodes}
    reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert not [target for target, _ in nodes if reads & set(getattr(target, "tags", ()))]
    values = [value for _, value in nodes if isinstance(value, torch.Tensor | torch.SymInt)]
    assert not free_unbacked_symbols(values) and len(free_symbols(values)) <= 5


class Sequences(nn.Module):
    def __init__(self, read):
        super().__init__()
        config = torchrec.EmbeddingConfig(support.ROWS, 4, "table", feature_names=["a", "b"])
        self.tables, self.head, self.read = torchrec.EmbeddingCollection([config]), nn.Linear(4, 1), read

    def forward(self, batch):
        rows = self.tables(batch.features)
        scores = self.head(self.read(rows["a"]) + self.read(rows["b"]))[:, 0]
        return (scores - batch.labels).pow(2).mean(), scores


@pytest.mark.parametrize(
    "read",
    [lambda rows: rows.to_padded_dense(3).sum(1), lambda rows: rows.values().sum(0, True)],
    ids=["padded", "jagged"],
)
def test_a_bad_sequence_reaches_no_table(device, graphs, read):
    twins = Twins(device, lambda device: Sequences(read).to(device))
    twins.train([batch(0)])
    bad = batch(1)
    bad.features.values()[0] = 2**40
    twins.refuse(bad, f"step 2: feature 'a' has id {2**40}")
    twins.train([batch(2)])
    twins.check()


def test_the_wrapper_refuses_a_bad_batch_at_once(device):
    twins = Twins(device, ranker, adam)
    model = compilepath.compile(twins.models[0], kernels="triton")
    bad = batch(0)
    bad.features.values()[0] = -1
    for seed in range(3):
        support.loop_step(model, twins.optimizers[0], batch(seed).to(device))
        twins.train_twin(batch(seed))
        with pytest.raises(compilepath.InvalidBatchError, match="'a' has id -1"):
            model(bad.to(device))
    torch.testing.assert_close(twins.state(0), twins.state(1), **CLOSE)
