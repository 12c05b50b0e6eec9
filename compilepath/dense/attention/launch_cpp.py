"""Calls the CPU's attention kernels. They compute in float32."""

import functools
import itertools
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from compilepath.dense.attention import cpp_source
from compilepath.dense.attention.call import Call
from compilepath.dense.attention.program import read
from compilepath.kernels.cpp import build
from compilepath.kernels.cpp.calls import run

_TEMPLATES = [Path(__file__).parent / name for name in ("../functions.h", "tile.h", "attention.cpp")]


@functools.cache
def _kernel(name: str, arguments: int, text: str, key_dim: int, value_dim: int) -> Callable[..., int]:
    program = read(text)
    constants = {
        "KEY_DIM": key_dim,
        "VALUE_DIM": value_dim,
        "SOFTMAX": int(program.softmax),
        "ZERO_IF_ALL_MASKED": int(program.zero_if_all_masked),
        "CAUSAL": int(program.causal),
    }
    source = build.render(_TEMPLATES, constants) + cpp_source.source(program)
    return build.entry_point(build.load(source), name, arguments)


def _launch(name: str, call: Call, out: Tensor, log_sums: Tensor, *rest: int) -> None:
    inputs = [each.float() for each in (call.query, call.key, call.value)]
    operands = array("q")
    for operand, grad_offset in zip(call.operands, _grad_offsets(call)):
        operands.extend((operand.data_ptr(), operand.numel(), grad_offset))
    sizes = array("q", call.sizes)
    are_finite = all(call.operands[each].sum().isfinite() for each in read(call.program).parameters)
    rows, heads, key_dim = call.query.shape
    described = array("q", [each.data_ptr() for each in (*inputs, call.offsets)])
    described.extend((rows, call.samples, heads, call.padded_length))
    described.extend((operands.buffer_info()[0], sizes.buffer_info()[0], are_finite))
    described.extend((out.data_ptr(), log_sums.data_ptr()))
    run(_kernel(name, len(rest) + 2, call.program, key_dim, call.value.size(2)), described.buffer_info()[0], *rest)


def _grad_offsets(call: Call) -> list[int]:
    learned = read(call.program).learned_operands
    return [0, *itertools.accumulate(each.numel() * (at in learned) for at, each in enumerate(call.operands))]


def forward(call: Call) -> tuple[Tensor, Tensor]:
    out = call.value.new_zeros(call.value.shape, dtype=torch.float32)
    log_sums = out.new_zeros(out.shape[:2])
    _launch("forward", call, out, log_sums)
    return out, log_sums


def backward(call: Call, grad: Tensor, out: Tensor, log_sums: Tensor) -> Sequence[Tensor]:
    grad, offsets = grad.float(), _grad_offsets(call)
    grads = [grad.new_zeros(each.shape) for each in (call.query, call.key, call.value)]
    by_thread = grad.new_zeros((torch.get_num_threads(), offsets[-1]), dtype=torch.float64)
    described = array("q", [*(each.data_ptr() for each in (grad, *grads, by_thread)), offsets[-1]])
    _launch("backward", call, out.float(), log_sums, described.buffer_info()[0])
    sums = by_thread.sum(0)
    return [*grads, *(sums[offsets[at] : offsets[at + 1]].float() for at in read(call.program).learned_operands)]
