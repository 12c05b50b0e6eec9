"""The export's inputs, its refusals, and what it leaves alone."""

import collections
import copy
import dataclasses
import gc
import json
import subprocess
import sys
import types
import weakref
from typing import NamedTuple

import pytest
import torch
from export_models import KEYS, ROWS, Net, assert_exports, assert_serves, bags, jagged, sequences
from support import in_backward, loop_step
from torch import nn
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor
from torchrec.modules.feature_processor_ import PositionWeightedModule
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import compilepath
from compilepath import InvalidBatchError, export, frontend
from compilepath.errors import ExportError
from compilepath.testing import assert_export_round_trips, assert_one_graph


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = bags(weighted=True)
        self.head = nn.Sequential(nn.Linear(14, 3), nn.BatchNorm1d(3), nn.Dropout(0.5))

    def forward(self, dense, features):
        return self.head(torch.cat([dense, self.tables(features).values()], dim=1))


def arguments(samples, longest=3, **options):
    return torch.linspace(0, 1, samples * 2).view(-1, 2), jagged(samples, longest, **{"weighted": True, **options})


def changed(features, **fields):
    result = copy.deepcopy(features)
    vars(result).update({f"_{name}": value for name, value in fields.items()})
    return result


@pytest.fixture(scope="module")
def fixed():
    model = Scorer().eval()
    return model, export(model, arguments(5))


@pytest.fixture(scope="module")
def variable():
    model = Scorer().eval()
    return model, export(model, arguments(5, variable=True))


def test_export_is_a_snapshot_in_evaluation_mode_and_leaves_the_model_alone():
    frontend.install()
    model, args = Scorer(), arguments(5)
    before, classes = copy.deepcopy(model), [dict(vars(c)) for c in (KeyedJaggedTensor, EmbeddingBagCollection)]
    exported = export(model, args)
    assert all(module.training for module in model.modules())
    assert all(parameter.requires_grad for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert classes == [dict(vars(c)) for c in (KeyedJaggedTensor, EmbeddingBagCollection)]
    assert args[1]._offsets is None and "len" not in globals()
    for tensor in model.state_dict().values():
        tensor.add_(1)
    assert_serves(exported.program.module(), exported, before.eval(), arguments)


def test_the_export_holds_each_table_once_and_lets_the_model_go():
    model = Scorer()
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    table = weakref.ref(model.tables.embedding_bags["t_a"].weight.untyped_storage())
    exported = export(model, arguments(5))
    del model
    gc.collect()
    assert table() is None
    assert sum(tensor.nbytes for tensor in exported.program.state_dict.values()) == size


def test_compiled_models_and_submodules():
    model = Scorer().eval()
    outer = Net(lambda net, *args: net.inner(*args), inner=compilepath.compile(model))
    exported = export(torch.compile(compilepath.compile(outer)), arguments(5))
    assert_serves(exported.program.module(), exported, model, arguments)


def test_a_model_that_was_trained_compiled(without_inductor):
    def run(net, features, ids):
        return (net.tables(features).values().sum(1) + net.rows(ids).sum(1)).square().mean()

    model = in_backward(Net(run, tables=bags(), rows=nn.Embedding(ROWS, 2)), torch.optim.Adagrad)
    compiled, example = compilepath.compile(model), (jagged(5), torch.arange(5))
    loop_step(compiled, torch.optim.SGD(model.rows.parameters(), lr=0.1), *example)
    assert_one_graph(compiled, example)
    assert_export_round_trips(compiled, example)


def test_a_method_or_a_function_can_be_exported():
    model = Scorer().eval()
    for target in (compilepath.compile(model).forward, lambda dense, features: model(dense, features)):
        exported = export(target, arguments(5))
        assert_serves(exported.program.module(), exported, model, arguments)


@pytest.mark.parametrize("kind", ["fixed", "variable", "positions", "sequences"])
def test_the_graph_does_not_grow_with_the_features(kind):
    def size(count):
        keys = [f"f{i}" for i in range(count)]
        model = bags(keys, weighted=kind == "positions")
        if kind == "positions":
            model = FeatureProcessedEmbeddingBagCollection(model, {key: PositionWeightedModule(4) for key in keys})
        if kind == "sequences":
            model, keys = Net(lambda net, f: net.tables(f)["a"].values(), tables=sequences()), [*KEYS, *keys]
        program = export(model, (jagged(3, keys=keys, variable=kind == "variable"),)).program
        return sum(node.op == "call_function" for node in program.graph.nodes), len(program.range_constraints)

    assert size(400) == size(8)


def test_inputs_are_named_and_described(fixed, tmp_path):
    _, exported = fixed
    dense, values, lengths, weights = exported.inputs
    assert exported.program.graph_signature.user_inputs == tuple(entry["name"] for entry in exported.inputs)
    assert (dense["name"], dense["dtype"], dense["shape"][1]) == ("dense", "float32", 2)
    assert lengths == {"name": "features_lengths", "dtype": "int32", "shape": [3, dense["shape"][0]], "keys": [*KEYS]}
    assert values["shape"] == weights["shape"]
    exported.save(tmp_path / "model")
    files = {"inputs.json": ""}
    (tmp_path / "model").rename(tmp_path / "model.pt2")
    torch.export.load(tmp_path / "model.pt2", extra_files=files)
    assert json.loads(files["inputs.json"]) == exported.inputs


def test_a_failed_save_leaves_the_old_file(fixed, tmp_path, monkeypatch):
    def fail(program, path, **options):
        with open(path, "w") as file:
            file.write("half")
        raise OSError("disk full")

    (tmp_path / "model.pt2").write_text("old")
    monkeypatch.setattr(torch.export, "save", fail)
    with pytest.raises(OSError, match="disk full"):
        fixed[1].save(tmp_path / "model.pt2")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("model.pt2", "old")]


