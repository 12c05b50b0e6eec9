"""The input dists of all sharded collections, for one call of the model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torchrec import KeyedJaggedTensor

from compilepath._compat import shapes
from compilepath.distributed import streams
from compilepath.distributed.all_to_all import IdsAllToAll
from compilepath.distributed.finder import CallSite, FoundInputs
from compilepath.distributed.preprocessed import install_results
from compilepath.distributed.sources import LayoutChanged, ModelCall

if TYPE_CHECKING:
    from compilepath.distributed.model import Sharded


class SparseDataDist:
    """Runs on a side stream. The host reads the sizes from there, and so never waits for the running step."""

    def __init__(
        self,
        model: "Sharded",
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        arrived: streams.Event,
        under_ddp: bool,
    ) -> None:
        self._model, self._forward, self.arguments = model, forward, (args, kwargs)
        self._device, self._arrived, self._under_ddp = model.ranks.device, arrived, under_ddp
        self._begin(again=False)

    def _begin(self, again: bool) -> None:
        model, ready = self._model, self._arrived
        self._call, self._mode = ModelCall(*self.arguments, {}), model.mode()
        found = None if again else model.known_inputs(self._forward)
        if found is None:  # the search runs the model, so it belongs on the stream that trains it
            streams.receive(self.arguments, ready, self._device)
            found, ready = model.find_inputs(self._forward, self._call), streams.mark(self._device)
        with model.stream.current():
            streams.receive(self.arguments, ready, self._device)
            self._send_sizes(found)
            self._sent = streams.mark(self._device)

    def _send_sizes(self, found: FoundInputs) -> None:
        model, call = self._model, self._call
        self._sites, checks, error = found
        self._features: list[Any] = []
        outgoing = []
        try:
            with torch.no_grad():
                for collection, source in self._sites:
                    features = source.follow(call)
                    if not isinstance(features, KeyedJaggedTensor):
                        raise LayoutChanged(f"{source.text} is a {type(features).__name__}, not a KeyedJaggedTensor")
                    self._features.append(features)
                    outgoing.append(collection.input_dist.pack_features(features, model.pads()))
                for check, source in checks:
                    with suppress(LayoutChanged):
                        check(source.follow(call))
        except Exception as failure:  # it reaches the caller in this batch's turn, and the other ranks hear of it
            error = failure
        self._all_to_all = IdsAllToAll(model.sharding_group, [site.collection for site in self._sites], outgoing, error)

    def advance(self) -> None:
        with self._model.stream.current(), self._talking():
            self._all_to_all.advance()
            self._sent = streams.mark(self._device)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        """A collective that fails, as when a rank hangs, leaves this rank out of step."""
        try:
            yield
        except Exception as error:
            if not self._all_to_all.was_refused():
                self._model.note_failure(error)
            raise

    def _receive(self) -> None:
        """Hands all that the graph will read to the current stream."""
        if self._sent is not None:
            streams.receive((self._call, self._all_to_all.tensors()), self._sent, self._device)

    def __enter__(self) -> None:
        with ExitStack() as undo:
            self._model.take_over(undo, self._under_ddp)
            if self._mode != self._model.mode():
                self._begin(again=False)  # the model may read other inputs in this mode
            self.advance()
            if self._all_to_all.layout_changed_everywhere():
                self._begin(again=True)
                self.advance()
            self._receive()
            with self._talking():
                received = self._all_to_all.finish()
            for site, features, inputs in zip(self._sites, self._features, received):
                shapes.mark_dynamic((tensor, 0) for name, tensor in inputs.items() if _varies(name, site))
                vars(features)[site.collection.attribute] = SimpleNamespace(**inputs)
                undo.callback(vars(features).pop, site.collection.attribute, None)
            install_results(self._call.results.values(), undo)
            self._undo = undo.pop_all()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._undo.close()
        if error is not None:
            self._model.note_failure(error)


def _varies(name: str, site: CallSite) -> bool:
    is_fixed = "_extents_" in name or "_runs_" in name
    return not is_fixed and (site.collection.placement.pooled or "_offsets_" not in name)
