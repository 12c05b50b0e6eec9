"""Each assertion passes a valid model and fails one that deserves it; the awkward batches are what they say."""

import copy
import dataclasses

import pytest
import torch
from export_models import Net
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from support import Ranker, bag_tables, batch, in_backward, jagged, loop_step, training_state
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.modules.feature_processor_ import PositionWeightedModule
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.optim import RowWiseAdagrad

from compilepath.testing import (
    assert_export_round_trips,
    assert_matches_eager,
    assert_no_recompiles,
    assert_one_graph,
    assertions,
    awkward_batches,
)

FIXED = ["example", "more samples", "one sample", "empty features", "no ids", "long bags"]


def test_a_sound_model_passes_every_assertion_and_is_left_as_it_was():
    model = in_backward(Ranker(bag_tables(weighted=True)), RowWiseAdagrad)
    optimizer, example = torch.optim.Adam(model.head.parameters()), batch(1, variable=True, weighted=True)
    before = copy.deepcopy(training_state(model, optimizer))
    assert_one_graph(model, example, optimizer)
    assert_no_recompiles(model, example, optimizer)
    assert_matches_eager(model, example, optimizer)
    assert_export_round_trips(model, example)
    torch.testing.assert_close(training_state(model, optimizer), before, rtol=0, atol=0)
    assert model.training and all(parameter.grad is None for parameter in model.parameters())


def test_one_graph_fails_on_a_break_that_only_an_awkward_batch_reaches():
    def run(net, x):
        if len(x) == 1:
            print("alone")
        return x * 2

    assert_one_graph(Net(run), [torch.ones(4)])
    with pytest.raises(AssertionError, match=r'(?s)not trace into one graph.*print\("alone"\).*remedy'):
        assert_one_graph(Net(run), torch.ones(4))


def test_one_graph_fails_on_an_optimizer_that_runs_outside_it():
    model = Net(lambda net, x: net.head(x).sum(), head=nn.Linear(2, 1))
    with pytest.raises(AssertionError, match=r"(?s)step is not one graph.*Adafactor"):
        assert_one_graph(model, [torch.ones(4, 2)], torch.optim.Adafactor(model.parameters()))


def test_no_recompiles_excuses_one_sample_but_not_a_branch_on_the_size():
    model = Net(lambda net, x: x[:, 0] if len(x) == 1 else x.t() if len(x) > 9 else x)
    with pytest.raises(
        AssertionError, match=r"(?s)recompiles on batch 1 \(more samples\)\n.* at \S*test_testing.py.*a size"
    ):
        assert_no_recompiles(model, torch.ones(4, 2))


def test_matches_eager_names_what_differs():
    class Halved(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.factor = 0.5 if torch.compiler.is_compiling() else 1.0
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.factor

    model = Net(lambda net, x: Halved.apply(net.weight * x).sum(), weight=nn.Parameter(torch.ones(())))
    with pytest.raises(AssertionError, match=r"(?s)'weight' differs from eager's.*1 graph"):
        assert_matches_eager(model, [torch.ones(4)])
    with pytest.raises(AssertionError, match=r"the loss on batch 1 differs"):
        assert_matches_eager(model, [torch.ones(4)] * 2)
    assert model.weight == 1


class Attention(nn.Module):
    """The key's bias, and every bias before BatchNorm, has a gradient of rounding alone, which Adam magnifies."""

    def __init__(self):
        super().__init__()
        self.table, self.attention = nn.Embedding(30, 8), nn.MultiheadAttention(8, 2, batch_first=True)
        self.head = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, ids, labels):
        rows = self.table(ids)
        return nn.functional.mse_loss(self.head(self.attention(rows, rows, rows)[0].mean(1))[:, 0], labels)


def histories():
    return [(torch.randint(30, (samples, 5)), torch.randn(samples)) for samples in (16, 23, 19)]


def test_matches_eager_takes_magnified_rounding_for_what_it_is():
    model = Attention()
    assert_matches_eager(model, histories(), torch.optim.Adam(model.parameters(), lr=0.01))


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("name", ["table.weight", "attention.in_proj_bias", "head.3.bias"])
def test_matches_eager_finds_an_update_that_is_three_percent_off(monkeypatch, name, kind):
    def faulty_step(model, optimizers, **options):
        def step(*arguments):
            before = model.get_parameter(name).detach().clone()
            loss = loop_step(model, optimizers, *arguments)
            model.get_parameter(name).data.lerp_(before, 0.03)
            return loss

        return step

    monkeypatch.setattr(assertions, "compile_step", faulty_step)
    monkeypatch.setattr(assertions, "explain", lambda *args, **kwargs: "")
    model, batches = Attention(), histories()
    with pytest.raises(AssertionError, match=f"'{name}' differs"):
        assert_matches_eager(model, batches[:1], kind(model.parameters(), lr=1e-3))
    assert_matches_eager(model, batches[:1], kind(model.parameters(), lr=1e-3), rtol=0, atol=1e-3)