@pytest.mark.parametrize("kind", ["fixed", "variable"])
def test_flatten_takes_other_key_orders_types_and_layouts(kind, request):
    model, exported = request.getfixturevalue(kind)
    dense, f = arguments(6, keys=("c", "extra", "a", "b"), variable=kind == "variable")
    expected = model(dense, copy.deepcopy(f))
    other = changed(f, values=f.values().int(), lengths=None, offsets=copy.deepcopy(f).offsets().long())
    flat = exported.flatten(dense.t().contiguous().t(), features=other)
    assert all(tensor.is_contiguous() for tensor in flat)
    torch.testing.assert_close(exported.program.module()(*flat), expected)


def test_a_variable_export_takes_a_fixed_batch(variable):
    model, exported = variable
    assert_serves(exported.program.module(), exported, model, arguments)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, f: (x, changed(f, keys=["a", "b", "z"])), "'c' is missing"),
        (lambda x, f: (x, changed(f, keys=["a", "b", "b"])), "duplicate key: feature 'b'"),
        (lambda x, f: (x, changed(f, values=f.values().float())), "features_values is torch.float32"),
        (lambda x, f: (x, changed(f, weights=None)), "has none"),
        (lambda x, f: (x, changed(f, weights=f.weights()[1:])), "weights"),
        (lambda x, f: (x, changed(f, lengths=f.lengths().long() + 2**32)), "does not fit"),
        (lambda x, f: (x, changed(f, lengths=f.lengths()[1:])), "shared equally"),
        (lambda x, f: (x[1:], f), "features_lengths has size 5 in dimension 1, but dense has 4"),
        (lambda x, f: (x[:, 1:], f), "the model takes 2"),
        (lambda x, f: arguments(5, variable=True), "the exported example had none"),
    ],
)
def test_flatten_names_what_is_wrong(fixed, spoil, message):
    with pytest.raises(InvalidBatchError, match=message):
        fixed[1].flatten(*spoil(*arguments(5)))


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (1, ROWS, "an id is outside its table"),  # would be the next table's first row
        (1, -1, "an id is outside its table"),
        (2, -1, "lengths are negative"),
        (2, 1000, "do not sum"),
        (4, 1000, "bag counts"),
        (5, 5, "inverse_indices"),
        (5, -1, "inverse_indices"),
    ],
)
def test_the_program_rejects_a_bad_batch(variable, position, value, message):
    flat = variable[1].flatten(*arguments(5, variable=True))
    flat[position].view(-1)[0] = value
    with pytest.raises(RuntimeError, match=message):
        variable[1].program.module()(*flat)


