"""Small models, seeded batches and comparisons with eager."""

import random
import warnings
from typing import NamedTuple

import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

import compilepath
from compilepath._compat.compiler import graphs_compiled
from compilepath.compiler.routes import Route
from compilepath.compiler.settings import Settings
from compilepath.step import Recipe, Step, listed

__all__ = ["graphs_compiled"]

ROWS = 40
KEYS = ["a", "b", "c"]
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


class Batch(NamedTuple):
    dense: torch.Tensor
    features: KeyedJaggedTensor
    labels: torch.Tensor


def bag_tables(widths=(8, 8, 8), weighted=False, pooling=PoolingType.SUM, keys=(("a",), ("b",), ("c",))):
    configs = [
        EmbeddingBagConfig(ROWS, width, f"table{index}", feature_names=list(names), pooling=pooling)
        for index, (width, names) in enumerate(zip(widths, keys))
    ]
    return EmbeddingBagCollection(configs, is_weighted=weighted)


class Ranker(nn.Module):
    def __init__(self, tables=None, head=None):
        super().__init__()
        self.tables = bag_tables() if tables is None else tables
        self.head = head or nn.Linear(3 + sum(self.tables._lengths_per_embedding), 1)

    def pooled(self, features):
        return self.tables(features).values()

    def forward(self, batch):
        scores = self.head(torch.cat([batch.dense, self.pooled(batch.features)], dim=1))[:, 0]
        return (scores - batch.labels).pow(2).mean(), scores


def jagged(seed, samples=6, *, keys=KEYS, variable=False, weighted=False, longest=4, rows=ROWS, id_type=torch.int64):
    choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    counts = [choose.randint(1, max(samples, 1)) if variable else samples for _ in keys]
    lengths = torch.randint(0, longest + 1, (sum(counts),), generator=generator, dtype=torch.int32)
    total = int(lengths.sum())
    ids = (rows * torch.rand(total, generator=generator) ** 2).to(id_type)  # low ids repeat
    inverse = torch.stack([torch.randint(0, max(count, 1), (samples,), generator=generator) for count in counts])
    return KeyedJaggedTensor(
        list(keys),
        ids,
        weights=torch.rand(total, generator=generator) if weighted else None,
        lengths=lengths,
        stride_per_key_per_rank=[[count] for count in counts] if variable else None,
        inverse_indices=(list(keys), inverse) if variable else None,
    )


def batch(seed, samples=None, **options):
    samples = 4 + seed % 5 if samples is None else samples
    generator = torch.Generator().manual_seed(seed)
    dense, labels = torch.randn(samples, 3, generator=generator), torch.randn(samples, generator=generator)
    return Batch(dense, jagged(seed, samples, **options), labels)


def in_backward(model, kind=torch.optim.SGD, **options):
    _apply_optimizer_in_backward(kind, model.tables.parameters(), {"lr": 0.1, **options})
    return model


def plain_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def loop_step(model, optimizer, *arguments):
    optimizers = optimizer if isinstance(optimizer, list) else [optimizer]
    for each in optimizers:
        each.zero_grad()
    output = model(*arguments)
    (output if isinstance(output, torch.Tensor) else output[0]).backward()
    for each in optimizers:
        each.step()
    return output


def training_state(model, optimizer):
    optimizers = list(optimizer) if isinstance(optimizer, list) else [optimizer]
    optimizers += [each for p in model.parameters() for each in getattr(p, "_in_backward_optimizers", ())]
    return model.state_dict(), [each.state_dict()["state"] for each in optimizers]


class Pair:
    """A compiled model and an eager twin that must stay equal."""

    def __init__(self, build=Ranker, optimize=plain_sgd, route="step", close=CLOSE, **options):
        self.models, self.close = [], close
        for _ in range(2):
            torch.manual_seed(0)
            self.models.append(build())
        self.model, self.reference = self.models
        self.optimizers = [optimize(model) for model in self.models]
        self.optimizer, self.reference_optimizer = self.optimizers
        if route == "step":
            self.step = compilepath.compile_step(self.model, self.optimizer, **options)
        elif route == "pipeline":  # its step, which unlike the pipeline takes any arguments and output
            recipe = Recipe(
                self.model, listed(self.optimizer), None, None, Settings.parse("auto", None, None), [Route.TWO_GRAPHS]
            )
            self.step = Step(recipe, 1, None)
        else:
            compile_ = {"wrapper": compilepath.compile, "backend": backend_compile}[route]
            self.compiled = compile_(self.model, **options)
            self.step = lambda *arguments: loop_step(self.compiled, self.optimizer, *arguments)

    def train(self, batches):
        """Each batch is a function's result or arguments; a function gives each side its own copy."""
        for number, each in enumerate(batches):
            torch.manual_seed(number)
            output = self.step(*_arguments(each))
            torch.manual_seed(number)
            expected = loop_step(self.reference, self.reference_optimizer, *_arguments(each))
            torch.testing.assert_close(output, expected, **self.close)
        self.check()
        return self

    def check(self):
        ours, eager = (training_state(*side) for side in zip(self.models, self.optimizers))
        torch.testing.assert_close(ours, eager, **self.close)


def _arguments(each):
    each = each() if callable(each) else each
    return each if type(each) is tuple else (each,)


def backend_compile(model, **options):
    return torch.compile(model, backend="compilepath", **options)


def batches(count=4, first=0, **options):
    return [lambda seed=seed: batch(seed, **options) for seed in range(first, first + count)]


def one_table_in_backward():
    model = Ranker()
    _apply_optimizer_in_backward(torch.optim.SGD, [next(model.tables.parameters())], {"lr": 0.1})
    return model


def by_row_and_dense(model):
    _, by_row, *dense = model.parameters()
    return [torch.optim.Adagrad([by_row], lr=0.1, eps=1e-3), torch.optim.Adam(dense, lr=0.01, eps=1e-3)]


def eager_window_step(pair, number, steps, max_norm):
    loss, _ = pair.reference(batch(number))
    (loss / steps).backward()
    if number % steps == steps - 1:
        if max_norm:
            nn.utils.clip_grad_norm_(pair.reference.parameters(), max_norm)
        for optimizer in pair.reference_optimizer:
            optimizer.step()
            optimizer.zero_grad()
    return loss


def slow_warnings(train):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train()
    return [str(each.message) for each in caught if each.category is compilepath.SlowPathWarning]
