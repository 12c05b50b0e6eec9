"""`compilepath.CompiledAutogradPipeline`."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from compilepath._compat import torchrec_pipeline as gates
from compilepath.compiler.routes import Route
from compilepath.compiler.settings import Settings
from compilepath.distributed import streams, sync_copies
from compilepath.errors import InvalidBatchError
from compilepath.interrupts import deferred_interrupts
from compilepath.pipeline.windows import GatedAccumulation
from compilepath.runtime.accumulation import Accumulation
from compilepath.runtime.training import StartedBatch
from compilepath.step import Recipe, listed
from compilepath.wrapper import eager_module

_DEPTH = 3  # one batch computes, the next is on its way to other ranks, and the last on its way to the device

# `TrainPipelineSparseDist` takes these. They choose how it traces and schedules, and change no result.
_STOCK_TUNING = frozenset(
    {
        "apply_jit",
        "context_type",
        "pipeline_postproc",
        "enqueue_batch_after_forward",
        "enable_inplace_copy_batch",
        "free_features_storage_early",
        "clear_data_dist_inputs",
    }
)
# The stages of `TrainPipelineSparseDist`, which its subclasses and some loops call.
_STOCK_STAGES = frozenset(
    {
        "contexts",
        "copy_batch_to_gpu",
        "dequeue_batch",
        "enqueue_batch",
        "inplace_copy_batch_to_gpu",
        "register_backward_hook",
        "start_sparse_data_dist",
        "wait_sparse_data_dist",
    }
)


@dataclass
class _Turn:
    """A batch, or the error that the loader or the copy gave in its place."""

    batch: Any = None
    arrived: streams.Event = None
    error: Exception | None = None
    dist: StartedBatch | None = None


class CompiledAutogradPipeline:
    """Trains with a forward graph and a backward graph, while later batches are copied and distributed.

    The model, or `custom_model_fwd`, takes a batch and returns `(losses, output)`. The losses are summed. With
    `mode="reduce-overhead"`, a model without hooks trains in one graph, which is replayed as `compile_step`'s is.

    Args:
        model: Sharded or not.
        optimizer: One, several, None, or the optimizer of TorchRec's `GradientAccumulationWrapper`.
        device: Where batches are copied to.
        execute_all_batches: Whether the batches in flight train when the loader ends, or wait for the next one.
        custom_model_fwd: Called on a batch in place of the model.
        dmp_collection_sync_interval_batches: How often a `DMPCollection` averages its copies. None leaves it to you.
        kernels, mode, options: As in `compile_step`.
        stock_tuning: `TrainPipelineSparseDist`'s other arguments, which change no result and are ignored.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Iterable[Optimizer] | None,
        device: torch.device | str,
        execute_all_batches: bool = True,
        *,
        custom_model_fwd: Callable[[Any], Any] | None = None,
        dmp_collection_sync_interval_batches: int | None = 1,
        kernels: str = "auto",
        mode: str | None = None,
        options: dict[str, Any] | None = None,
        **stock_tuning: Any,
    ) -> None:
        if unknown := stock_tuning.keys() - _STOCK_TUNING:
            raise TypeError(f"CompiledAutogradPipeline got an unexpected keyword argument {min(unknown)!r}")
        self._settings, self._device = Settings.parse(kernels, mode, options), torch.device(device)
        self._executes_all, self._custom_forward = execute_all_batches, eager_module(custom_model_fwd)
        self._copier = streams.Copier(self._device)
        self._turns: deque[_Turn] = deque()
        self._outputs: list[Any] = []  # of a batch that trained while an interrupt waited
        self._loader: Iterator[Any] | None = None
        self._exhausted = False
        self._sync_interval, self._numbers = dmp_collection_sync_interval_batches, itertools.count()
        if self._custom_forward is eager_module(model):
            self._custom_forward = None
        self._build(model, optimizer)

    def _build(self, model: nn.Module, optimizer: Any) -> None:
        if isinstance(optimizer, Iterator):
            optimizer = list(optimizer)
        is_gated, custom = gates.is_gate(optimizer), self._custom_forward
        optimizers = listed(gates.behind(optimizer) if is_gated else optimizer)
        accumulation = GatedAccumulation(optimizer) if is_gated else Accumulation(1)

        def loss_fn(model: nn.Module, batch: Any) -> Any:
            losses, output = model(batch) if custom is None else custom(batch)
            if not torch.is_grad_enabled():
                return None, output
            loss = torch.sum(losses, dim=0)
            return loss * 2 if is_gated else loss, output  # see `GatedAccumulation`

        routes = tuple(Route) if self._settings.replays else (Route.TWO_GRAPHS,)
        self._trainer = Recipe(model, optimizers, loss_fn, None, self._settings, routes).new_trainer(accumulation)
        self._given_model, self._given_optimizer, self._accumulation = model, optimizer, accumulation

    def _rebuild(self, model: nn.Module, optimizer: Any) -> None:
        if self._accumulation.is_waiting():
            raise RuntimeError("the pipeline's model or optimizer cannot be replaced inside an accumulation window")
        self._trainer.check()
        self._drop_dists()
        self._build(model, optimizer)

    # TorchRec's wrappers and example loops read and set these two.

    @property
    def _model(self) -> nn.Module:
        return self._given_model

    @_model.setter
    def _model(self, model: nn.Module) -> None:
        self.attach(model)

    @property
    def _optimizer(self) -> Any:
        return self._given_optimizer

    @_optimizer.setter
    def _optimizer(self, optimizer: Any) -> None:
        if optimizer is not self._given_optimizer:
            self._rebuild(self._model, optimizer)

    @property
    def batches(self) -> tuple[Any, ...]:
        """Those in flight, on the device. The first is the next to train."""
        turns = self._batches()
        for turn in turns:
            streams.receive(turn.batch, turn.arrived, self._device)
        return tuple(turn.batch for turn in turns)

    def progress(self, dataloader_iter: Iterator[Any]) -> Any:
        """Trains on the next batch, or under `model.eval()` evaluates it, and returns the model's output, detached.

        Raises `StopIteration` when no batch is left. Batches read ahead from an earlier iterator come first.
        """
        if not self._outputs:
            with deferred_interrupts():
                self._outputs.append(self._take_turn(dataloader_iter))
        return self._outputs.pop()

    def fill_pipeline(self, dataloader_iter: Iterator[Any]) -> None:
        """Reads ahead, as `progress` does first."""
        with deferred_interrupts():
            self._read_ahead(dataloader_iter)

    def detach(self) -> nn.Module:
        """Returns the model, which the pipeline never changed. Batches that were read ahead keep their turns."""
        self._trainer.check()
        return self._model

    def attach(self, model: nn.Module | None = None, sparse_dist: bool = True) -> None:
        """Goes on with this model, or with the same one. `sparse_dist` changes no result, and is ignored."""
        if model is not None and eager_module(model) is not eager_module(self._model):
            self._rebuild(model, self._optimizer)

    def reset(self) -> None:
        """Forgets the batches that were read ahead."""
        self._drop_dists()
        self._turns.clear()
        self._outputs.clear()
        self._loader, self._exhausted, self._numbers = None, False, itertools.count()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(
            "a CompiledAutogradPipeline cannot be copied or pickled: it holds compiled graphs and batches in flight. "
            "Copy the model and its optimizer together, and make a new pipeline for them."
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            if name in _STOCK_STAGES:
                raise AttributeError(
                    f"CompiledAutogradPipeline has no {name}: its stages are not TrainPipelineSparseDist's. Call "
                    "progress, and register any gradient hooks on the model."
                )
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _take_turn(self, loader: Iterator[Any]) -> Any:
        self._read_ahead(loader)
        if self._turns and self._turns[0].error is not None:
            raise self._turns.popleft().error  # type: ignore[misc]
        if not self._turns or (self._exhausted and not self._executes_all and len(self._batches()) < _DEPTH):
            self._trainer.check()
            self._exhausted = False  # the same iterator may have more next time, as with persistent workers
            raise StopIteration
        # A GPU gets this step before the host waits for anything that comes after the last one.
        on_gpu = self._device.type == "cuda"
        self._distribute_ahead(ids=1 if on_gpu else 2, sizes=2 if on_gpu else 3)
        turn = self._turns.popleft()
        if turn.error is not None:
            raise turn.error
        output = self._compute(turn)
        self._distribute_ahead(ids=1, sizes=1)
        return output

    def _compute(self, turn: _Turn) -> Any:
        streams.receive(turn.batch, turn.arrived, self._device)
        trains, window, number = self._model.training, self._accumulation, next(self._numbers)
        try:
            with window.batch() if trains and isinstance(window, GatedAccumulation) else contextlib.nullcontext():
                output = self._trainer.finish(turn.dist, (turn.batch,), {}, trains)[1]
        except (KeyboardInterrupt, SystemExit):  # from the model's code, or a signal repeated to stop a compilation
            self._turns.appendleft(turn)
            raise
        if trains and self._sync_interval and number % self._sync_interval == 0:
            sync_copies(self._model)
        return output

    def _read_ahead(self, loader: Iterator[Any]) -> None:
        if loader is not self._loader:
            self._loader, self._exhausted = loader, False
        # Errors take no batch's place, so a rank that meets one keeps in step with the others.
        while len(self._batches()) < _DEPTH and len(self._turns) < 2 * _DEPTH and not self._exhausted:
            try:
                self._copier.release_source()
                batch = next(loader, None)
                self._exhausted = batch is None
                if batch is not None:
                    self._turns.append(_Turn(*self._copier.send(batch)))
            except Exception as error:
                self._turns.append(_Turn(error=error))

    def _batches(self) -> list[_Turn]:
        return [turn for turn in self._turns if turn.error is None]

    def _distribute_ahead(self, ids: int, sizes: int) -> None:
        """Sees to it that this many of the coming batches have sent their ids, and this many their sizes."""
        for place, turn in enumerate(self._batches()[:sizes] if self._trainer.training.sharded else ()):
            try:
                turn.dist = turn.dist or self._trainer.start((turn.batch,), {}, turn.arrived)
                if turn.dist and place < ids:
                    turn.dist.advance()
            except Exception as error:
                turn.error = error

    def _drop_dists(self) -> None:
        """Each is finished first, so that every rank has run the same collectives."""
        for turn in self._turns:
            dist, turn.dist = turn.dist, None
            if dist is not None:
                with contextlib.suppress(InvalidBatchError), dist:
                    pass
