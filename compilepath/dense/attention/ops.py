"""The operators of jagged attention."""

from typing import Any

import torch
from torch import Tensor

from compilepath.dense.attention import launch_cpp
from compilepath.dense.attention.call import SCHEMA, Call
from compilepath.dense.attention.program import read
from compilepath.kernels.library import define, define_composite


def _launcher(call: Call) -> Any:
    if not call.in_triton:
        return launch_cpp
    from compilepath.dense.attention import launch_triton  # Triton may be missing on a machine with no GPU

    return launch_triton


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)
    out, log_sums = _launcher(call).forward(call.as_kernels_take_it())
    return out.to(call.value.dtype), log_sums


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    value = Call(*arguments).value
    return value.new_empty(value.shape), value.new_empty(value.shape[:2], dtype=torch.float32)


def _differentiated(call: Call) -> list[Tensor]:
    return [call.query, call.key, call.value, *(call.operands[at] for at in read(call.program).learned_operands)]


def _backward(grad: Tensor, out: Tensor, log_sums: Tensor, *arguments: Any) -> list[Tensor]:
    call = Call(*arguments)
    grads = _launcher(call).backward(call.as_kernels_take_it(), *(each.contiguous() for each in (grad, out, log_sums)))
    return [
        grad.to(source.dtype).view(source.shape) if source.numel() else source.new_empty(source.shape)
        for grad, source in zip(grads, _differentiated(call))
    ]


def _fake_backward(grad: Tensor, out: Tensor, log_sums: Tensor, *arguments: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in _differentiated(Call(*arguments))]


# The second result has the logarithm of each row's softmax denominator.
attention_forward = define(f"attention_forward({SCHEMA}) -> (Tensor, Tensor)", _forward, _fake_forward)
attention_backward = define(
    f"attention_backward(Tensor grad, Tensor out, Tensor log_sums, {SCHEMA}) -> Tensor[]", _backward, _fake_backward
)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *differentiated: Tensor) -> Tensor:
        out, log_sums = attention_forward(*call)
        ctx.save_for_backward(out, log_sums, call.query, call.key, call.value, call.offsets, *call.operands)
        ctx.rest = call.padded_length, call.program, call.sizes, call.in_triton
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        out, log_sums, query, key, value, offsets, *operands = ctx.saved_tensors
        padded_length, program, sizes, in_triton = ctx.rest
        call = Call(query, key, value, offsets, padded_length, program, operands, sizes, in_triton)
        return None, *attention_backward(grad, out, log_sums, *call)


def _jagged_attention(*arguments: Any) -> Tensor:
    call = Call(*arguments)
    return _Attention.apply(call, *_differentiated(call))


jagged_attention = define_composite(f"jagged_attention({SCHEMA}) -> Tensor", _jagged_attention)
