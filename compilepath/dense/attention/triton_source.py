"""Writes a score program as Triton functions of a tile, and the two kernels that pass them to `triton_kernels`."""

from collections.abc import Mapping, Sequence

from compilepath.dense.attention.program import Program, Step

TALLY_FIELDS = ("largest", "sums", "copies", "size", "parts")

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


def source(program: Program, given_count: int, constants: Mapping[str, object]) -> str:
    """`given` has a tensor and its size for each operand, and then the sizes that the program reads, last first.

    The tuples end in a zero, so that none is empty.
    """
    given = [f"given_{number}" for number in range(given_count)]
    tallies = [[f"{field}_{operand}" for field in TALLY_FIELDS] for operand in program.learned_operands]
    head = ["query", "key", "value", "offsets", "rows", "heads", "padded_length"]
    results = ["out", "log_sums"]
    grads = ["out_grad", "log_sums", "row_grads", "query_grad", "key_grad", "value_grad"]
    flat_tallies = [name for tally in tallies for name in tally]
    varying = [*head[4:], *given]
    settings = ", ".join(f"{name}={each!r}" for name, each in {"CAUSAL": program.causal, **constants}.items())
    return f"""{_score_functions(program)}
@triton.jit(do_not_specialize={varying})
def forward({_listed(*head, *given, *results)}):
    attend(
        {_listed(*head)} ({_listed(*given, "0")}), {_listed(*results)}
        weigh, {program.softmax}, {program.zero_if_all_masked}, {settings},
    )

@triton.jit(do_not_specialize={varying + flat_tallies})
def backward({_listed(*head, *given, *grads, *flat_tallies)} FOR_KEYS: tl.constexpr):
    attend_backward(
        {_listed(*head)} ({_listed(*given, "0")}), {_listed(*grads)}
        ({_listed(*(f"({_listed(*tally)})" for tally in tallies), "0")}), FOR_KEYS, differentiate, {settings},
    )
"""


def _listed(*names: str) -> str:
    return " ".join(f"{name}," for name in names)


def _score_functions(program: Program) -> str:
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

from compilepath.dense.attention.triton_kernels import attend, attend_backward, divide, in_range, tally, tanh

@triton.jit
def weigh(score, sample, head, query, key, given):
    {line.join(forward)}
    return t{program.result}

@triton.jit
def differentiate(
    score, sample, head, query, key, given, weight_grad, log_sum, row_grad, is_real, tallies, ADDS: tl.constexpr
):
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
        return f"t{number} = tl.zeros((1, 1), {dtype}) + given[{-2 - step.value}]"
    if step.op == "variable":
        value = step.value
    elif step.op == "load":
        value = f"tl.load(given[{2 * step.value}] + {_address(step.value, step.args[0])})"
    elif step.op == "polynomial":
        value = " + ".join(
            " * ".join([str(c), *(f"t{each}.to({dtype})" for each in factors)]) for c, factors in step.value
        )
    else:
        value = _FORMATS[step.op].format(*(f"t{each}" for each in step.args))
    return f"t{number} = ({value}).to({dtype})"
