"""A model's output in types that a process with only torch can load."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import SymBool, SymFloat, SymInt, Tensor

from compilepath.errors import ExportError
from compilepath.export.fields import torchrec_types


def plain_output(output: Any) -> Any:
    """What an exported program returns where the model returns `output`."""
    if output is None or isinstance(output, Tensor | bool | int | float | SymInt | SymFloat | SymBool):
        return output
    if (torchrec := torchrec_types()) and (converted := torchrec.plain_output(output)) is not None:
        return converted
    if isinstance(output, Mapping):
        return {key: plain_output(value) for key, value in output.items()}
    if isinstance(output, list | tuple):
        members = [plain_output(value) for value in output]
        return members if isinstance(output, list) else tuple(members)
    if dataclasses.is_dataclass(output):
        return {field.name: plain_output(getattr(output, field.name)) for field in dataclasses.fields(output)}
    raise ExportError(f"the model returns a {type(output).__name__}; return tensors, in tuples, lists or dicts")
