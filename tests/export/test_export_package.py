"""The two files serve every batch size, and survive bad batches, in a process that has only torch."""

import functools
import re
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path

import pytest
import torch
from export_models import AWKWARD, ROWS, Net, bag_config, bags, jagged, sequences
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from plain import USES, WIDTH
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, JaggedTensor, KeyedJaggedTensor, PoolingType
from without_inductor import slow

from compilepath import export
from compilepath._compat import export as compat
from compilepath.dense import launch as dense
from compilepath.export.outputs import plain_output


def serve(folder, model, exported, arguments, bad, unlike=()):
    """Returns what the server logged."""
    exported.save(folder / "model.pt2")
    exported.package(folder / "package.pt2")
    cases = (*AWKWARD, (700, 9))  # the last is shared among threads
    with torch.no_grad():
        good = [(exported.flatten(*arguments(*case)), plain_output(model(*arguments(*case)))) for case in cases]
    torch.save({"inputs": exported.inputs, "good": good, "bad": bad, "unlike": unlike}, folder / "cases.pt")
    command = [sys.executable, Path(__file__).with_name("export_server.py"), folder]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


def packaged_code(folder):
    with zipfile.ZipFile(folder / "package.pt2") as archive:
        return "".join(archive.read(name).decode() for name in archive.namelist() if name.endswith(".cpp"))


def spoiled(flat, position, value):
    result = [tensor.clone() for tensor in flat]
    result[position].view(-1)[-1] = value
    return result


def test_fixed_and_variable_bags_with_weighted_and_unweighted_key_permutations(tmp_path, monkeypatch):
    monkeypatch.setattr(compat, "_LARGEST_IN_MEMORY", 1000)  # as for large tables

    def arguments(samples, longest):
        weighted = [jagged(samples, longest, variable=variable, weighted=True) for variable in (True, False)]
        return weighted[0], jagged(samples, longest), weighted[1]

    def run(net, variable, plain, weighted):
        permuted = plain.permute([2, 0, 1])
        pooled = torch.cat([net.weighted(weighted).values(), net.mixed(permuted).values()], dim=1)
        return net.weighted(variable), pooled, variable.permute([1, 2]), permuted

    larger = EmbeddingBagConfig(2 * ROWS, 19, "z", feature_names=["b"])
    mixed = EmbeddingBagCollection([bag_config("x", "ca", 19), bag_config("y", "a", pooling=PoolingType.MEAN), larger])
    model = Net(run, weighted=bags(weighted=True), mixed=mixed)
    exported = export(model, arguments(300, 9))
    flat = exported.flatten(*arguments(300, 9))
    faults = [(0, ROWS), (0, -5), (1, -1), (1, 10**6), (3, 10**6), (4, 300), (5, 2**40), (6, 10**6), (7, -1)]
    unlike = [
        (flat[0].int(), *flat[1:]),
        (*flat[:2], flat[2][1:], *flat[3:]),
        (*flat[:6], flat[6].t().contiguous().t(), *flat[7:]),
        (*flat[:6], flat[6].flatten(), *flat[7:]),
    ]
    bad = [spoiled(flat, *fault) for fault in faults] + [spoiled(flat, 5, ROWS)]  # a row of the table after its own
    log = serve(tmp_path, model, exported, arguments, bad, unlike)
    code = packaged_code(tmp_path)
    assert len(set(re.findall(r"namespace compilepath_pool_\w+", code))) == 4 and "embedding_bag(" not in code
    assert "an id is outside its table" in log
    assert "must be int64" in log


def test_sequences_plain_embeddings_and_dense_layers(tmp_path):
    def arguments(samples, longest):
        return jagged(samples, longest), torch.arange(samples * (longest + 1)).view(samples, -1) % ROWS

    def run(net, f, history):
        assert history.size(1) < 50
        found = net.tables(f)
        first, second = found["b@first"], found["b@second"]
        both = JaggedTensor(torch.cat([first.values(), second.values()], 1), lengths=first.lengths())
        query = net.head(net.rows(history).mean(1) + found["a"].to_padded_dense().sum(1))
        vectors, (left, right) = both.to_padded_dense(5), torch.triu_indices(5, 5, 1)
        crossed = torch.cat([query, torch.bmm(vectors, vectors.transpose(1, 2))[:, left, right]], dim=1)
        return {"scores": torch.bmm(vectors, query.unsqueeze(2)), "top": net.top(crossed), "ids": found["c"]}

    top = nn.Sequential(nn.Linear(18, 70), nn.ReLU(), nn.Linear(70, 100, bias=False), nn.ReLU(), nn.Linear(100, 1))
    model = Net(run, tables=sequences(need_indices=True), rows=nn.Embedding(ROWS, 4), head=nn.Linear(4, 8), top=top)
    with pytest.warns(UserWarning, match="< 50"):
        exported = export(model, arguments(300, 9))
    flat = exported.flatten(*arguments(300, 9))
    too_long = (*flat[:2], flat[2].repeat(1, 5))
    too_few = (*flat[:2], flat[2][1:])
    serve(tmp_path, model, exported, arguments, [spoiled(flat, 0, ROWS), spoiled(flat, 2, ROWS), too_long, too_few])
    assert ("compilepath_dense::forward" in packaged_code(tmp_path)) == dense.is_served()


