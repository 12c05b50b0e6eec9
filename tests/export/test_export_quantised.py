"""`export(tables=...)` stores FBGEMM's codes, serves what they stand for, and says what that cost."""

import copy
import warnings

import pytest
import torch
from export_models import ROWS, Net, assert_serves, jagged
from fbgemm_models import inputs, split_tables
from quantised_models import float_bags, float_sequences, quantised
from test_export_package import packaged_code, serve, spoiled
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from compilepath import export
from compilepath.embedding.quantised import decode, encode
from compilepath.errors import ExportError
from compilepath.export import conversion
from compilepath.export.replica import replicate
from compilepath.kernels.storage import Storage

STOCK = {"int8": torch.qint8, "int4": torch.quint4x2, "fp16": torch.float16}


def keyed(samples, longest):
    return (jagged(samples, longest),)


@torch.no_grad()
def as_stored(model, tables):
    """A float model whose tables hold what the codes stand for."""
    twin = copy.deepcopy(model).eval()
    for weight in {module.weight for module in twin.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)}:
        storage = Storage.unpadded(conversion.stored_type(tables), weight.size(1))
        weight.copy_(decode(encode(weight, storage), storage, weight.size(1)))
    return twin


@pytest.mark.parametrize(("stored_type", "bits"), [(torch.uint8, 8), (torch.uint4, 4), (torch.uint2, 2)], ids=str)
def test_the_codes_are_those_of_fbgemm(stored_type, bits):
    values = torch.randn(300, 16) * torch.logspace(-9, 3, 300)[:, None]
    values[0], values[1] = 0, 0.3
    theirs = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(values, bits)
    assert torch.equal(encode(values, Storage.unpadded(stored_type, 16)), theirs.roll(4, 1))


@pytest.mark.parametrize(
    ("build", "tables"), [(float_bags, "int8"), (float_bags, "int4"), (float_bags, "fp16"), (float_sequences, "int4")]
)
def test_a_collection_serves_what_torchrec_quantises_it_to(monkeypatch, build, tables):
    monkeypatch.setattr(conversion, "_CHUNK", 50)
    model = build()
    before, exported = copy.deepcopy(model.state_dict()), export(model, keyed(5, 3), tables=tables)
    stock = quantised(copy.deepcopy(model), dict.fromkeys("xyz", STOCK[tables]))
    # TorchRec moves the table with a mean to the end of the output, and an export must not.
    assert_serves(
        exported.program.module(), exported, stock if build is float_sequences else as_stored(model, tables), keyed
    )
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    for report, weight, stored in zip(
        exported.tables, model.parameters(), as_stored(model, tables).parameters(), strict=True
    ):
        assert (report["dtype"], report["bytes_in_model"]) == (tables, weight.nbytes)
        assert report["max_error"] == (weight - stored).abs().max().item()
    assert [each["name"] for each in exported.tables] == ["tables.x", "tables.y", "tables.z"]
    held = [*exported.program.state_dict.values(), *exported.program.constants.values()]
    assert sum(each.nbytes for each in held if each.dtype != torch.int64) == sum(t["bytes"] for t in exported.tables)


def plain_model():
    def run(net, ids, offsets, weights, pairs):
        pooled = [net.sums(ids, offsets, weights), net.means(ids, offsets), net.largest(pairs), net.padded(pairs)]
        return torch.cat(pooled, 1), net.rows(pairs), net.rows(ids), net.limited(pairs[:, 0])

    model = Net(
        run,
        sums=nn.EmbeddingBag(ROWS, 19, mode="sum"),
        means=nn.EmbeddingBag(ROWS, 5),
        largest=nn.EmbeddingBag(ROWS, 4, mode="max", padding_idx=3),
        padded=nn.EmbeddingBag(ROWS, 4, padding_idx=-2),
        rows=nn.Embedding(ROWS, 5, padding_idx=0),
        limited=nn.Embedding(ROWS, 6, max_norm=1.0),
    )
    model.means.weight = model.rows.weight
    return model


