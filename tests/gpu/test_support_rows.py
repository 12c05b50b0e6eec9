"""The rows of docs/support.md on CUDA, with replay where the row allows it, against eager on the CPU."""

import functools
import re
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import compilepath
from compilepath.distributed.streams import Copier

pytest.importorskip("torchrec")

import fbgemm_models as fb
import supported
from support import loop_step
from torchrec.modules import fused_embedding_modules as fused
from torchrec.modules import mc_modules

PAGE = (Path(__file__).parents[2] / "docs" / "support.md").read_text()
CLAIMS = {row: claims for row, *claims in re.findall(r"^\| (.+) \| (One|Split) \| (\w+) \|$", PAGE, re.MULTILINE)}
FBGEMM_TABLES = (fb.SplitTableBatchedEmbeddingBagsCodegen, fb.DenseTableBatchedEmbeddingBagsCodegen)


def _replacing(module, **names):
    return SimpleNamespace(**{**vars(module), **names})


def built_on(device, build, monkeypatch):
    """FBGEMM's tables and TorchRec's collision modules cannot be moved, so they are made for the device."""

    def collisions(rows, _, *rest):
        return mc_modules.MCHManagedCollisionModule(rows, device, *rest)

    with monkeypatch.context() as patch:
        if device.type == "cuda":
            patch.setattr(fb, "EmbeddingLocation", SimpleNamespace(HOST=fb.EmbeddingLocation.DEVICE))
            patch.setattr(fb, "ComputeDevice", SimpleNamespace(CPU=fb.ComputeDevice.CUDA))
            patch.setattr(fb, FBGEMM_TABLES[1].__name__, lambda *specs, use_cpu: FBGEMM_TABLES[1](*specs))
            bags = functools.partial(fused.FusedEmbeddingBagCollection, device=device)
            patch.setattr(supported, "fused_embedding_modules", _replacing(fused, FusedEmbeddingBagCollection=bags))
            patch.setattr(supported, "mc_modules", _replacing(mc_modules, MCHManagedCollisionModule=collisions))
        torch.manual_seed(0)
        model = build().to(device)
    if getattr(model, "wanted", None) is not None:
        model.wanted = model.wanted.to(device)
    for module in model.modules():  # the devices draw different numbers
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        elif isinstance(module, nn.MultiheadAttention):
            module.dropout = 0.0
    return model


def weights_of(model):
    """FBGEMM lays its tables out by device, so they are read through its own accessor."""
    tables = [module for module in model.modules() if isinstance(module, FBGEMM_TABLES)]
    flat = {id(parameter) for each in tables for parameter in each.parameters()}
    return [
        *(weight for each in tables for weight in each.split_embedding_weights()),
        *(parameter.detach() for parameter in model.parameters() if id(parameter) not in flat),
    ]


def arguments_of(each):
    each = each() if callable(each) else each
    return each if type(each) is tuple else (each,)


@pytest.mark.parametrize("row", CLAIMS)
def test_a_row(gpu, row, monkeypatch):
    (graph, kernels), case = CLAIMS[row], supported.CASES[row]
    if "simcuda" in sys.modules and (kernels == "FBGEMM" or "on the CPU" in row):
        pytest.skip("the simulator cannot compute FBGEMM's own kernels, or Adagrad on a sparse gradient")
    ours, eager = (built_on(device, case.build, monkeypatch) for device in (gpu, torch.device("cpu")))
    for mine, theirs in zip(weights_of(ours), weights_of(eager), strict=True):
        mine.copy_(theirs)
    step, optimizer = compilepath.compile_step(ours, case.optimize(ours), mode="reduce-overhead"), case.optimize(eager)
    close = {**case.close, "rtol": max(case.close["rtol"], 1e-3), "atol": max(case.close["atol"], 1e-4)}
    with warnings.catch_warnings(record=True) as caught, sdpa_kernel(SDPBackend.MATH):
        warnings.simplefilter("always", compilepath.SlowPathWarning)
        for each in [*case.batches, *case.batches[:1] * 4]:  # the last is replayed
            moved, arrived = Copier(gpu).send(arguments_of(each))
            arrived.synchronize()
            output, expected = step(*moved), loop_step(eager, optimizer, *arguments_of(each))
            torch.testing.assert_close(output, expected, check_device=False, **close)
    step.check()
    torch.testing.assert_close(weights_of(ours), weights_of(eager), check_device=False, **close)
    slow = [str(each.message) for each in caught if each.category is compilepath.SlowPathWarning]
    assert graph == "Split" or "on the CPU" in row or all("without a CUDA graph" in each for each in slow), slow
    assert slow or step._trainer.training.recorder.replayed
