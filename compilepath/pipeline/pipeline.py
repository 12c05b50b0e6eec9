"""`compilepath.CompiledAutogradPipeline`."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from compilepath.distributed import Exchange
from compilepath.errors import InvalidBatchError
from compilepath.graph.accumulation import Accumulation
from compilepath.graph.plan import Training
from compilepath.graph.settings import Settings
from compilepath.pipeline.transfer import Transfer
from compilepath.step import Step, listed
from compilepath.wrapper import eager_module

_DEPTH = 3  # one batch computes, the next is on its way to other ranks, and the last on its way to the device

# `TrainPipelineSparseDist` takes these. They choose how it traces and schedules, and change no result.
_STOCK_TUNING = frozenset(
    {
        "apply_jit",
        "context_type",
        "pipeline_postproc",
        "dmp_collection_sync_interval_batches",
        "enqueue_batch_after_forward",
        "enable_inplace_copy_batch",
        "free_features_storage_early",
        "clear_data_dist_inputs",
    }
)


@dataclass
class _Turn:
    """A batch, or the error that the loader or the copy gave in its place."""

    batch: Any = None
    arrived: "torch.cuda.Event | None" = None
    error: Exception | None = None
    exchange: Exchange | None = None
    advanced: bool = False
    exchanged: "torch.cuda.Event | None" = None


class CompiledAutogradPipeline:
    """Trains with a forward graph and a backward graph, while later batches are copied and distributed.

    The model, or `custom_model_fwd`, takes a batch and returns `(losses, output)`. The losses are summed.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Iterable[Optimizer] | None,
        device: torch.device | str,
        execute_all_batches: bool = True,
        *,
        custom_model_fwd: Callable[[Any], Any] | None = None,
        kernels: str = "auto",
        options: dict[str, Any] | None = None,
        **stock_tuning: Any,
    ) -> None:
        if unknown := stock_tuning.keys() - _STOCK_TUNING:
            raise TypeError(f"CompiledAutogradPipeline got an unexpected keyword argument {min(unknown)!r}")
        self._optimizers, self._settings = listed(optimizer), Settings.parse(kernels, None, options)
        self._executes_all, self._custom_forward = execute_all_batches, eager_module(custom_model_fwd)
        self._transfer = Transfer(torch.device(device))
        self._turns: deque[_Turn] = deque()
        self._loader: Iterator[Any] | None = None
        self._exhausted = False
        self._model = model
        self._step = self._new_step()

    def _new_step(self) -> Step:
        custom = None if self._custom_forward is eager_module(self._model) else self._custom_forward

        def loss_fn(model: nn.Module, batch: Any) -> Any:
            losses, output = model(batch) if custom is None else custom(batch)
            return torch.sum(losses, dim=0) if torch.is_grad_enabled() else None, output

        training = Training(self._optimizers, None, Accumulation(1))
        return Step(eager_module(self._model), loss_fn, training, self._settings, captures=True)

    def progress(self, dataloader_iter: Iterator[Any]) -> Any:
        """Trains on the next batch, or under `model.eval()` evaluates it, and returns the model's output, detached.

        Raises `StopIteration` when no batch is left. Batches read ahead from an earlier iterator come first.
        """
        self._read_ahead(dataloader_iter)
        if self._turns and self._turns[0].error is not None:
            raise self._turns.popleft().error  # type: ignore[misc]
        if not self._turns or (self._exhausted and not self._executes_all and len(self._batches()) < _DEPTH):
            self._step.check()
            raise StopIteration
        self._exchange_ahead()
        turn = self._turns.popleft()
        if turn.error is not None:
            raise turn.error
        self._transfer.receive(turn.batch, turn.arrived)
        self._transfer.receive(None, turn.exchanged)
        return self._step._finish(turn.exchange, (turn.batch,), {}, trains=self._model.training)[1]

    def detach(self) -> nn.Module:
        """Returns the model, which the pipeline never changed. Batches that were read ahead keep their turns."""
        self._step.check()
        return self._model

    def attach(self, model: nn.Module | None = None) -> None:
        """Goes on with this model, or with the same one."""
        if model is not None and eager_module(model) is not eager_module(self._model):
            self._drop_exchanges()
            self._model = model
            self._step = self._new_step()

    def reset(self) -> None:
        """Forgets the batches that were read ahead."""
        self._drop_exchanges()
        self._turns.clear()
        self._loader, self._exhausted = None, False

    def _read_ahead(self, loader: Iterator[Any]) -> None:
        if loader is not self._loader:
            self._loader, self._exhausted = loader, False
        # Errors take no batch's place, so a rank that meets one keeps in step with the others.
        while len(self._batches()) < _DEPTH and len(self._turns) < 2 * _DEPTH and not self._exhausted:
            try:
                batch = next(loader, None)
                self._exhausted = batch is None
                if batch is not None:
                    self._turns.append(_Turn(*self._transfer.send(batch)))
            except Exception as error:
                self._turns.append(_Turn(error=error))

    def _batches(self) -> list[_Turn]:
        return [turn for turn in self._turns if turn.error is None]

    def _exchange_ahead(self) -> None:
        """The last batch sends its sizes, and the one before it, whose sizes have had a step to arrive, its ids."""
        for place, turn in enumerate(self._batches() if self._step._sharded else ()):
            try:
                with self._transfer.exchanging(turn.batch, turn.arrived):
                    turn.exchange = turn.exchange or self._step._start((turn.batch,), {})
                    if turn.exchange and place < _DEPTH - 1 and not turn.advanced:
                        turn.advanced = True
                        turn.exchange.advance()
                        turn.exchanged = self._transfer.mark()
            except Exception as error:
                turn.error = error

    def _drop_exchanges(self) -> None:
        """Each is finished first, so that every rank has run the same collectives."""
        for turn in self._turns:
            exchange, turn.exchange, turn.advanced = turn.exchange, None, False
            if exchange is not None:
                with contextlib.suppress(InvalidBatchError), exchange:
                    pass
