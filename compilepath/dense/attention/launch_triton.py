"""Calls the Triton attention kernels. Nothing here reads a device tensor."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from compilepath._compat.triton import module_from_source, run_kernel
from compilepath.dense.attention import triton_source
from compilepath.dense.attention.call import Call
from compilepath.dense.attention.program import read
from compilepath.kernels.cpp.build import code_log

_BLOCK, _WARPS, _SMALLEST_PRODUCT = 32, 4, 16
_MAX_COPIES, _MAX_TALLIED = 128, 1 << 20


class _Tally(NamedTuple):
    """For one operand's gradient, in the order of `TALLY_FIELDS`; see `triton_kernels.tally`."""

    largest: Tensor  # a float's bits
    sums: Tensor
    copies: int
    size: int
    parts: float

    def total(self) -> Tensor:
        return self.sums.sum(0).float() / self.parts * self.largest.view(torch.float32)


@functools.cache
def _kernels(text: str, given_count: int, key_dim: int, value_dim: int, precision: str) -> dict[str, Any]:
    constants = {
        "KEY_DIM": key_dim,
        "KEY_LANES": max(_SMALLEST_PRODUCT, triton.next_power_of_2(key_dim)),
        "VALUE_DIM": value_dim,
        "VALUE_LANES": max(_SMALLEST_PRODUCT, triton.next_power_of_2(value_dim)),
        "BLOCK": _BLOCK,
        "PRECISION": precision,
    }
    source = triton_source.source(read(text), given_count, constants)
    code_log.debug("Triton attention:\n%s", source)
    return module_from_source(source)


def _launch(name: str, call: Call, *rest: Any, **constants: Any) -> None:
    rows, heads, key_dim = call.query.shape
    given = (*(each for operand in call.operands for each in (operand, operand.numel())), *reversed(call.sizes))
    precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    kernel = _kernels(call.program, len(given), key_dim, call.value.size(2), precision)[name]
    grid = (call.samples * heads, triton.cdiv(min(call.padded_length, rows), _BLOCK))
    if all(grid):
        arguments = (call.query, call.key, call.value, call.offsets, rows, heads, call.padded_length, *given, *rest)
        run_kernel(kernel, grid, arguments, constants, _WARPS, options={"enable_fp_fusion": False})


def forward(call: Call) -> tuple[Tensor, Tensor]:
    out = torch.zeros_like(call.value)
    log_sums = out.new_zeros(out.shape[:2], dtype=torch.float32)
    _launch("forward", call, out, log_sums)
    return out, log_sums


def backward(call: Call, grad: Tensor, out: Tensor, log_sums: Tensor) -> Sequence[Tensor]:
    program = read(call.program)
    row_grads = (grad.float() * out).sum(2) if program.softmax else log_sums
    grads = [torch.zeros_like(each) for each in (call.query, call.key, call.value)]
    terms = log_sums.numel() * call.padded_length * len(program.learned)
    tallies = [_new_tally(call.operands[at], terms) for at in program.learned_operands]
    for for_keys in (False, True):
        arguments = (grad, log_sums, row_grads, *grads, *itertools.chain(*tallies))
        _launch("backward", call, *arguments, FOR_KEYS=for_keys)
    return [*grads, *(each.total() for each in tallies)]


def _new_tally(operand: Tensor, terms: int) -> _Tally:
    size = operand.numel()
    copies = max(1, min(_MAX_COPIES, _MAX_TALLIED // size))
    largest, sums = operand.new_zeros(1, dtype=torch.int32), operand.new_zeros((copies, size), dtype=torch.int64)
    return _Tally(largest, sums, copies, size, 2.0 ** (62 - terms.bit_length()))
