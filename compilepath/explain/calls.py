"""Turns what the user gave as `batches` into the arguments of calls."""

import copy
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any

from torch import Tensor, nn

from compilepath._compat.torchrec_sharded import WRAPPED
from compilepath.distributed import sharded_model
from compilepath.frontend.inputs import varying_dims
from compilepath.frontend.survey import Finding, survey
from compilepath.snapshot import restored

CallArgs = tuple[Any, ...]
_UNDER_DMP = re.compile(rf"{WRAPPED}(\.module\b)?\.?")  # a state dict leaves these wrappers out too


class CallTarget:
    """A model, and how it is called."""

    def __init__(self, model: Any, loss_fn: Callable[..., Any] | None, kernels: str = "auto") -> None:
        self.model, self.loss_fn = model, loss_fn
        self.owner = getattr(model, "__self__", model)
        self.sharded = sharded_model(self.owner, kernels)
        if self.sharded is not None and self.sharded.needs_eager:
            raise TypeError("the model is under fully_shard, whose state cannot be put back; pass it without that")
        try:
            signature = inspect.signature(loss_fn or (model.forward if isinstance(model, nn.Module) else model))
            self._parameters = list(signature.parameters.values())[loss_fn is not None :]
        except (TypeError, ValueError):
            self._parameters = []

    @property
    def function(self) -> Callable[..., Any]:
        model, loss_fn = self.model, self.loss_fn
        return model if loss_fn is None else lambda *args: loss_fn(model, *args)

    @contextmanager
    def restored(self, *others: Any, optimizer_state: bool = True) -> Iterator[None]:
        """As `snapshot.restored`. A reducer cannot be put back, so `DistributedDataParallel` will make a new one."""
        rest = self.sharded.rest if self.sharded else lambda: None
        rest()
        with restored(self.owner, *others, optimizer_state=optimizer_state):
            try:
                yield
            finally:
                rest()

    def on_any_rank(self, problem: str) -> str:
        """This rank's problem, or else another's, so that all ranks go on alike."""
        if self.sharded is None:
            return problem
        found = enumerate(self.sharded.ranks.gather(problem))
        return problem or next((f"on rank {rank}, {each}" for rank, each in found if each), "")

    def named_modules(self) -> list[tuple[str, nn.Module]]:
        found = self.owner.named_modules() if isinstance(self.owner, nn.Module) else ()
        return [(_UNDER_DMP.sub("", path), module) for path, module in found]

    def survey(self, kernels: str = "auto") -> list[Finding]:
        found = survey(self.owner, kernels) if isinstance(self.owner, nn.Module) else ()
        return [each._replace(path=_UNDER_DMP.sub("", each.path)) for each in found]

    def argument_name(self, position: int) -> str:
        named = [each.name for each in self._parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        return named[position] if position < len(named) else f"args[{position}]"

    def is_one_batch(self, batches: Any) -> bool:
        """A list, a loader or an iterator holds several. A tuple is one call's arguments, if the model can take it."""
        if type(batches) is tuple:
            return self._takes(len(batches))
        record = isinstance(batches, Tensor | Mapping | tuple) or is_dataclass(batches)
        return record or not isinstance(batches, Iterable)

    def calls(self, batches: Any) -> list[CallArgs]:
        calls = [self._arguments(batch) for batch in ([batches] if self.is_one_batch(batches) else batches)]
        if not calls:
            raise ValueError("batches is empty: give at least one")
        return calls

    def _arguments(self, batch: Any) -> CallArgs:
        if type(batch) is tuple:
            return batch if self._takes(len(batch)) or not self._takes(1) else (batch,)
        # A DataLoader collates a tuple into a list.
        return tuple(batch) if isinstance(batch, list | tuple) and not self._takes(1) else (batch,)

    def _takes(self, count: int) -> bool:
        try:
            inspect.Signature(self._parameters).bind(*range(count))
        except TypeError:
            return not self._parameters
        return True


def copied(arguments: CallArgs) -> CallArgs:
    """A model may write to its batch, and TorchRec's getters cache on it, which changes what later graphs guard."""
    computed = {id(t): t.detach().clone().requires_grad_() for t, _ in varying_dims(arguments) if not t.is_leaf}
    return copy.deepcopy(arguments, computed)
