"""Seeded tables and batches, trained by calling a set of kernels directly, and by eager torch."""

import random
from itertools import accumulate

import torch
from torch.nn.functional import embedding_bag

from compilepath.embedding.batch import Bags, Call, RawBags
from compilepath.embedding.keys import KeyOrder
from compilepath.embedding.launch.triton import launch
from compilepath.embedding.spec import Feature, Layout, TableSpec
from compilepath.embedding.tables import TableSet
from compilepath.embedding.targets import Target, UpdateArgs, group_targets
from compilepath.kernels.variant import Action

KEYS = ("b", "unread", "a")
ORDER = KeyOrder.of(KEYS, KEYS)
ROWS, RATE, EPSILON = 20, 0.05, 1e-2
UPDATES = (Action.SGD, Action.ADAGRAD, Action.ROWWISE_ADAGRAD, Action.SPARSE_ADAM)


def raw_batch(seed, samples=7, longest=4, *, weighted=False, variable=False, id_type=torch.int64):
    choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    counts = [choose.randint(1, samples) if variable else samples for _ in KEYS]
    lengths = torch.randint(0, longest + 1, (sum(counts),), generator=generator).to(id_type)
    ids = (ROWS * torch.rand(int(lengths.sum()), generator=generator) ** 3).to(id_type)  # low ids are hot
    weights = torch.rand(len(ids), generator=generator) if weighted else None
    inverse = torch.stack([torch.randint(0, count, (samples,), generator=generator) for count in counts])
    return RawBags(ids, lengths, weights, *((torch.tensor(counts)[:, None], inverse) if variable else (None, None)))


class RowWiseAdagrad(torch.optim.Optimizer):
    """TorchRec's rule, for machines without it."""

    def __init__(self, parameters, lr, eps):
        super().__init__(parameters, {"lr": lr, "eps": eps})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for table in group["params"]:
            total = self.state[table].setdefault("sum", torch.zeros(len(table), 1))
            total += table.grad.pow(2).mean(1, keepdim=True)
            table -= group["lr"] * table.grad / (total.sqrt() + group["eps"])


_OPTIMIZERS = {
    Action.SGD: (lambda tables: torch.optim.SGD(tables, RATE), ()),
    Action.ADAGRAD: (lambda tables: torch.optim.Adagrad(tables, RATE, eps=EPSILON), ("sum",)),
    Action.ROWWISE_ADAGRAD: (lambda tables: RowWiseAdagrad(tables, RATE, EPSILON), ("sum",)),
    Action.SPARSE_ADAM: (lambda tables: torch.optim.SparseAdam(tables, RATE, eps=EPSILON), ("exp_avg", "exp_avg_sq")),
}


class Case:
    """Two tables. The first is read by two keys, and one of those keys is also read by the second."""

    def __init__(self, device, action=Action.SGD, dtype=torch.float32, widths=(8, 8), mean=False, kernels=launch):
        self.device, self.action, self.steps, self.kernels = device, action, 0, kernels
        generator = torch.Generator().manual_seed(0)
        start = [torch.randn(ROWS, width, generator=generator).to(dtype) / 2 for width in widths]
        self.weights = [each.to(device, copy=True) for each in start]
        self.eager = [each.to(torch.float32, copy=True).requires_grad_() for each in start]
        make, self.state_names = _OPTIMIZERS[action]
        self.optimizer = make(self.eager)
        self.state = [
            [each.new_zeros(ROWS, 1 if action == Action.ROWWISE_ADAGRAD else each.size(1)) for _ in self.state_names]
            for each in self.weights
        ]
        readers = [("a", 0, mean), ("b", 0, False), ("a", 1, mean)]
        columns = accumulate((widths[table] for _, table, _ in readers), initial=0)
        features = tuple(Feature(key, table, column, mean) for (key, table, mean), column in zip(readers, columns))
        described = tuple(TableSpec(f"table{index}", ROWS, width) for index, width in enumerate(widths))
        self.tables = TableSet(Layout(described, features, weighted=False), self.weights, kernels)

    def check(self, raw, samples, counts=None):
        moved = RawBags._make(
            part if part is None or part is raw.bags_per_key else part.to(self.device) for part in raw
        )
        offsets, extents, valid = self.kernels.check(self.tables, ORDER, moved, samples, counts)
        return Bags(moved.ids, offsets, extents, moved.weights, moved.inverse), valid

    def pool(self, bags, samples):
        out = torch.full((samples, self.tables.dim), torch.nan, device=self.device)
        self.kernels.pool(self.tables, bags, out)
        return out

    def targets(self, count, scale=None, valid=None):
        action, rate = self.action, RATE
        if action == Action.SPARSE_ADAM:
            rate *= (1 - 0.999 ** (self.steps + 1)) ** 0.5 / (1 - 0.9 ** (self.steps + 1))
        targets = [Target(id(weight), action, weight, state) for weight, state in zip(self.weights, self.state)]
        coefficients = torch.tensor([rate, EPSILON, 0.1, 0.001, 1.0] * len(targets), device=self.device)
        return group_targets([self.tables] * count, targets), UpdateArgs(coefficients, scale, valid)

    def merge(self, calls, scale=None, valid=None):
        targets, step = self.targets(len(calls), scale, valid)
        self.kernels.merge(targets, calls, step)

    def squared_norm(self, calls):
        targets, step = self.targets(len(calls))
        return self.kernels.squared_norm(targets, calls, step)[0]

    def eager_pool(self, raw, samples):
        counts = [samples] * len(KEYS) if raw.bags_per_key is None else raw.bags_per_key[:, 0].tolist()
        lengths = raw.lengths.long().split(counts)
        sizes, columns = [int(each.sum()) for each in lengths], []
        for key, table, _, mean in self.tables.layout.features:
            at = KEYS.index(key)
            pooled = embedding_bag(
                raw.ids.long().split(sizes)[at],
                self.eager[table],
                lengths[at].cumsum(0) - lengths[at],
                mode="mean" if mean else "sum",
                sparse=self.action == Action.SPARSE_ADAM,
                per_sample_weights=None if raw.weights is None else raw.weights.split(sizes)[at],
            )
            columns.append(pooled if raw.inverse is None else pooled[raw.inverse[at]])
        return torch.cat(columns, 1)

    def backward(self, raw, samples, close):
        """Compares one lookup and its weights' gradient with eager's. Returns what the update needs."""
        bags, _ = self.check(raw, samples)
        grad = torch.randn(samples, self.tables.dim, generator=torch.Generator().manual_seed(len(raw.ids))) / 4
        call = Call(bags, grad.to(self.device))
        weights = None if raw.weights is None else raw.weights.clone().requires_grad_()
        expected = self.eager_pool(raw._replace(weights=weights), samples)
        expected.backward(grad)
        torch.testing.assert_close(self.pool(bags, samples).cpu(), expected, **close)
        if weights is not None:
            torch.testing.assert_close(self.kernels.weight_gradient(self.tables, call).cpu(), weights.grad, **close)
        return call

    def train(self, raws, samples, close):
        """One step, in which the tables are looked up once for each of `raws`."""
        self.optimizer.zero_grad()
        self.merge([self.backward(raw, samples, close) for raw in raws])
        self.optimizer.step()
        self.steps += 1
        torch.testing.assert_close([each.float() for each in self.contents()], self.eager_contents(), **close)

    def eager_contents(self):
        return [*self.eager, *(self.optimizer.state[table][name] for table in self.eager for name in self.state_names)]

    def memory(self):
        return [*self.weights, *(each for state in self.state for each in state)]

    def contents(self):
        return [each.to("cpu", copy=True) for each in self.memory()]
