"""Triton compiles what the launchers really ask for, for GPUs that need not be here."""

import os
from unittest import mock

import pytest
import torch
import triton
from kernel_cases import Case, raw_batch
from triton.backends.compiler import GPUTarget

from compilepath.kernels.triton import launch
from compilepath.kernels.variant import Action
from compilepath.sparse import faults
from compilepath.sparse.batch import Call

pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") == "1", reason="kernels were declared for the interpreter"
)
TEMPLATES = {"check", "pool", "stage", "merge_blocks", "merge_runs"}
SHARED_MEMORY = 48 * 1024  # what every GPU gives a program


def build(monkeypatch, architecture, action, dtype, width, flat=False, **kind):
    """The kernels of one step, by name. Nothing runs."""
    built = {}

    def compile_only(kernel, grid, arguments, constants, warps):
        options = {"num_warps": warps, "enable_fp_fusion": True, "grid": grid, "warmup": True}
        built[kernel.fn.__name__] = each = kernel.run(*arguments, **constants, **options)
        assert each.asm["cubin"].startswith(b"\x7fELF") and f".target sm_{architecture}" in each.asm["ptx"]
        assert each.metadata.shared <= SHARED_MEMORY

    driver = mock.Mock(
        get_current_device=lambda: f"sm_{architecture}", get_current_target=lambda: GPUTarget("cuda", architecture, 32)
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(launch, "run_kernel", compile_only)
    case = Case(torch.device("cpu"), action, dtype, (width, width), mean=not kind.get("weighted"))
    with faults.collecting([]):
        bags, sound = case.check(raw_batch(0, 20, **kind), 20, torch.zeros(2).long() if "variable" in kind else None)
    pooled = torch.empty(20, case.tables.width)
    call = Call(bags, pooled.flatten() if flat else pooled)
    launch.pool(case.tables, *call)
    if kind.get("weighted"):
        launch.weight_gradient(case.tables, call)
    case.merge([call], scale=torch.ones(()), sound=sound)
    return built, case, call


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_template_builds(monkeypatch, architecture):
    built, case, call = build(monkeypatch, architecture, Action.ROWWISE_ADAGRAD, torch.float32, 64)
    assert built.keys() == TEMPLATES
    assert "ld.global.v4" in built["pool"].asm["ptx"], "rows are no longer read 16 bytes at a time"
    assert not any("atom." in each.asm["ptx"] or "tf32" in each.asm["ptx"] for each in built.values())
    case.merge([call], Action.SQUARED_NORM)


@pytest.mark.parametrize(
    ("architecture", "action", "dtype", "width", "kind"),
    [
        (80, Action.SPARSE_ADAM, torch.bfloat16, 13, {"weighted": True, "variable": True}),
        (90, Action.ADAGRAD, torch.float16, 300, {"variable": True, "id_type": torch.int32}),
        (90, Action.SGD, torch.float32, 1, {"flat": True}),
    ],
    ids=["sparse_adam", "adagrad", "sgd"],
)
def test_the_other_branches_build(monkeypatch, architecture, action, dtype, width, kind):
    assert build(monkeypatch, architecture, action, dtype, width, **kind)[0].keys() == TEMPLATES
