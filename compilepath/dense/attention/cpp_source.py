"""Writes a score program as C++. Each step is a loop of its own over a tile's keys, which any compiler vectorises."""

import math
from collections.abc import Sequence

from compilepath.dense.attention.program import Program, Step

_TYPES = {"bool": "flag", "int32": "int32", "int64": "int64", "float32": "float32"}
_STORED = {"bool": "uint8_t", "int64": "int64", "float32": "float32"}
_INFIX = {"add": "+", "mul": "*", "div": "/", "less": "<", "equal": "=="}
_VARIABLES = {
    "sample": "tile.sample",
    "head": "tile.head",
    "query": "tile.first_query + row",
    "key": "min_of<int32>(lane, tile.keys - 1) + tile.first_key",
    "score": "scores[row * KEYS + lane]",
    "weight_grad": "grads[row * KEYS + lane]",
    "log_sum": "tile.log_sums[row]",
    "row_grad": "tile.row_grads[row]",
}


def source(program: Program) -> str:
    writer = _Writer(program.steps)
    forward = [f"EACH_KEY {_VARIABLES['score']} = {writer.name(program.result)};"]
    backward = [
        f"EACH_KEY {_VARIABLES['score']} = {writer.name(program.weight)};",
        f"EACH_KEY {_VARIABLES['weight_grad']} = {writer.name(program.score_grad)};",
    ]
    for operand, address, grad in program.learned:
        place = f"tile.operands[{operand}].grad_offset + in_range({writer.name(address)}, tile.operands[{operand}])"
        backward.append(
            f"for (int lane = 0; lane < tile.keys; ++lane) tile.operand_grads[{place}] += {writer.name(grad)};"
        )
    return f"""
static void weigh(const Tile& given, float* __restrict scores) {{
{writer.body(program.needed_for(program.result), forward)}
}}

static void differentiate(const Tile& given, float* __restrict scores, float* __restrict grads) {{
{writer.body(program.needed_for_gradients(), backward)}
}}
"""


class _Writer:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._by_row, self._by_lane = self._varying_with("row"), self._varying_with("lane")

    def _varying_with(self, loop: str) -> set[int]:
        found: set[int] = set()
        for number, step in enumerate(self._steps):
            if found.intersection(step.args) or (step.op == "variable" and loop in _VARIABLES.get(step.value, "")):
                found.add(number)
        return found

    def name(self, number: int) -> str:
        return f"t{number}[lane]" if number in self._by_lane else f"t{number}"

    def body(self, needed: Sequence[int], stores: Sequence[str]) -> str:
        once = [self._statement(number) for number in needed if number not in self._by_row]
        each_row = [*(self._statement(number) for number in needed if number in self._by_row), *stores]
        loop = ["for (int row = 0; row < tile.queries; ++row) {", *(f"  {line}" for line in each_row), "}"]
        return "\n".join(f"  {line}" for line in ("const Tile tile = given;", *once, *loop))

    def _statement(self, number: int) -> str:
        step = self._steps[number]
        if number in self._by_lane:
            return f"alignas(64) {_TYPES[step.type]} t{number}[KEYS]; EACH_KEY t{number}[lane] = {self._value(step)};"
        return f"const {_TYPES[step.type]} t{number} = {self._value(step)};"

    def _value(self, step: Step) -> str:
        names = list(map(self.name, step.args))
        if step.op == "constant":
            return _literal(step.value)
        if step.op == "variable":
            return f"tile.sizes[{step.value}]" if isinstance(step.value, int) else _VARIABLES[step.value]
        if step.op == "load":
            operand = f"tile.operands[{step.value}]"
            return f"((const {_STORED[step.type]}*){operand}.data)[in_range({names[0]}, {operand})]"
        if step.op == "polynomial":
            products = ([f"({step.type}){_literal(c)}", *map(self.name, factors)] for c, factors in step.value)
            return " + ".join(map(" * ".join, products))
        if step.op == "where":
            return "{} ? {} : {}".format(*names)
        if step.op in ("to_float", "to_int", "detach"):
            return names[0]
        if step.op in _INFIX:
            return f" {_INFIX[step.op]} ".join(names)
        widest = max(self._steps[each].type for each in step.args)
        return f"{step.op}_of({', '.join(f'({widest}){name}' for name in names)})"


def _literal(number: float) -> str:
    if not isinstance(number, float):
        return f"{int(number) % 2**64}ull" if abs(number) >= 2**31 else str(int(number))
    if math.isfinite(number):
        return f"{number.hex()}f"
    return "NOT_A_NUMBER" if math.isnan(number) else "INF" if number > 0 else "-INF"
