"""Small models and batches for the export tests."""

import random
import warnings

import torch
from torch import nn
from torch.utils import _pytree as pytree
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)

from compilepath.export import export
from compilepath.export.outputs import plain_output

KEYS = ("a", "b", "c")
ROWS = 20
# (samples, longest bag): one sample, no ids at all, and more of both than any example has.
AWKWARD = ((1, 3), (1, 0), (2, 1), (4, 0), (37, 7))


class Net(nn.Module):
    """`Net(lambda net, x: ..., part=module)`"""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.run(self, *args)


def jagged(samples, longest=3, keys=KEYS, weighted=False, variable=False, inverse=True):
    rng = random.Random(f"{samples} {longest}")
    counts = [rng.randint(1, samples) if variable else samples for _ in keys]
    lengths = [rng.randint(0, longest) for _ in range(sum(counts))]
    values = torch.tensor([rng.randrange(ROWS) for _ in range(sum(lengths))], dtype=torch.int64)
    extra = {"weights": torch.tensor([rng.random() for _ in values])} if weighted else {}
    if variable:
        extra["stride_per_key_per_rank"] = [[count] for count in counts]
    if variable and inverse:
        rows = [[rng.randrange(count) for _ in range(samples)] for count in counts]
        extra["inverse_indices"] = (list(keys)[::-1], torch.tensor(rows[::-1]))
    return KeyedJaggedTensor(list(keys), values, lengths=torch.tensor(lengths, dtype=torch.int32), **extra)


def bag_config(name, features, dim=4, **options):
    return EmbeddingBagConfig(name=name, num_embeddings=ROWS, embedding_dim=dim, feature_names=[*features], **options)


def bags(keys=KEYS, weighted=False):
    return EmbeddingBagCollection([bag_config(f"t_{key}", [key]) for key in keys], is_weighted=weighted)


def sequences(**options):
    tables = [
        EmbeddingConfig(name=name, num_embeddings=ROWS, embedding_dim=4, feature_names=keys)
        for name, keys in (("first", ["a", "b"]), ("second", ["b", "c"]))
    ]
    return EmbeddingCollection(tables, **options)


def assert_serves(run, exported, model, arguments, cases=AWKWARD, **tolerance):
    for case in cases:
        with torch.no_grad():
            expected = plain_output(model(*arguments(*case)))
        actual = run(*exported.flatten(*arguments(*case)))
        assert pytree.tree_structure(actual) == pytree.tree_structure(expected)
        torch.testing.assert_close(pytree.tree_leaves(actual), pytree.tree_leaves(expected), **tolerance)


def assert_exports(model, arguments, example=(5, 3), cases=AWKWARD, **tolerance):
    """`arguments(samples, longest)` makes a call's arguments."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "compilepath: the program rejects")
        exported = export(model, arguments(*example))
    assert {node.target.namespace for node in exported.program.graph.nodes if hasattr(node.target, "namespace")} == {
        "aten"
    }
    assert_serves(exported.program.module(), exported, model.eval(), arguments, (example, *cases), **tolerance)
    return exported
