"""The jagged attention operator and its score programs, against the padded form."""

import pytest
import torch
from torch.nn import functional as F
from without_inductor import slow

from compilepath.compiler.rewrites.attention.pointwise import RULES
from compilepath.dense.attention import program
from compilepath.dense.attention.expression import apply, cast, constant, counter, less, load, where
from compilepath.dense.attention.ops import jagged_attention

LONGEST, HEADS = 100, 3
QUERY, KEY = (counter(name, constant(LONGEST)) for name in ("query", "key"))
ONE = constant(1)

# Every function at once, so that one kernel is built.
FUNCTIONS = [
    (F.silu, RULES["silu"]),
    (F.relu, RULES["relu"]),
    (torch.tanh, RULES["tanh"]),
    (F.gelu, lambda x: RULES["gelu"](x, "none")),
    (lambda x: F.gelu(x, approximate="tanh"), lambda x: RULES["gelu"](x, "tanh")),
    (F.elu, lambda x: RULES["elu"](x, ONE, ONE, ONE)),
    (F.softplus, lambda x: RULES["softplus"](x, ONE, constant(20))),
    (lambda x: (x * x + 1).rsqrt(), lambda x: RULES["rsqrt"](x * x + 1)),
    (lambda x: x.abs().log1p(), lambda x: RULES["log1p"](RULES["abs"](x))),
]


def write(softmax):
    x = program.SCORE * 0.3 + load("bias", "float", QUERY - KEY + (LONGEST - 1))
    result = where(less(QUERY, KEY), -torch.inf, x) if softmax else sum((rule(x) for _, rule in FUNCTIONS), constant(0))
    return program.write(result, lambda _: True, softmax, False, causal=softmax).text


def padded_form(query, key, value, bias, offsets, softmax):
    out = torch.zeros_like(value)
    for start, end in zip(offsets[:-1].tolist(), offsets[1:].tolist()):
        rows = torch.arange(start, min(end, start + LONGEST))
        distance = rows[:, None] - rows
        x = torch.einsum("ihd,jhd->hij", query[rows], key[rows]) * 0.3 + bias[distance + LONGEST - 1]
        weights = x.masked_fill(distance < 0, -torch.inf).softmax(2) if softmax else sum(f(x) for f, _ in FUNCTIONS)
        out[rows] = torch.einsum("hij,jhd->ihd", weights, value[rows])
    return out


@pytest.mark.parametrize("in_triton", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("softmax", [False, pytest.param(True, marks=slow)])
def test_results_and_gradients_match_the_padded_form_and_repeat(softmax, in_triton):
    offsets = torch.tensor([2, 3, 3, 36, 141] if in_triton else [2, 3, 3, 36, 141, 205, 270])
    rows = int(offsets[-1]) + 4
    inputs = [*torch.randn(2, rows, HEADS, 7), torch.randn(rows, HEADS, 40), torch.randn(2 * LONGEST - 1)]
    inputs, seed = [each.requires_grad_() for each in inputs], torch.randn(rows, HEADS, 40)

    def ours():
        out = jagged_attention(*inputs[:3], offsets, LONGEST, write(softmax), inputs[3:], [], in_triton)
        return out, *torch.autograd.grad(out, inputs, seed)

    out = padded_form(*(each.double() for each in inputs), offsets, softmax).float()
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        found, again = ours(), ours()
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(found, (out, *torch.autograd.grad(out, inputs, seed)), rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(found, again, rtol=0, atol=0)


@slow
def test_time_buckets_begin_where_torchs_do():
    edges = (torch.arange(1, 70) * 0.301).exp().long()
    gaps = torch.cat(
        [torch.arange(1, 2000), *(edges + shift for shift in range(3)), torch.randint(1, 10**9, (20_000,))]
    )
    gap = load("gaps", "int", counter("sample"))
    bucket = cast(cast(apply("log", cast(gap, "float")) / 0.301, "int"), "float")
    text, ones = program.write(bucket, lambda _: False, False, False, False).text, torch.ones(len(gaps), 1, 1)
    found = jagged_attention(ones, ones, ones, torch.arange(len(gaps) + 1), 1, text, [gaps], [], False)
    assert torch.equal(found.flatten().long(), (gaps.log() / 0.301).long())


def test_bad_arguments_end_nothing():
    ones, bias = torch.ones(5, HEADS, 7), [torch.ones(3)]
    value, offsets = torch.ones(5, HEADS, 40), torch.tensor([-9, 2**40, 3, 1])
    assert jagged_attention(ones, ones, value, offsets, LONGEST, write(False), bias, [], False).isfinite().all()
    with pytest.raises(ValueError, match=r"three tensors of \[rows, heads, dim\]"):
        jagged_attention(ones, ones[:3], value, offsets, LONGEST, write(False), bias, [], False)
