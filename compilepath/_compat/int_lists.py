"""Lets a trace take a list of lists of ints as one tensor, with no guard and no symbol for its elements."""

import dataclasses
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from compilepath._compat.probe import require
from compilepath._compat.tracing import comptime, translator_of, untraced

_ChainedSource = object if TYPE_CHECKING else require("torch._guards:ChainedSource")
_VariableBuilder = require("torch._dynamo.variables.builder:VariableBuilder")
_GetItemSource = require("torch._dynamo.source:GetItemSource")
_call_function = require("torch._dynamo.bytecode_transformation:create_call_function")
_record_size = require("torch._dynamo.pgo:process_automatic_dynamic")
_scalar_entry = require("torch._dynamo.pgo:FrameStateSizeEntry.make_scalar")
_RestartAnalysis = require("torch._dynamo.exc:RestartAnalysis")
_install_guard = require("torch._dynamo.guards:install_guard")
_SEQUENCE_LENGTH = require("torch._dynamo.guards:GuardBuilder.SEQUENCE_LENGTH")


@untraced
def convert(rows: list[list[int]]) -> Tensor:
    return torch.tensor(rows, dtype=torch.int64, device="cpu")


@dataclasses.dataclass(frozen=True)
class _Converted(_ChainedSource):  # type: ignore[valid-type, misc]
    @property
    def _name_template(self) -> str:
        return "as_tensor({0})"

    def reconstruct(self, codegen: Any) -> None:
        codegen.add_push_null(lambda: codegen.load_import_from(__name__, "convert"))
        codegen(self.base)  # type: ignore[attr-defined]
        codegen.extend_output(_call_function(1, False))


def as_tensor(rows: list[list[int]]) -> Tensor:
    """Inside a trace."""
    result = None
    comptime(_as_tensor)
    return torch.tensor(rows, dtype=torch.int64, device="cpu") if result is None else result


def _as_tensor(context: Any) -> None:
    translator = translator_of(context)
    output, variable = translator.output, translator.symbolic_locals["rows"].realize()
    source = variable.source
    if source is None or any(
        output.side_effects.is_modified(each.realize()) for each in (variable, *variable.items) if each.is_realized()
    ):
        return
    rows = output.resolve_source_value(source) if hasattr(output, "resolve_source_value") else _evaluate(output, source)
    if not rows or any(len(row) != len(rows[0]) or any(type(size) is not int for size in row) for row in rows):
        return
    _make_elements_dynamic(translator, source, rows, any(row.is_realized() for row in variable.items))
    # The first row's length fixes the shape: ragged rows fail to convert.
    _install_guard(_GetItemSource(source, 0).make_guard(_SEQUENCE_LENGTH))
    guards = output.guards.inner
    before = set(guards)
    translator.symbolic_locals["result"] = _VariableBuilder(translator, _Converted(source))(convert(rows))  # type: ignore[call-arg]
    for guard in [guard for guard in guards if guard not in before]:
        guards.discard(guard)  # Dynamo cannot evaluate this source, and the guards on the list cover it
    getattr(output.guards, "source_to_guards", {}).pop(_Converted(source), None)  # type: ignore[call-arg]


def _evaluate(output: Any, source: Any) -> Any:
    return eval(source.name, {"L": output.local_scope, "G": output.global_scope})


def _make_elements_dynamic(translator: Any, source: Any, rows: list[list[int]], already_read: bool) -> None:
    """Elements that the model reads itself become symbols at once, not each when it is first seen to change."""
    for index, row in enumerate(rows):
        for rank in range(len(row)):
            name = _GetItemSource(_GetItemSource(source, index), rank).name
            for seen in (-1, -2):
                _record_size(translator.output.root_tx, name, _scalar_entry(seen))
    restarted = vars(translator.speculation_log).setdefault("compilepath_restarted", set())
    if already_read and source.name not in restarted:
        restarted.add(source.name)
        translator.speculation_log.clear()
        raise _RestartAnalysis(restart_reason="batch sizes are dynamic")
