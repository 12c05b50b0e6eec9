"""A score program: how a cell's weight follows from its score, sample, head and positions, with the gradients.

It reaches the kernels as text, so a graph that holds one can be cached like any other.
"""

import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from compilepath.dense.attention.expression import Expr, apply, constant, in_order, less, variable, where

# The kernels also set the integer variables "sample", "head", "query" and "key", and those that are numbered: sizes.
SCORE, WEIGHT_GRAD = variable("score"), variable("weight_grad")
_LOG_SUM = variable("log_sum")  # the logarithm of a row's softmax denominator
_ROW_GRAD = variable("row_grad")  # a row's result times its gradient
_NARROW = 2**30


class Step(NamedTuple):
    op: str
    type: str  # "bool", "int32", "int64" or "float32"
    args: list[int]  # earlier steps
    value: Any  # as `Expr.value`, with numbers for steps, operands and sizes


class Learned(NamedTuple):
    """Each cell adds step `grad` to an operand's gradient, at step `address`."""

    operand: int
    address: int
    grad: int


class Program(NamedTuple):
    steps: list[Step]
    result: int  # the weight, or under a softmax its logit
    weight: int
    score_grad: int
    learned: list[Learned]
    parameters: list[int]  # the operands that are trained, though perhaps not in this call
    softmax: bool
    zero_if_all_masked: bool  # as `scaled_dot_product_attention`. A plain softmax gives NaN.
    causal: bool  # keys after the query are known to add nothing

    @property
    def learned_operands(self) -> list[int]:
        return sorted({each.operand for each in self.learned})

    def needed_for(self, *results: int) -> list[int]:
        needed = set(results)
        for number in reversed(range(len(self.steps))):
            if number in needed:
                needed.update(self.steps[number].args)
        return sorted(needed)

    def needed_for_gradients(self) -> list[int]:
        of_operands = (step for each in self.learned for step in (each.address, each.grad))
        return self.needed_for(self.weight, self.score_grad, *of_operands)


class Written(NamedTuple):
    text: str
    operands: list[Any]  # what the loads read
    sizes: list[Any]  # the variables' names that are not strings


def write(
    result: Expr, is_learned: Callable[[Any], bool], softmax: bool, zero_if_all_masked: bool, causal: bool
) -> Written:
    weight = apply("exp", result - _LOG_SUM) if softmax else result
    grads = _gradients(result, weight * (WEIGHT_GRAD - _ROW_GRAD) if softmax else WEIGHT_GRAD)
    loads = [each for each in in_order(result) if each.op == "load"]
    learned = [each for each in loads if each in grads and is_learned(each.value)]
    score_grad = grads.get(SCORE, constant(0.0))
    parts = in_order(result, weight, score_grad, *(grads[each] for each in learned))
    number = {expr: index for index, expr in enumerate(parts)}
    operands = list(dict.fromkeys(each.value for each in loads))
    sizes = [each.value for each in parts if each.op == "variable" and not isinstance(each.value, str)]

    def step(expr: Expr) -> Step:
        value = expr.value
        if expr.op == "polynomial":
            value = [(coefficient, [number[each] for each in factors]) for factors, coefficient in value]
        elif expr.op == "load":
            value = operands.index(value)
        elif expr.op == "variable" and not isinstance(value, str):
            value = sizes.index(value)
        return Step(expr.op, _type_of(expr), [number[each] for each in expr.args], value)

    program = Program(
        list(map(step, parts)),
        number[result],
        number[weight],
        number[score_grad],
        [Learned(operands.index(each.value), number[each.args[0]], number[grads[each]]) for each in learned],
        [at for at, operand in enumerate(operands) if is_learned(operand)],
        softmax,
        zero_if_all_masked,
        causal,
    )
    return Written(json.dumps(program, separators=(",", ":")), operands, sizes)


@functools.cache
def read(text: str) -> Program:
    program = Program(*json.loads(text))
    return program._replace(
        steps=[Step(*each) for each in program.steps], learned=[Learned(*each) for each in program.learned]
    )


def _type_of(expr: Expr) -> str:
    if expr.kind == "int":
        return "int32" if expr.bounds.low > -_NARROW and expr.bounds.high < _NARROW else "int64"
    return "float32" if expr.kind == "float" else "bool"


def _gradients(result: Expr, seed: Expr) -> dict[Expr, Expr]:
    grads = {result: seed}
    for expr in reversed(in_order(result)):
        if expr in grads:
            for arg, grad in zip(expr.args, _for_arguments(expr, grads[expr])):
                if arg.kind == "float":
                    grads[arg] = grads[arg] + grad if arg in grads else grad
    return grads


def _for_arguments(y: Expr, grad: Expr) -> Sequence[Expr]:
    """As autograd has them. A tie of `min` or `max` goes to the first argument."""
    if y.op not in _DERIVATIVES:
        return ()
    return _DERIVATIVES[y.op](grad, y, *y.args)


def _either(condition: Expr, grad: Expr) -> tuple[Expr, Expr]:
    return where(condition, grad, 0.0), where(condition, 0.0, grad)


_DERIVATIVES: dict[str, Callable[..., Sequence[Expr]]] = {
    "add": lambda grad, y, a, b: (grad, grad),
    "mul": lambda grad, y, a, b: (grad * b, grad * a),
    "div": lambda grad, y, a, b: (grad / b, -grad * (y / b)),
    "where": lambda grad, y, condition, a, b: (grad, *_either(condition, grad)),
    "min": lambda grad, y, a, b: _either(less(b, a), grad)[::-1],
    "max": lambda grad, y, a, b: _either(less(a, b), grad)[::-1],
    "abs": lambda grad, y, x: (grad * where(less(0, x), 1.0, where(less(x, 0), -1.0, 0.0)),),
    "exp": lambda grad, y, x: (grad * y,),
    "log": lambda grad, y, x: (grad / x,),
    "sqrt": lambda grad, y, x: (grad / (y * 2),),
    "erf": lambda grad, y, x: (grad * apply("exp", -x * x) * (2 / math.sqrt(math.pi)),),
    "tanh": lambda grad, y, x: (grad * (-y * y + 1),),
    "sigmoid": lambda grad, y, x: (grad * y * (-y + 1),),
}