def test_dense_kernels_can_be_turned_off(tmp_path, monkeypatch):
    def write_graph(module, example, path, metadata):
        Path(path).write_text(module.code)

    monkeypatch.setattr(compat, "compile_package", write_graph)
    exported = export(nn.Linear(4, 3), (torch.ones(5, 4),))
    for wanted in (True, False):
        exported.package(tmp_path / "graph", dense_kernels=wanted)
        assert ("aten.linear" not in (tmp_path / "graph").read_text()) == (wanted and dense.is_served())


def wrapping(flat, position):
    """Extreme integers in one input, among them ones whose sum or differences wrap around to look right."""
    tensor = flat[position]
    top, first = torch.iinfo(tensor.dtype).max, tensor.flatten()[:3].tolist()
    changes = [[top], [-top - 1], [top // 2**20], [top, top, sum(first) + 2], [first[0], top // 4 * 3, -top // 4 * 3]]
    for values in (*changes, [-top - 1, -top - 1, sum(first)]):
        changed = tensor.clone()
        changed.view(-1)[: len(values)] = torch.tensor(values)
        yield (*flat[:position], changed, *flat[position + 1 :])


@slow
def test_no_integers_get_past_the_checks_or_end_the_process(tmp_path):
    def arguments(samples, longest):
        fixed, variable = jagged(samples, longest), jagged(samples, longest, variable=True)
        counts = [[count // 2, 0, count - count // 2] for count in variable.stride_per_key()]
        keyed = KeyedJaggedTensor(
            variable.keys(),
            variable.values(),
            lengths=variable.lengths().long(),
            stride_per_key_per_rank=counts,
            inverse_indices=variable.inverse_indices(),
        )
        single = JaggedTensor(fixed.values(), lengths=fixed.lengths().long())
        plain = [fixed.values(), fixed.offsets().long(), fixed.offsets().long()[:-1]]
        return keyed, single, *plain, variable.values(), variable.offsets().long(), counts

    def run(net, keyed, single, ids, offsets, starts, *of_fbgemm):
        padded = single.to_padded_dense(), JaggedTensor(keyed.values(), lengths=keyed.lengths()).to_padded_dense()
        flat = net.fused(*of_fbgemm[:2], batch_size_per_feature_per_rank=of_fbgemm[2])
        return (
            net.tables(keyed),
            *padded,
            net.rows(single.values()),
            net.last(ids, offsets),
            net.most(ids, starts),
            flat,
        )

    specs = [(ROWS, dim, EmbeddingLocation.HOST, ComputeDevice.CPU) for dim in (4, 8)]
    model = Net(
        run,
        tables=bags(),
        rows=nn.Embedding(ROWS, 4),
        last=nn.EmbeddingBag(ROWS, 4, include_last_offset=True),
        most=nn.EmbeddingBag(ROWS, 4, mode="max"),
        fused=SplitTableBatchedEmbeddingBagsCodegen(specs, [0, 0, 1]),
    )
    exported = export(model, arguments(30, 9))
    flat = exported.flatten(*arguments(700, 9))
    late = (*flat[:8], flat[8].clamp(min=1), *flat[9:])
    serve(tmp_path, model, exported, arguments, [late, *(bad for i in range(len(flat)) for bad in wrapping(flat, i))])


@slow
def test_no_index_of_the_models_own_ends_the_process(tmp_path):
    uses = [use for name, (use, _) in USES.items() if name not in ("binary_cross_entropy", "assertion")]

    def arguments(samples, longest):
        return torch.randn(samples + 8, WIDTH), *(torch.arange(samples + 8) % WIDTH for _ in uses)

    model = Net(lambda net, x, *indices: [use(x, index) for use, index in zip(uses, indices)])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "compilepath: the program rejects")  # some of these take the first rows
        exported = export(model, arguments(30, 0))
    flat = exported.flatten(*arguments(5000, 0))
    bad = [spoiled(flat, position, value) for position in range(1, len(flat)) for value in (WIDTH, -(2**63))]
    serve(tmp_path, model, exported, functools.cache(arguments), bad)