def plain_batch(samples, longest):
    features = jagged(samples, longest, keys="a", weighted=True)
    pairs = torch.randint(ROWS, (samples, 2), generator=torch.Generator().manual_seed(samples))
    return features.values(), features.offsets()[:-1].long(), features.weights(), pairs


@pytest.mark.parametrize("tables", ["int8", "fp16"])
def test_plain_tables(tables):
    model = plain_model()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "compilepath")
        exported = export(model, plain_batch(5, 3), tables=tables)
    assert_serves(exported.program.module(), exported, as_stored(model, tables), plain_batch)
    assert [each["name"] for each in exported.tables] == ["sums", "means", "largest", "padded", "limited"]
    assert not any(each.dtype == torch.float32 for each in exported.program.state_dict.values())


def test_both_files_serve_quantised_tables_with_only_torch(tmp_path):
    def arguments(samples, longest):
        return jagged(samples, longest, variable=True), *plain_batch(samples, longest)

    model = Net(lambda net, features, *rest: (net.a(features), net.b(*rest)), a=float_bags(), b=plain_model())
    exported = export(model, arguments(30, 4), tables="int4")
    flat = exported.flatten(*arguments(9, 4))
    bad = [spoiled(flat, position, ROWS) for position in (0, 4, 7)]
    serve(tmp_path, as_stored(model, "int4"), exported, arguments, bad)
    assert "add_stored" in packaged_code(tmp_path)


def test_fbgemm_tables_and_quantised_ones_are_converted_too():
    tables, (ids, offsets, _, _) = split_tables(), inputs(3)
    exported = export(tables, (ids, offsets), tables="int8")
    error = max(each["max_error"] for each in exported.tables)
    assert 0 < error < 1 / 200
    served = exported.program.module()(*exported.flatten(ids, offsets))
    torch.testing.assert_close(served, tables(ids, offsets), rtol=0, atol=4 * error)
    model = quantised(float_bags())
    exported = export(model, keyed(5, 3), tables="int4")
    assert [each["max_error"] > 0 for each in exported.tables] == [True, True, False]
    assert_serves(exported.program.module(), exported, model, keyed, rtol=0, atol=0.1)


@pytest.mark.parametrize("tables", STOCK)
@pytest.mark.parametrize(("value", "cause"), [(torch.nan, "a NaN"), (torch.inf, "too large"), (-1e6, "too large")])
def test_a_table_that_cannot_be_stored_is_refused_by_name(monkeypatch, tables, value, cause):
    monkeypatch.setattr(conversion, "_CHUNK", 50)
    model = float_bags()
    model.tables.embedding_bags["y"].weight.data[13, 2] = value
    with pytest.raises(ExportError, match=f"table 'tables.y' cannot be stored as {tables}: row 13 has .*{cause}"):
        export(model, keyed(5, 3), tables=tables)


def test_no_second_float_copy_is_made(monkeypatch):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point() and not func.is_view:
                self.elements = max(self.elements, result.numel())
            return result

    monkeypatch.setattr(conversion, "_CHUNK", 800)
    model = nn.Sequential(nn.Embedding(1000, 8), float_bags())
    with Largest() as largest:
        replicate(model, torch.uint8)
    assert largest.elements == 800


def test_a_table_that_is_also_read_whole_is_reported():
    model = Net(lambda net, ids: net.items(ids) @ net.items.weight.T, items=nn.Embedding(ROWS, 4))
    with pytest.warns(UserWarning, match="'items' outside its lookups"):
        export(model, torch.arange(5), tables="int8")


def test_bad_arguments():
    table = nn.Embedding(ROWS, 4)
    with pytest.raises(ValueError, match="'int8', 'int4', 'fp16'"):
        export(table, torch.arange(5), tables=torch.int8)
    with pytest.raises(ExportError, match="needs a module"):
        export(lambda ids: table(ids), torch.arange(5), tables="int8")
