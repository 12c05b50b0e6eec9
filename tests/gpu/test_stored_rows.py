"""The forward kernels of every language on quantised, padded and half-precision rows, and with each output type."""

import pytest
import torch
from kernel_cases import ROWS, Case, raw_batch
from sanitizer import sanitize

from compilepath.embedding.launch import aten, cpp
from compilepath.embedding.launch.triton import launch, trial
from compilepath.embedding.quantised import decode, encode
from compilepath.embedding.spec import Layout
from compilepath.embedding.tables import TableSet
from compilepath.kernels.storage import Storage
from compilepath.kernels.triton.tiles import untuned
from compilepath.kernels.variant import Action, Pooling, Variant

FLOAT, HALF, BFLOAT = torch.float32, torch.float16, torch.bfloat16
# Stored type, dim, padding, output type, type of the pooled tensor, and the kind of batch.
CASES = [
    (torch.uint8, 64, 12, FLOAT, FLOAT, {}),
    (torch.uint8, 13, 0, HALF, HALF, {"weighted": True, "variable": True}),
    (torch.uint8, 1, 0, BFLOAT, FLOAT, {"id_type": torch.int32}),
    (torch.uint4, 35, 0, FLOAT, FLOAT, {"weighted": True}),
    (torch.uint2, 7, 1, FLOAT, FLOAT, {"variable": True}),
    (HALF, 20, 8, FLOAT, BFLOAT, {"variable": True}),
    (BFLOAT, 16, 0, FLOAT, FLOAT, {}),
]


def stored_case(device, kernels, stored_type, dim, padding, output_type, mean):
    """Both tables lie in one buffer of bytes. Eager's hold what those bytes stand for."""
    case = Case(device, widths=(dim, dim), mean=mean, kernels=kernels)
    storage = Storage(stored_type, Storage.unpadded(stored_type, dim).row_bytes + padding)
    rows = encode(torch.cat(case.eager).detach(), storage)
    case.eager, case.weights = decode(rows, storage, dim).split(ROWS), [rows.flatten().to(device)] * 2
    tables = tuple(
        table._replace(offset=index * ROWS * storage.row_bytes, storage=storage, output_type=output_type)
        for index, table in enumerate(case.tables.layout.tables)
    )
    case.tables = TableSet(Layout(tables, case.tables.layout.features, False), case.weights, kernels)
    return case


@pytest.mark.parametrize("kernels", [cpp, launch, aten], ids=["cpp", "triton", "aten"])
@pytest.mark.parametrize(("stored_type", "dim", "padding", "output_type", "pooled_type", "kind"), CASES, ids=str)
def test_pools_like_eager(device, monkeypatch, kernels, stored_type, dim, padding, output_type, pooled_type, kind):
    if kernels is cpp and device.type != "cpu":
        pytest.skip("C++ kernels serve the CPU")
    case = stored_case(device, kernels, stored_type, dim, padding, output_type, mean="weighted" not in kind)
    sanitize(monkeypatch, case.weights)
    raw = raw_batch(dim, 7, **kind)
    out = torch.full((7, case.tables.dim), torch.nan, dtype=pooled_type, device=device)
    kernels.pool(case.tables, case.check(raw, 7)[0], out)
    coarsest = pooled_type if output_type == FLOAT else output_type
    assert torch.equal(out, out.to(coarsest).to(pooled_type))
    torch.testing.assert_close(out.cpu().to(coarsest), case.eager_pool(raw, 7).to(coarsest))


@pytest.mark.parametrize("stored_type", [torch.uint8, torch.uint4], ids=str)
def test_the_first_use_of_a_quantised_variant_passes_its_trial(device, stored_type):
    storage = Storage.unpadded(stored_type, 8)
    variant = Variant(Action.POOL, FLOAT, 8, Pooling.MEAN, torch.int32, True, False, alignment=4, storage=storage)
    assert trial.mismatch_of(untuned(variant), device) is None