def test_sequences_and_position_weights_reject_a_bad_batch():
    exported = export(Net(lambda net, f: net.tables(f)["a"].to_padded_dense(2), tables=sequences()), (jagged(5),))
    with pytest.raises(RuntimeError, match="outside its table"):
        exported.program.module()(*exported.flatten(changed(jagged(5), values=jagged(5).values() + ROWS)))
    model = FeatureProcessedEmbeddingBagCollection(bags(weighted=True), {k: PositionWeightedModule(3) for k in KEYS})
    exported = export(model, (jagged(5),))
    with pytest.raises(RuntimeError, match="longer than"):
        exported.program.module()(*exported.flatten(jagged(5, 9)))


@dataclasses.dataclass(frozen=True)
class Request:
    user: dict
    scale: float


class Scores(NamedTuple):
    score: torch.Tensor
    nothing: None


def test_nested_arguments_keywords_and_constants():
    class Model(nn.Module):
        def forward(self, request, *, pair):
            return {"out": Scores(request.user["age"] * request.scale + pair.score, None)}

    def call(size, scale=2.0):
        return (Request({"age": torch.arange(size) * 1.0}, scale),), {"pair": Scores(torch.ones(size), None)}

    exported = export(Model(), *call(4))
    assert [entry["name"] for entry in exported.inputs] == ["request_user_age", "pair_score"]
    args, kwargs = call(2)
    score, nothing = exported.program.module()(*exported.flatten(*args, **kwargs))["out"]
    assert (score.tolist(), nothing) == ([1, 3], None)
    with pytest.raises(InvalidBatchError, match=r"constant 2\.0"):
        exported.flatten(*call(2, 3.0)[0], **kwargs)


def test_layout_questions_do_not_rule_out_one_sample():
    assert_exports(Net(lambda net, x: x.t().contiguous().view(-1)), lambda n, _: (torch.arange(n * 3.0).view(n, 3),))


def test_a_branch_on_the_batch_size_is_reported_and_enforced():
    with pytest.warns(UserWarning, match=r"rejects batches unless .*size\(0\).*test_export.py"):
        exported = export(Net(lambda net, x: x if x.size(0) == 1 else x - x.mean()), (torch.ones(4),))
    with pytest.raises(InvalidBatchError, match="holds only where"):
        exported.flatten(torch.ones(1))


@torch.library.custom_op("export_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda net, x: twice(x), "export_tests.twice"),
        (lambda net, x: x.view(int(x.size(0)), -1), r"fixes a size of arg0 at 4 .*test_export.py"),
        (lambda net, x: x if x.sum() > 0 else -x, "data-dependent"),
        (lambda net, x: object(), "returns a object"),
    ],
)
def test_what_cannot_be_exported_is_refused(run, message):
    with pytest.raises(ExportError, match=message):
        export(Net(run), (torch.ones(4),))
    assert jagged(2)["a"].lengths().numel() == 2  # the stand-ins are off again


def test_a_write_through_a_view_of_the_batch_is_refused():
    model = Net(lambda net, f: (f["a"].weights().mul_(2), net.tables(f)), tables=bags(weighted=True))
    with pytest.raises(ExportError, match="in place"):
        export(model, (jagged(4, weighted=True),))


