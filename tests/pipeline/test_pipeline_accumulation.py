"""TorchRec's `GradientAccumulationWrapper` around our pipeline, against the same wrapper around TorchRec's."""

import contextlib
import warnings

import pytest
import torch
from support import CLOSE, Ranker, batch, graphs_compiled, training_state
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.datasets.utils import Batch
from torchrec.distributed.train_pipeline import (
    GradientAccumulationConfig,
    GradientAccumulationWrapper,
    TrainPipelineSparseDist,
)
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper

import compilepath

CPU = torch.device("cpu")


class Model(Ranker):
    def forward(self, batch):
        scores = self.head(torch.cat([batch.dense_features, self.pooled(batch.sparse_features)], dim=1))[:, 0]
        return (scores - batch.labels).pow(2).mean(), scores.detach()


def every_kind(model):
    """A table in the backward pass, a table by row, and a table and a layer with dense gradients."""
    (_, in_backward), by_row, *dense = model.named_parameters()
    _apply_optimizer_in_backward(torch.optim.SGD, [in_backward], {"lr": 0.1})
    return CombinedOptimizer(
        [
            KeyedOptimizerWrapper(dict([by_row]), lambda each: torch.optim.Adagrad(each, 0.1, eps=1e-3)),
            KeyedOptimizerWrapper(dict(dense), lambda each: torch.optim.Adam(each, 0.01, eps=1e-3)),
        ]
    )


def with_step_hook(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.5)
    optimizer.register_step_post_hook(lambda *_: None)
    return optimizer


class Twins:
    def __init__(self, optimize):
        self.sides, self.wrappers, self._seed = [], [], 0
        for kind in (compilepath.CompiledAutogradPipeline, TrainPipelineSparseDist):
            torch.manual_seed(0)
            model = Model()
            optimizer, config = optimize(model), GradientAccumulationConfig(num_steps=3, num_warmup_steps=2)
            self.sides.append((model, optimizer))
            self.wrappers.append(GradientAccumulationWrapper(kind(model, optimizer, CPU), optimizer, model, config))

    def run(self, count, ends="with StopIteration"):
        seeds, outputs = range(self._seed, self._seed + count), []
        self._seed += count
        for wrapper in self.wrappers:
            loader = (Batch(*batch(seed)) for seed in seeds)
            outputs.append([wrapper.progress(loader, ends == "marked" and seed == seeds[-1]) for seed in seeds])
            if ends == "with StopIteration":
                with pytest.raises(StopIteration):
                    wrapper.progress(loader)
        torch.testing.assert_close(*outputs, **CLOSE)
        torch.testing.assert_close(*(training_state(*side) for side in self.sides), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("optimize", [every_kind, with_step_hook], ids=["in the graph", "slow route"])
def test_windows_close_where_stocks_do(optimize):
    twins, fast = Twins(optimize), optimize is every_kind
    with contextlib.nullcontext() if fast else pytest.warns(compilepath.SlowPathWarning):
        if fast:
            warnings.simplefilter("error", compilepath.SlowPathWarning)
        twins.run(2)  # a partial window, before the optimizers have any state
        twins.run(6)  # the wrapper's count goes on, so this epoch's first window is short
        twins.run(3, ends="marked")
        twins.run(3, ends="open")
        for wrapper in twins.wrappers:
            wrapper.reset()  # which drops the open window
        twins.run(4, ends="open")
        for model, _ in twins.sides:
            model.head.weight.grad.mul_(0.5)
        torch.testing.assert_close(*([p.grad for p in model.parameters()] for model, _ in twins.sides), **CLOSE)
        twins.run(3, ends="open")
        for model, _ in twins.sides:
            model.eval()
        twins.run(1)  # the wrapper counts this batch too, and steps at the end
        for model, _ in twins.sides:
            model.train()
        twins.run(2, ends="open")
        for _, optimizer in twins.sides:
            optimizer.zero_grad(set_to_none=False)
        twins.run(2)
    if fast:
        assert graphs_compiled() == 3
        twins.run(1, ends="open")
        (ours, _), _ = twins.sides
        with pytest.raises(RuntimeError, match="inside an accumulation window"):
            twins.wrappers[0].attach(Model())
        ours.head.weight.grad = ours.head.weight.grad * 2
        with pytest.raises(RuntimeError, match="a gradient was replaced"):
            twins.run(1)
        twins.wrappers[0].reset()
        twins.wrappers[0].progress(iter([Batch(*batch(0))]))
        ours.tables.embedding_bags["table1"].weight.grad.data.mul_(2)
        with pytest.raises(RuntimeError, match="a table's was changed"):
            twins.wrappers[0].progress(iter([Batch(*batch(1))]))
