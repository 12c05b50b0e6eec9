"""Copies a table into an export, in the type that was asked for, a chunk at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from compilepath.embedding.quantised import decode, encode
from compilepath.embedding.spec import TableSpec
from compilepath.errors import ExportError
from compilepath.kernels.storage import INT2, INT4, INT8, Storage

_CHOICES = {"int8": INT8, "int4": INT4, "fp16": torch.float16}
_NAMES = {dtype: name for name, dtype in _CHOICES.items()}
_NAMES |= {INT2: "int2", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}
_CHUNK = 2**18  # elements; the temporaries stay in cache


class TableReport(NamedTuple):
    name: str
    dtype: str
    bytes: int
    bytes_in_model: int
    max_error: float  # of any element
    address: int  # of the table in the model


def stored_type(tables: object) -> torch.dtype | None:
    """For `export`'s argument."""
    if tables is not None and not (isinstance(tables, str) and tables in _CHOICES):
        raise ValueError(f"tables must be None or one of {', '.join(map(repr, _CHOICES))}, not {tables!r}")
    return None if tables is None else _CHOICES[str(tables)]


def copy_rows(spec: TableSpec, source: Tensor, target: Tensor, storage: Storage) -> TableReport:
    """`source` has a row of floats, or of bytes as `spec.storage` says, for each row of `target`."""
    name, error = _NAMES.get(storage.dtype, str(storage.dtype)), 0.0
    if (spec.storage or source).dtype != storage.dtype:
        step = max(1, _CHUNK // spec.dim)
        for first in range(0, len(source), step):
            chunk = source[first : first + step]
            values = decode(chunk, spec.storage, spec.dim) if spec.storage else chunk.float()
            rows = encode(values, storage)
            errors = (decode(rows, storage, spec.dim) - values).abs_().amax(1)
            if not errors.isfinite().all():
                row = int((~errors.isfinite()).nonzero()[0])
                cause = "a NaN" if values[row].isnan().any() else "a value too large for float16"
                raise ExportError(f"table {spec.name!r} cannot be stored as {name}: row {first + row} has {cause}")
            target[first : first + step].view(torch.uint8).copy_(rows)
            error = max(error, float(errors.max()))
    elif spec.storage:
        target.view(torch.uint8).copy_(source[:, : storage.row_bytes])
    else:
        target.copy_(source)
    return TableReport(spec.name, name, target.nbytes, source.nbytes, error, source.data_ptr())