@pytest.mark.filterwarnings("ignore:compilepath. the program rejects")
@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda net, x: x if x.sum() > 0 else -x, r"(?s)does not export.*test_testing.py:\d+.*torch\.where"),
        (lambda net, x: x if len(x) < 9 else -x, r"saved program rejects batch 1 \(more samples\)"),
        (lambda net, x: {"x": x + torch.compiler.is_exporting()}, r"differs from the model on batch 0.*\['x'\]"),
    ],
)
def test_export_round_trips_fails(run, message):
    with pytest.raises(AssertionError, match=message):
        assert_export_round_trips(Net(run), torch.ones(4))


@pytest.mark.parametrize("variable", [False, True])
def test_awkward_batches_of_keyed_features(variable):
    example = batch(2, variable=variable, weighted=True)
    found = {name: each for name, (each,) in awkward_batches(Ranker(bag_tables(weighted=True)), example).items()}
    assert list(found) == FIXED + ["other per-feature batch sizes"] * variable
    assert all(len(each.dense) == len(each.labels) == each.features.stride() for each in found.values())
    assert len(found["one sample"].dense) == 1 and not len(found["no ids"].features.values())
    assert [count > 0 for count in found["empty features"].features.length_per_key()] == [False, True, False]
    assert found["long bags"].features.lengths().max() > 33
    for each in found.values():
        for key in "abc":
            assert set(each.features[key].values().tolist()) <= set(example.features[key].values().tolist())
    if variable:
        assert len({tuple(each.features.stride_per_key()) for each in found.values()}) > 3


def test_awkward_batches_keep_what_the_model_relies_on(caplog):
    def run(net, request):
        f = request.features
        paired = f["b"].values() + f["c"].values()
        return (
            net.tables(f).values().sum() + paired.sum() + (f["a"].values().view(len(request.age)) * request.user).sum()
        )

    lengths = torch.tensor([1, 1, 1, 2, 0, 3, 2, 0, 3])
    features = KeyedJaggedTensor(list("abc"), torch.arange(13), lengths=lengths)
    request = dataclasses.make_dataclass("Request", ["features", "age", "user"])(features, torch.ones(3), torch.ones(1))
    tables = FeatureProcessedEmbeddingBagCollection(
        bag_tables(weighted=True), {key: PositionWeightedModule(4) for key in "abc"}
    )
    found = awkward_batches(Net(run, tables=tables), request)
    assert list(found) == FIXED[:-1] and "long bags is left out" in caplog.text
    assert found["no ids"][0].features.length_per_key() == [5, 0, 0]


@pytest.mark.parametrize("counts", [None, [[1, 1], [3, 1]]])
def test_awkward_batches_of_fbgemm_arguments(counts):
    tables = SplitTableBatchedEmbeddingBagsCodegen([(n, 4, EmbeddingLocation.HOST, ComputeDevice.CPU) for n in (3, 9)])
    ids, offsets = torch.tensor([0, 1, 2, 2, 2, 8, 7, 6]), torch.tensor([0, 2, 5, 5, 6, 6, 8])
    found = awkward_batches(tables, (ids, offsets, torch.rand(8), None, counts))
    assert len(found) == len(FIXED) + bool(counts) and len(found["one sample"][1]) == 3
    assert all(offsets[-1] == len(ids) == len(weights) for ids, offsets, weights, *_ in found.values())
    assert tables.bounds_check_warning == 0


def test_awkward_batches_of_plain_offsets():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.bag = nn.EmbeddingBag(9, 2)

        def forward(self, ids, offsets, labels):
            return nn.functional.cross_entropy(self.bag(ids, offsets), labels)

    found = awkward_batches(Model(), (torch.arange(7), torch.tensor([0, 2, 7]), torch.tensor([0, 0, 1])))
    assert list(found) == FIXED
    assert [each.tolist() for each in found["one sample"]] == [[0, 1], [0], [0]]


def test_an_example_must_be_one_batch():
    with pytest.raises(TypeError, match="one batch"):
        awkward_batches(bag_tables(), [jagged(0)])
