"""`compilepath.export`: traces a model into one program of ATen operators over flat tensors."""

import traceback
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from compilepath import frontend
from compilepath._compat import export as compat
from compilepath.compiler.nodes import OUR_FOLDER, TORCHS_FOLDER
from compilepath.errors import ExportError, InvalidBatchError
from compilepath.export import conversion, graph, sizes
from compilepath.export.arguments import CallSpec
from compilepath.export.exported import Exported
from compilepath.export.length import model_files, symbolic_len
from compilepath.export.outputs import plain_output
from compilepath.export.replica import Replica, replicate, unwrap
from compilepath.export.scope import tracing
from compilepath.export.torch_operators import Operators


def export(
    model: Callable[..., Any],
    example_args: Any,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    tables: Literal["int8", "int4", "fp16"] | None = None,
) -> Exported:
    """A snapshot of `model` in evaluation mode, for batches of any size, that runs with torch alone.

    Args:
        model: A module, a compiled module, a module's method or a function. It is left as it is.
        example_args: The positional arguments of one call, as a tuple.
        example_kwargs: That call's keyword arguments.
        tables: The type to store every embedding table in. `Exported.tables` gives the sizes and the errors.
    """
    stored_type = conversion.stored_type(tables)
    args = example_args if type(example_args) in (tuple, list) else (example_args,)
    frontend.install()
    model = unwrap(model)
    arguments = CallSpec(model, args, example_kwargs or {})
    example = arguments.flatten(args, example_kwargs or {})
    replica = replicate(model, stored_type)
    flat_model = _flat_model(replica, arguments)
    failure: Exception | None = None
    for attempt in sizes.attempts(arguments.fields, example):
        try:
            program = _trace(flat_model, attempt)
            taken = sizes.Sizes(arguments.fields, program)
            taken.check(example)
            taken.refuse_fixed_batch()
        except Exception as error:
            failure = error  # the last attempt is the closest to the example, so its error is the clearest
            continue
        if arguments.has_constant_members:
            _ignore_unread_members(flat_model, attempt, arguments, program)
        if tables is not None:
            replica.warn_of_float_tables(program)
        graph.own_constants(program)
        compat.spread_messages(program)
        program.example_inputs = tuple(tensor.clone() for tensor in example), {}
        exported = Exported(program, arguments, taken, replica.reports)
        graph.refuse_foreign_operators(exported.program)
        for limit in taken.limits():
            warnings.warn(f"compilepath: the program rejects batches unless {limit}", stacklevel=2)
        return exported
    if isinstance(failure, ExportError | InvalidBatchError):
        raise failure
    advice = _advice_on_branch(failure) if isinstance(failure, GuardOnDataDependentSymNode) else ""
    cause = f"{type(failure).__name__}: {failure}"
    raise ExportError(f"the model cannot be traced into one graph. {advice}{cause}") from failure


def _advice_on_branch(failure: Exception) -> str:
    """torch's own message names a line of ours."""
    frames = [
        each
        for each in traceback.extract_tb(failure.__traceback__)
        if not each.filename.startswith((OUR_FOLDER, TORCHS_FOLDER))
    ]
    where = "".join(f" ({each.filename}:{each.lineno})" for each in frames[-1:])
    return f"It depends on a tensor's contents{where}. In place of a branch, use torch.where or torch.cond. "


def _trace(flat_model: nn.Module, attempt: sizes.Attempt) -> ExportedProgram:
    with torch.inference_mode(False), torch.no_grad(), compat.sizes_from_zero():
        return torch.export.export(flat_model, attempt.tensors, dynamic_shapes=attempt.dynamic_shapes, strict=False)


def _ignore_unread_members(
    flat_model: nn.Module, attempt: sizes.Attempt, arguments: CallSpec, program: ExportedProgram
) -> None:
    """Traces again with stand-ins that record reads. If the model treats those differently, every constant is kept."""
    with suppress(Exception), arguments.ignoring_unread():
        again = _trace(flat_model, attempt)
        if again.graph_module.code != program.graph_module.code:
            raise ExportError("the model tells the stand-ins from its batch")
        torch.testing.assert_close(again.constants, program.constants, rtol=0, atol=0, equal_nan=True)


def _flat_model(replica: Replica, arguments: CallSpec) -> nn.Module:
    owner = getattr(replica.model, "__self__", replica.model)
    files = model_files(owner)

    def run(*tensors: Tensor) -> Any:
        with tracing(replica.quantised()), symbolic_len(files), Operators():
            args, kwargs = arguments.rebuild(tensors)
            return plain_output(replica.model(*args, **kwargs))

    # torch.export names the inputs after the parameters of `forward`.
    names = ", ".join(field.name for field in arguments.fields)
    forward = eval(f"lambda self, {names}: _run({names})", {"_run": run})
    flat_model = type("Flat", (nn.Module,), {"forward": forward})()
    if isinstance(owner, nn.Module):
        flat_model.model = owner
    return flat_model
