"""An exported model and the two files it can be written to."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from compilepath._compat import export as compat
from compilepath.export.arguments import CallSpec
from compilepath.export.conversion import TableReport
from compilepath.export.graph import transpose_linear_weights
from compilepath.export.kernels import use_aten, use_kernels
from compilepath.export.sizes import Sizes

_DESCRIPTION = "inputs.json"


class Exported:
    """`program` takes the tensors that `flatten` returns, which `inputs` describes."""

    def __init__(self, traced: ExportedProgram, arguments: CallSpec, sizes: Sizes, tables: list[TableReport]) -> None:
        self._traced, self._arguments, self._sizes, self._tables = traced, arguments, sizes, tables
        self.program = compat.edited_copy(traced, use_aten)

    @property
    def inputs(self) -> list[dict[str, Any]]:
        """Each input's name, dtype, shape and, for keyed features, key order. Both files carry this as JSON."""
        return [
            {"name": field.name, "dtype": str(field.dtype).removeprefix("torch."), "shape": list(shape)}
            | ({} if field.keys is None else {"keys": list(field.keys)})
            for field, shape in zip(self._arguments.fields, self._sizes.shapes)
        ]

    @property
    def tables(self) -> list[dict[str, Any]]:
        """Each table's name, dtype, bytes here and in the model, and the largest error that `tables=` gave it."""
        return [{key: value for key, value in each._asdict().items() if key != "address"} for each in self._tables]

    def flatten(self, /, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """The program's inputs for a call of the model. Keys are put in the exported order, and extra keys dropped.

        Args:
            *args: The call's positional arguments, with the structure of the example's.
            **kwargs: Its keyword arguments.
        """
        tensors = self._arguments.flatten(args, kwargs)
        self._sizes.check(tensors)
        return tensors

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file for `torch.export.load`.

        Args:
            path: The file, which is replaced atomically.
        """
        with _replacing(path) as draft, compat.weights_written_in_place():
            torch.export.save(self.program, draft, extra_files={_DESCRIPTION: json.dumps(self.inputs)})

    def package(self, path: str | os.PathLike[str], dense_kernels: bool = True) -> None:
        """Compiles the program for this kind of machine, into a file for `torch._inductor.aoti_load_package`.

        Args:
            path: The file, which is replaced atomically.
            dense_kernels: Whether our CPU kernels run the float32 linear layers. Otherwise torch's do.
        """
        conditions = {test: self._sizes.spell(test) for test in self._sizes.conditions}
        checks = compat.checking_inputs(self.inputs, conditions, self._sizes.sources)
        with compat.turn, _replacing(path) as draft, checks:
            module = self._traced.module(check_guards=False)  # the package gets checks of its own
            use_kernels(module.graph, dense_kernels)
            module.recompile()
            transpose_linear_weights(module)
            compat.compile_package(
                module, self.program.example_inputs[0], draft, {_DESCRIPTION: json.dumps(self.inputs)}
            )


@contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[str]:
    """A server that watches `path` sees the old file or the new one, never a part."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".compilepath-") as folder:
        draft = os.path.join(folder, "model.pt2")
        yield draft
        with open(draft, "rb") as file:
            os.fsync(file.fileno())
        os.replace(draft, target)