def test_fbgemm_tables_export_without_torchrec():
    script = """
import sys
sys.modules["torchrec"] = None
import torch, compilepath
from fbgemm_gpu.split_table_batched_embeddings_ops_training import DenseTableBatchedEmbeddingBagsCodegen
tables = DenseTableBatchedEmbeddingBagsCodegen([(9, 4), (9, 4)], use_cpu=True)
program = compilepath.export(tables, (torch.arange(6), torch.arange(7))).program.module()
args = torch.tensor([1, 8, 2]), torch.tensor([0, 2, 3])
torch.testing.assert_close(program(*args), tables(*args))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


class Plain:
    def __init__(self, **members):
        vars(self).update(members)


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    x: torch.Tensor
    scale: float
    count: int
    names: list


class Named(NamedTuple):
    x: torch.Tensor
    scale: float
    count: int
    names: list


def rows(kind, size, scale=2.0):
    return kind(x=torch.ones(size), scale=scale, count=size, names=[f"user {n}" for n in range(size)])


@pytest.mark.parametrize("kind", [Plain, Slotted, Named, types.SimpleNamespace, dict, collections.OrderedDict])
def test_only_the_constants_that_the_model_reads_must_stay(kind):
    def run(net, given):
        assert isinstance(given, kind)
        return given["x"] * given.get("scale") if isinstance(given, dict) else given.x * given.scale

    exported = export(Net(run), (rows(kind, 4),))
    assert exported.program.module()(*exported.flatten(rows(kind, 3))).tolist() == [2, 2, 2]
    with pytest.raises(InvalidBatchError, match=r"scale was exported as the constant 2\.0"):
        exported.flatten(rows(kind, 3, 3.0))


class Counted(Plain):
    def __len__(self):
        return self.count


@pytest.mark.parametrize(
    ("kind", "read"),
    [
        (Counted, len),
        (Plain, lambda given: vars(given)["count"]),
        (Plain, lambda given: copy.copy(given).count),
        (Plain, lambda given: given.count if type(given) is Plain else 1),
        (Slotted, lambda given: dataclasses.replace(given, scale=1).count),
        (Named, lambda given: given[2]),
        (Named, lambda given: [*given][2]),
        (dict, lambda given: {**given}["count"]),
        (dict, lambda given: list(given.values())[2]),
        (dict, lambda given: given.pop("count")),
        (dict, lambda given: torch.utils._pytree.tree_leaves(given)[2]),
    ],
)
def test_a_constant_that_is_read_indirectly_must_stay(kind, read):
    model = Net(lambda net, given: (given["x"] if kind is dict else given.x) * read(given))
    with pytest.raises(InvalidBatchError, match="count was exported as the constant 4"):
        export(model, (rows(kind, 4),)).flatten(rows(kind, 3))


def test_flatten_refuses_sizes_that_wrap_around():
    top, example = 2**63 - 1, jagged(3, variable=True, inverse=False)
    values, lengths, counts = example.values(), example.lengths(), example.stride_per_key()
    strides = [[count, 0, 0] for count in counts]
    exported = export(
        Net(lambda net, f: f["b"].values()), (KeyedJaggedTensor(KEYS, values, None, lengths, None, None, strides),)
    )
    wrapping = torch.tensor([[top, top, counts[0] + 2], *strides[1:]])
    with pytest.raises(InvalidBatchError, match="batch size"):
        exported.flatten(KeyedJaggedTensor(KEYS[::-1], values, lengths=lengths, stride_per_key_per_rank=wrapping))
    offsets = example.offsets().long().index_put((torch.tensor([1, 2]),), torch.tensor([top, -2]))
    with pytest.raises(InvalidBatchError, match="offsets"):
        exported.flatten(KeyedJaggedTensor(KEYS, values, offsets=offsets, stride_per_key_per_rank=strides))
