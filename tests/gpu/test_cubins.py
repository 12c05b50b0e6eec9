"""Triton compiles what the launchers really ask for, for GPUs that need not be here."""

import os
import re
import subprocess
from unittest import mock

import pytest
import torch
import triton
from kernel_cases import UPDATES
from triton.backends.compiler import GPUTarget

from compilepath._compat.triton import OPTIONS
from compilepath.embedding.launch.triton import launch, trial
from compilepath.embedding.targets import Sweep
from compilepath.kernels.formula import Formula
from compilepath.kernels.storage import Storage
from compilepath.kernels.triton.tiles import Build, candidates, untuned
from compilepath.kernels.variant import TABLE_TYPES, Action, Decay, Options, Pooling, Variant
from compilepath.optim.rules import Adam

pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") == "1", reason="kernels were declared for the interpreter"
)
CPU = torch.device("cpu")
SIZE = trial.TrialSize(8, 4, (4,), 0)
SHARED_MEMORY = 48 * 1024  # what every GPU gives a program
MOST_REGISTERS = 96
ROW_KERNELS = {"pool", "expand", "sum_blocks", "sum_bags", "merge", "dot_rows"}


def variant_of(action, dtype, width, full=True):
    """If `full`, with every option that costs registers."""
    alignments = {
        "alignment": min(16, (width & -width) * dtype.itemsize),
        "pooled_alignment": min(16, (width & -width) * 4),
    }
    id_type = torch.int64 if full else torch.int32
    kind = {"weighted": full, "variable": full, "flat": not full, "scaled": full, "masked": full, "long_keys": full}
    return Variant(action, dtype, width, Pooling(full), id_type, **kind, **alignments)


@pytest.fixture
def compiled(monkeypatch):
    """Gives the kernels that a function launches, by name. Nothing runs."""

    def compile_for(architecture, run):
        built = {}

        def compile_only(kernel, grid, arguments, constants, warps):
            each = kernel.run(*arguments, **constants, **OPTIONS, num_warps=warps, grid=grid, warmup=True)
            assert each.asm["cubin"].startswith(b"\x7fELF") and f".target sm_{architecture}" in each.asm["ptx"]
            assert each.metadata.shared <= SHARED_MEMORY and not re.search(r"\b(atom|red)\.", each.asm["ptx"])
            built[kernel.fn.__name__] = each

        target = GPUTarget("cuda", architecture, 32)
        driver = mock.Mock(get_current_device=lambda: f"sm_{architecture}", get_current_target=lambda: target)
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(launch, "run_kernel", compile_only)
        run()
        return built

    return compile_for


def launches_of(build):
    return lambda: trial.Scratch(build.variant, SIZE, CPU).results(launch, builds=[build])


def resources(kernel, folder):
    """Registers for each thread, and the bytes that it spills."""
    (folder / "cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", folder / "cubin"]
    usage = dict(re.findall(r"(\w+):(\d+)", subprocess.run(command, capture_output=True, text=True, check=True).stdout))
    return int(usage["REG"]), int(usage["STACK"]) + int(usage["LOCAL"])


def narrow_row_bits(kernel, build):
    """Of the bits that a thread loads and stores as parts of whole tiles, how many move in less than 128 at a time."""
    rows, lanes = build.rows, build.constants()["LANES"]
    types = re.findall(rf"tt\.(?:load|store) .*tensor<{rows}x{lanes}x!tt.ptr<[a-z]+(\d+)>", kernel.asm["ttgir"])
    assert types
    wide = len(re.findall(r"\b(?:ld|st)\.global\.v4\.b32", kernel.asm["ptx"]))
    return sum(map(int, types)) * rows * lanes // (32 * build.warps) - 128 * wide


def terms_of_reductions(kernel):
    """How many floats each one adds. Of more than two, the tile's layout would decide the order."""
    found = re.findall(r'"tt.reduce".*?axis = (\d).*?\}\) : \(tensor<([\dx]+)x(\w+)', kernel.asm["ttgir"], re.DOTALL)
    return {int(shape.split("x")[int(axis)]) for axis, shape, element in found if element == "f32"}


# SparseAdam and half precision hold the most; narrow and unaligned rows have the most addresses.
CASES = [
    (80, Action.POOL, torch.bfloat16, 128),
    (90, Action.POOL, torch.float32, 64),
    (90, Action.SPARSE_ADAM, torch.bfloat16, 128),
    (80, Action.SPARSE_ADAM, torch.float32, 127),
    (80, Action.ROWWISE_ADAGRAD, torch.float32, 128),
    (90, Action.WEIGHT_GRADIENT, torch.float16, 16),
]
if os.environ.get("COMPILEPATH_ALL_CUBINS"):  # too slow for every run
    CASES = [
        (architecture, action, dtype, width)
        for architecture in (80, 90)
        for action in Action
        for dtype in TABLE_TYPES
        for width in (1, 6, 16, 36, 64, 127, 128)
    ]


