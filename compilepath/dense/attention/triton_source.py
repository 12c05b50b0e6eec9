"""Writes a score program as the two Triton functions that `triton_kernels` calls on a tile."""

from collections.abc import Sequence

from compilepath.dense.attention.program import Program, Step

_TYPES = {"bool": "tl.int1", "int32": "tl.int32", "int64": "tl.int64", "float32": "tl.float32"}
_FORMATS = {
    "add": "{} + {}",
    "mul": "{} * {}",
    "div": "divide({}, {})",
    "floor_divide": "{0} // {1} - ({0} % {1} < 0)",
    "remainder": "{0} % {1} + tl.where({0} % {1} < 0, {1}, 0)",
    "less": "{} < {}",
    "equal": "{} == {}",
    "min": "tl.where(({1} < {0}) | ({1} != {1}), {1}, {0})",
    "max": "tl.where(({0} < {1}) | ({1} != {1}), {1}, {0})",
    "where": "tl.where({}, {}, {})",
    "sqrt": "tl.sqrt_rn({})",
    "tanh": "tanh({})",
    **{name: f"tl.{name}({{}})" for name in ("abs", "exp", "log", "erf", "sigmoid", "floor")},
    **dict.fromkeys(("to_float", "to_int", "detach"), "{}"),
}


def source(program: Program) -> str:
    """`given` has a tensor and its size for each operand, and then the sizes that the program reads, last first."""
    steps, learned = program.steps, program.learned_operands
    tallies = [
        f"tally(tallies[{learned.index(operand)}], {_address(operand, address)}, t{grad}, is_real, ADDS)"
        for operand, address, grad in program.learned
    ]
    forward = [_statement(steps, number) for number in program.needed_for(program.result)]
    backward = [*(_statement(steps, number) for number in program.needed_for_gradients()), *tallies]
    line = "\n    "
    return f"""
import triton
import triton.language as tl

from compilepath.dense.attention.triton_kernels import divide, in_range, tally, tanh

@triton.jit
def weigh(score, sample, head, query, key, given):
    {line.join(forward)}
    return t{program.result}

@triton.jit
def differentiate(score, sample, head, query, key, given, weight_grad, log_sum, row_grad, is_real, tallies, ADDS: tl.constexpr):
    {line.join(backward)}
    return tl.where(is_real, t{program.weight}, 0.0), tl.where(is_real, t{program.score_grad}, 0.0)
"""


def _address(operand: int, step: int) -> str:
    return f"in_range(t{step}, given[{2 * operand + 1}])"


def _statement(steps: Sequence[Step], number: int) -> str:
    step = steps[number]
    dtype = _TYPES[step.type]
    if step.op == "constant":
        literal = f"float('{step.value}')" if step.type == "float32" else int(step.value)
        return f"t{number} = tl.full((1, 1), {literal}, {dtype})"
    if step.op == "variable" and isinstance(step.value, int):
        return f"t{number} = tl.zeros((1, 1), {dtype}) + given[{-1 - step.value}]"
    if step.op == "variable":
        value = step.value
    elif step.op == "load":
        value = f"tl.load(given[{2 * step.value}] + {_address(step.value, step.args[0])})"
    elif step.op == "polynomial":
        value = " + ".join(" * ".join([str(c), *(f"t{each}.to({dtype})" for each in factors)]) for c, factors in step.value)
    else:
        value = _FORMATS[step.op].format(*(f"t{each}" for each in step.args))
    return f"t{number} = ({value}).to({dtype})"
