"""The parts that a model is drawn from. A batch is a dict; each table module makes its own entry of it."""

import torch
from support import KEYS, ROWS, bag_tables, jagged
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torchrec import EmbeddingCollection, EmbeddingConfig, PoolingType

HIDDEN = 12
WIDTHS = (1, 3, 8, 17, 32)


def _ids(size, id_type):
    return (ROWS * torch.rand(size) ** 2).to(id_type)


class OneHot(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.width, self.use = choose.choice(WIDTHS), choose.choice(["once", "twice", "history", "tied", "subscript"])
        options = choose.choice([{}, {}, {"padding_idx": 0}, {"sparse": self.use not in ("tied", "subscript")}])
        self.table, self.id_type = nn.Embedding(ROWS, self.width, **options), choose.choice([torch.int32, torch.int64])

    def draw(self, choose, samples):
        return _ids((samples, choose.choice([1, 2, 5])) if self.use == "history" else samples, self.id_type)

    def forward(self, ids):
        rows = self.table.weight[ids] if self.use == "subscript" else self.table(ids)
        if self.use == "history":
            return rows.mean(1) + rows[:, -1]
        if self.use == "twice":
            return rows * self.table((ids + 1) % ROWS)
        return rows + self.table.weight.mean(0) if self.use == "tied" else rows


class Bags(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.width, mode = choose.choice(WIDTHS), choose.choice(["sum", "sum", "mean", "max"])
        self.weighted = mode == "sum" and choose.random() < 0.5
        options = choose.choice([{}, {"padding_idx": 1}, {"include_last_offset": True}, {"sparse": mode != "max"}])
        self.table = nn.EmbeddingBag(ROWS, self.width, mode=mode, **options)

    def draw(self, choose, samples):
        lengths = torch.randint(choose.choice([1, 2, 5, 5]), (samples,))
        offsets, total = F.pad(lengths.cumsum(0), (1, 0)), int(lengths.sum())
        weights = torch.rand(total) if self.weighted else None
        return _ids(total, torch.int64), offsets if self.table.include_last_offset else offsets[:-1].clone(), weights

    def forward(self, bags):
        return self.table(*bags)


class Collection(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.weighted, self.variable = choose.random() < 0.3, choose.random() < 0.4
        pooling = PoolingType.SUM if self.weighted else choose.choice([PoolingType.SUM, PoolingType.MEAN])
        keys = choose.choice([(("a",), ("b",), ("c",)), (("a", "b"), ("c",))])
        self.table = bag_tables([choose.choice(WIDTHS) for _ in keys], self.weighted, pooling, keys)
        self.width = sum(self.table._lengths_per_embedding)

    def draw(self, choose, samples):
        options = {"weighted": self.weighted, "variable": self.variable, "longest": choose.choice([0, 1, 4, 4])}
        return jagged(choose.randrange(2**30), samples, keys=choose.sample(KEYS, 3), **options)

    def forward(self, features):
        return self.table(features).values()


class Sequences(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.width = choose.choice(WIDTHS)
        self.table = EmbeddingCollection([EmbeddingConfig(ROWS, self.width, "rows", feature_names=["a", "b"])])

    def draw(self, choose, samples):
        return jagged(choose.randrange(2**30), samples, longest=choose.choice([0, 1, 5, 5]))

    def forward(self, features):
        found = self.table(features)
        history, target = found["a"].to_padded_dense(3), found["b"].to_padded_dense(1)
        return ((history * target).sum(2, keepdim=True).softmax(1) * history).sum(1)


class Applied(nn.Module):
    """`apply(self, x)`, with a linear layer, a float and a counter at hand."""

    def __init__(self, apply):
        super().__init__()
        self.function, self.linear, self.level, self.calls = apply, nn.Linear(HIDDEN, HIDDEN), 0.8, 0

    def forward(self, x):
        return self.function(self, x)


def _warm_up(layer, x):
    layer.calls += 1
    return x * min(1, layer.calls / 4)


def _pairs(layer, x):
    vectors = x.view(-1, 4, 3)
    first, second = torch.triu_indices(4, 4, 1)
    return torch.cat([torch.bmm(vectors, vectors.mT)[:, first, second], x[:, 6:]], 1)


def _broken(layer, x):
    return layer.linear(x) if x.sum() > 0 else x


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        tokens = x.unflatten(1, (3, 4))
        return self.attention(tokens, tokens, tokens, need_weights=False)[0].flatten(1)


_APPLIED = {
    "cross": lambda layer, x: x * layer.linear(x).tanh() + x,
    "residual in place": lambda layer, x: layer.linear(x).relu_().clone().add_(x),
    "reused": lambda layer, x: layer.linear(layer.linear(x).relu()),
    "checkpoint": lambda layer, x: checkpoint(lambda h: layer.linear(h).tanh(), x, use_reentrant=False),
    "clamp": lambda layer, x: x.clamp(max=layer.level),
    "scale": lambda layer, x: x / layer.level + layer.level,
    "power": lambda layer, x: (x.abs() + 0.5) ** layer.level,
    "leaky": lambda layer, x: F.leaky_relu(x, layer.level) * layer.level,
    "fill": lambda layer, x: x.masked_fill(x > layer.level, layer.level),
    "warm up": _warm_up,
    "pairs": _pairs,
    "graph break": _broken,
    "centre": lambda layer, x: x - x.mean(0),
    "spread": lambda layer, x: x / (x.var(0, correction=0) + 1),
    "largest": lambda layer, x: x - x.amax(0) / 2,
    "running sum": lambda layer, x: x + x.cumsum(0) / (len(x) + 1),
    "roll": lambda layer, x: x + x.roll(1, 0) - x.flip(0) / 2,
    "shift": lambda layer, x: x + F.pad(x, (0, 0, 1, 0))[:-1],
    "first": lambda layer, x: x + x[:1].sum(0),
    "top": lambda layer, x: x * x.topk(3).values.sum(1, keepdim=True).sigmoid(),
    "sort": lambda layer, x: x.gather(1, layer.linear(x).argsort(1)),
    "squeeze": lambda layer, x: x * x[:, :1].squeeze().dim(),
    "view": lambda layer, x: x.view(x.size(0), 3, 4).transpose(1, 2).reshape(x.size(0), HIDDEN),
    "normalise": lambda layer, x: F.normalize(x + 0.1),
}
LAYERS = {
    "perceptron": lambda: nn.Sequential(nn.Linear(HIDDEN, 33), nn.ReLU(), nn.Linear(33, HIDDEN), nn.ReLU()),
    "linear": lambda: nn.Linear(HIDDEN, HIDDEN, bias=False),
    "batch norm": lambda: nn.BatchNorm1d(HIDDEN, eps=1e-2),
    "cumulative batch norm": lambda: nn.BatchNorm1d(HIDDEN, eps=1e-2, momentum=None),
    "layer norm": lambda: nn.LayerNorm(HIDDEN),
    "group norm": lambda: nn.GroupNorm(2, HIDDEN),
    "dropout": lambda: nn.Dropout(0.3),
    "prelu": lambda: nn.PReLU(),
    "gelu": nn.GELU,
    "attention": Attention,
    **{name: lambda apply=apply: Applied(apply) for name, apply in _APPLIED.items()},
}

# Each takes the hidden rows, a class and a probability for each. Those with a class raise for a bad one.
LOSSES = {
    "squares": lambda x, classes, labels: F.mse_loss(x[:, 0], labels),
    "logits": lambda x, classes, labels: F.binary_cross_entropy_with_logits(x.sum(1, keepdim=True).squeeze(1), labels),
    "probabilities": lambda x, classes, labels: F.binary_cross_entropy(x.mean(1).tanh().sigmoid(), labels),
    "classes": lambda x, classes, labels: F.cross_entropy(x, classes, ignore_index=2, label_smoothing=0.1),
    "summed classes": lambda x, classes, labels: F.nll_loss(x.log_softmax(1), classes, reduction="sum") / (len(x) + 1),
    "gathered": lambda x, classes, labels: x.gather(1, classes[:, None]).sigmoid().mean(),
    "subscripted": lambda x, classes, labels: x[torch.arange(len(x)), classes].tanh().mean(),
    "one hot": lambda x, classes, labels: (x - F.one_hot(classes, HIDDEN)).square().mean(),
    "pairwise": lambda x, classes, labels: -F.logsigmoid(x[1:, 0] - x[:-1, 1]).mean(),
    "masked": lambda x, classes, labels: x[labels > 0.5].square().sum() / (len(x) + 1),
    "in batch": lambda x, classes, labels: -(x[:256] @ x[:256].tanh().T).log_softmax(1).diagonal().mean(),
}


class Model(nn.Module):
    def __init__(self, choose):
        super().__init__()
        kinds = choose.choices([OneHot, Bags, Collection, Sequences], [3, 3, 3, 1], k=choose.choice([1, 1, 2]))
        self.tables = nn.ModuleList(kind(choose) for kind in kinds)
        self.entry = nn.Linear(3 + sum(each.width for each in self.tables), HIDDEN)
        names = choose.sample(list(LAYERS), choose.randint(1, 3)) + ["batch norm"] * (choose.random() < 0.2)
        self.layers, self.loss = nn.Sequential(*(LAYERS[name]() for name in names)), choose.choice(list(LOSSES))
        self.description = f"{[(type(each).__name__, *_options(each)) for each in self.tables]}, {names}, {self.loss}"

    def draw(self, choose, samples):
        return {
            "features": [each.draw(choose, samples) for each in self.tables],
            "dense": torch.randn(samples, 3),
            "classes": torch.randint(HIDDEN, (samples,)),
            "labels": torch.rand(samples),
        }

    def forward(self, batch):
        found = [table(features) for table, features in zip(self.tables, batch["features"])]
        x = self.layers(self.entry(torch.cat([batch["dense"], *found], 1)))
        return LOSSES[self.loss](x, batch["classes"], batch["labels"]), x[:, :1].squeeze().detach()


def _options(module):
    own = [f"{name}={value}" for name, value in vars(module).items() if name[0] != "_" and name != "training"]
    return [*own, module.table.extra_repr()]
