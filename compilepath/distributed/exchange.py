"""The id exchange for one call of a sharded model."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torchrec import KeyedJaggedTensor

from compilepath._compat import shapes
from compilepath.adapters.inputs import varying_dims
from compilepath.adapters.torchrec_batch import key_order, raw_bags
from compilepath.distributed.finder import Found, Site
from compilepath.distributed.preprocessed import install_results
from compilepath.distributed.steps import Call, Lost
from compilepath.distributed.transfer import Failure, Ranks, Status, Transfer
from compilepath.errors import InvalidBatchError


class Model(Protocol):
    ranks: Ranks

    def mode(self) -> object: ...

    def inputs(self, forward: Callable[..., Any], call: Call, again: bool) -> Found: ...

    def take_over(self, undo: ExitStack, under_ddp: bool) -> None: ...

    def note_failure(self, error: BaseException) -> None: ...


class CallExchange:
    def __init__(
        self, model: Model, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], under_ddp: bool
    ) -> None:
        self._model, self._forward, self._arguments = model, forward, (args, kwargs)
        self._under_ddp = under_ddp
        self._stream: Any = None
        self._begin(again=False)

    def _begin(self, again: bool) -> None:
        model = self._model
        call = self._call = Call(*self._arguments, {})
        self._mode = model.mode()
        self._sites, checks, error = model.inputs(self._forward, call, again)
        self._features: list[Any] = []
        outgoing, failure = [], None if error is None else Failure(Status.BAD, error)
        try:
            with torch.no_grad():
                for site in self._sites if error is None else ():
                    features = site.step.follow(call)  # type: ignore[union-attr]
                    if not isinstance(features, KeyedJaggedTensor):
                        raise Lost(f"{site.step} is a {type(features).__name__}, not a KeyedJaggedTensor")
                    self._features.append(features)
                    raw = raw_bags(features, site.port.placement.layout.weighted)
                    outgoing.append(site.port.sender.pack(key_order(features), raw))
                for check, step in checks:
                    with suppress(Lost):
                        check(step.follow(call))
        except Lost as lost:
            failure = Failure(Status.LOST, InvalidBatchError(*lost.args))
        except Exception as other:  # it reaches the caller in this batch's turn, and the other ranks hear of it
            failure = Failure(Status.BAD, other)
        self._transfer = Transfer(model.ranks, [site.port for site in self._sites], outgoing, failure)
        self._note_stream()

    def _note_stream(self) -> None:
        device = self._model.ranks.device
        if device.type == "cuda":
            self._stream, self._done = torch.cuda.current_stream(device), torch.cuda.Event()
            self._done.record(self._stream)

    def _join_stream(self) -> None:
        """The stages may run on different streams."""
        if self._stream is not None and (stream := torch.cuda.current_stream(self._stream.device)) != self._stream:
            stream.wait_event(self._done)
            results = [tensor for tensor, _ in varying_dims([each.value for each in self._call.results.values()])]
            for tensor in (*self._transfer.tensors(), *results):
                if tensor.is_cuda:
                    tensor.record_stream(stream)

    def advance(self) -> None:
        self._join_stream()
        self._transfer.advance()
        self._note_stream()

    def __enter__(self) -> None:
        with ExitStack() as undo:
            self._model.take_over(undo, self._under_ddp)
            self._join_stream()
            if self._mode != self._model.mode():
                self._begin(again=False)  # the model may read other inputs in this mode
            if self._transfer.is_lost_everywhere():
                self._begin(again=True)
            for site, features, inputs in zip(self._sites, self._features, self._transfer.finish()):
                shapes.mark_dynamic((tensor, 0) for name, tensor in inputs.items() if _varies(name, site))
                vars(features)[site.port.attribute] = SimpleNamespace(**inputs)
                undo.callback(vars(features).pop, site.port.attribute, None)
            install_results(self._call.results.values(), undo)
            self._undo = undo.pop_all()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._undo.close()
        if error is not None:
            self._model.note_failure(error)


def _varies(name: str, site: Site) -> bool:
    return "_slots_" not in name and (site.port.placement.pooled or "_offsets_" not in name)
