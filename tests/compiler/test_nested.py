"""Ids in nested tensors of the jagged layout."""

import pytest
import torch
from support import Pair, graphs_compiled, slow_warnings
from torch import nn

import compilepath

ROWS = 20


class Net(nn.Module):
    def __init__(self, embed):
        super().__init__()
        self.embed, self.table, self.bags = embed, nn.Embedding(ROWS, 4), nn.EmbeddingBag(ROWS, 4, mode="sum")
        self.layers, self.head = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU()), nn.Linear(4, 1)

    def forward(self, ids, weights, labels):
        return (self.head(self.embed(self, ids, weights))[:, 0] - labels).square().mean()


def batch(samples, knows_longest=False):
    def make():
        random = torch.Generator().manual_seed(samples)
        lengths = torch.randint(samples // 2, (samples,), generator=random)
        offsets, total = nn.functional.pad(lengths.cumsum(0), (1, 0)), int(lengths.sum())
        parts = torch.randint(ROWS, (total,), generator=random), torch.rand(total, generator=random)
        longest = int(lengths.max()) if knows_longest else None
        ids, weights = (torch.nested.nested_tensor_from_jagged(each, offsets, max_seqlen=longest) for each in parts)
        return ids, weights, torch.randn(samples, generator=random)

    return make


def made_inside(net, ids, weights):
    return net.table(torch.nested.nested_tensor_from_jagged(ids.values() // 2, ids.offsets())).values().mean(0, True)


FORMS = {
    "bags": lambda net, ids, weights: net.bags(ids) + net.bags(ids, per_sample_weights=weights),
    "weighted sum": lambda net, ids, weights: (net.table(ids) * weights.unsqueeze(-1)).to_padded_tensor(0.0).sum(1),
    "layers, padded to the longest": lambda net, ids, weights: net.layers(net.table(ids)).to_padded_tensor(1.0).mean(1),
    "padded": lambda net, ids, weights: net.table(ids).to_padded_tensor(0.5, (ids.size(0), 6, 4)).tanh().sum(1),
    "values": lambda net, ids, weights: net.table(ids).values().mean(0, keepdim=True),
    "made inside": made_inside,
}


@pytest.mark.parametrize(("form", "route"), [*((form, "step") for form in FORMS), ("weighted sum", "wrapper")])
def test_one_graph_trains_the_tables_by_row(form, route, request, monkeypatch):
    if form not in ("bags", "weighted sum"):
        request.getfixturevalue("without_inductor")
    monkeypatch.delattr(compilepath.optim.rows, "dense_gradients")
    pair = Pair(lambda: Net(FORMS[form]), route=route)
    assert not slow_warnings(lambda: pair.train([batch(size, "longest" in form) for size in (9, 12, 7)]))
    assert graphs_compiled() == 1


def test_a_bad_id_trains_nothing(without_inductor):
    pair, bad = Pair(lambda: Net(FORMS["weighted sum"])).train([batch(9)]), batch(12)()
    bad[0].values()[0] = ROWS
    with pytest.raises(compilepath.InvalidBatchError, match=f"has id {ROWS}"):
        pair.step(*bad)
    pair.check()


@pytest.mark.parametrize("route", ["step", "wrapper"])
def test_another_use_runs_as_written_and_says_so(route):
    pair = Pair(lambda: Net(lambda net, ids, weights: net.table(ids).cos().values().mean(0, True)), route=route)
    messages = slow_warnings(lambda: pair.train([batch(9), batch(12)]))
    assert messages and all("nested" in each for each in messages)