@pytest.mark.parametrize(
    ("architecture", "action", "dtype", "width"), CASES, ids=lambda each: getattr(each, "name", str(each))
)
def test_every_tile_is_lean_and_moves_whole_vectors(compiled, tmp_path, architecture, action, dtype, width):
    variant, terms = variant_of(action, dtype, width), set()
    for tile in candidates(variant):
        build = Build(variant, tile)
        kernels = compiled(architecture, launches_of(build))
        for name, kernel in kernels.items():
            registers, spilled = resources(kernel, tmp_path)
            assert registers <= MOST_REGISTERS and not spilled, (name, tile)
            if name in ROW_KERNELS and variant.alignment == 16:
                assert narrow_row_bits(kernel, build) <= 0, (name, tile)
            terms |= terms_of_reductions(kernel)
    sums_rows = (
        action in (Action.ROWWISE_ADAGRAD, Action.PARTIAL_ROWWISE_ADAM, Action.WEIGHT_GRADIENT, Action.SQUARED_NORM)
        and width > 1
    )
    assert terms == ({2} if sums_rows else set())


@pytest.mark.parametrize(("architecture", "dtype"), [(80, torch.float32), (90, torch.bfloat16)])
def test_the_largest_sweep_spills_nothing(compiled, tmp_path, monkeypatch, architecture, dtype):
    monkeypatch.setattr(trial, "_SWEEP", Sweep(Formula(Adam(True, amsgrad=True).apply, 3, 8), 0))
    build = untuned(variant_of(Action.COLLECT, dtype, 10))
    registers, spilled = resources(compiled(architecture, launches_of(build))["sweep"], tmp_path)
    assert registers <= MOST_REGISTERS and not spilled


def test_a_table_at_an_odd_address_spills_nothing(compiled, tmp_path):
    variant = variant_of(Action.SPARSE_ADAM, torch.bfloat16, 128, full=False)._replace(alignment=2)
    assert not resources(compiled(80, launches_of(untuned(variant)))["merge"], tmp_path)[1]


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_check_builds(compiled, tmp_path, architecture):
    variant = trial.CheckVariant(torch.int32, *[architecture == 80] * 3)
    (kernel,) = compiled(architecture, lambda: trial._outcomes(variant, launch, CPU)).values()
    registers, spilled = resources(kernel, tmp_path)
    assert registers <= MOST_REGISTERS and not spilled


@pytest.mark.parametrize(
    ("action", "dtype", "width"),
    [
        (Action.POOL, torch.float16, 1100),
        (UPDATES[0], torch.float32, 1),
        (UPDATES[1], torch.float16, 300),
        (Action.SQUARED_NORM, torch.float32, 2048),
    ],
    ids=lambda each: getattr(each, "name", str(each)),
)
def test_the_other_branches_build(compiled, tmp_path, action, dtype, width):
    kernels = compiled(90, launches_of(untuned(variant_of(action, dtype, width, full=False))))
    assert kernels and not any(resources(each, tmp_path)[1] for each in kernels.values())


@pytest.mark.parametrize(("stored_type", "pooled_type"), [(torch.uint8, torch.float32), (torch.uint4, torch.float16)])
def test_quantised_rows_are_pooled_without_spilling(compiled, tmp_path, stored_type, pooled_type):
    variant = variant_of(Action.POOL, torch.float32, 64)._replace(
        storage=Storage(stored_type, 80), output_type=pooled_type, pooled_type=pooled_type
    )
    for tile in candidates(variant):
        kernels = compiled(90, launches_of(Build(variant, tile)))
        assert kernels and not any(resources(each, tmp_path)[1] for each in kernels.values())


@pytest.mark.parametrize("action", [Action.ROWWISE_ADAGRAD, Action.PARTIAL_ROWWISE_ADAM], ids=lambda each: each.name)
def test_an_update_with_every_option_does_not_spill(compiled, tmp_path, action):
    options = Options(stochastic=True, decay=Decay.DECOUPLED, limits_norm=True)
    variant = variant_of(action, torch.float16, 128, full=False)
    variant = variant._replace(output_type=torch.float32, state_type=torch.float32, options=options)
    kernels = compiled(90, launches_of(untuned(variant)))
    assert kernels and not any(resources(each, tmp_path)[1] for each in kernels.values())
