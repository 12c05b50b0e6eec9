"""Carries ids between ranks in two collectives: their counts and the batch's status first, then the ids."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from compilepath.distributed.collection import ShardedCollection
from compilepath.distributed.input_dist import Message, Outgoing
from compilepath.distributed.spans import upload
from compilepath.errors import InvalidBatchError


class Ranks(NamedTuple):
    group: Any
    size: int
    own: int
    device: torch.device

    def gather(self, value: Any) -> list[Any]:
        """Every rank's small Python value. It waits for them all."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values


class Status(IntEnum):
    VALID = 0
    BAD = 1
    LOST = 2  # the batch is not laid out as the one that was traced


class Failure(NamedTuple):
    status: Status
    error: Exception


def raise_everywhere(ranks: Ranks, error: Exception | None) -> None:
    """For when some rank is known to have an error. That rank raises its own, and the others say whose it was."""
    texts = ranks.gather(None if error is None else str(error) or type(error).__name__)
    if error is not None:
        raise error
    rank = next(rank for rank, text in enumerate(texts) if text is not None)
    raise InvalidBatchError(f"on rank {rank}, {texts[rank]}")


class IdsAllToAll:
    """The ids for some calls of sharded collections. With a `failure`, this rank only tells the others."""

    def __init__(
        self,
        ranks: Ranks,
        collections: Sequence[ShardedCollection],
        outgoing: Sequence[Outgoing],
        failure: Failure | None,
    ) -> None:
        self._ranks, self._collections, self._outgoing, self._failure = ranks, collections, outgoing, failure
        self._widths = [max(map(len, collection.placement.pieces)) for collection in collections]
        self._statuses: list[int] | None = None
        self._work: Any = None
        self._alone = ranks.size == 1
        if self._alone:
            self._statuses = [Status.VALID if failure is None else failure.status]
            return
        header = np.zeros((ranks.size, 2, 1 + sum(self._widths)), dtype=np.int64)
        if failure is not None:
            header[:, 0, 0] = failure.status
        else:
            at = 1
            for each, dim in zip(outgoing, self._widths):
                for rank, message in enumerate(each.messages):
                    header[rank, :, at : at + message.counts.shape[1]] = message.counts
                at += dim
        self._sent = upload(header, ranks.device)
        self._received = torch.empty_like(self._sent)
        self._work = dist.all_to_all_single(self._received, self._sent, group=ranks.group, async_op=True)

    def advance(self) -> None:
        """Waits for the numbers and sends the ids, if that has not been done."""
        if self._statuses is not None:
            return
        self._work.wait()
        header, self._work = self._received.cpu().numpy(), None
        self._statuses = header[:, 0, 0].tolist()
        if any(self._statuses) or not any(self._widths):
            return
        ranks, at = self._ranks, 1
        self._counts = []
        for collection, dim in zip(self._collections, self._widths):
            self._counts.append(header[:, :, at : at + len(collection.placement.pieces[ranks.own])])
            at += dim
        # In words of 4 bytes: for each rank and call, its lengths, ids and weights.
        self._words = np.stack(
            [
                counts.sum(2)[:, [0, 1, 1]] * _words_each(collection)
                for collection, counts in zip(self._collections, self._counts)
            ],
            axis=1,
        )
        parts = [
            [part.view(torch.int32) for each in self._outgoing for field in each.messages[rank][1:] for part in field]
            for rank in range(ranks.size)
        ]
        self._sent = torch.cat([part for own in parts for part in own])
        self._received = self._sent.new_empty(int(self._words.sum()))
        sizes = self._words.sum((1, 2)).tolist(), [sum(part.numel() for part in own) for own in parts]
        self._work = dist.all_to_all_single(self._received, self._sent, *sizes, group=ranks.group, async_op=True)

    def is_lost_everywhere(self) -> bool:
        self.advance()
        return all(status == Status.LOST for status in self._statuses or ())

    def finish(self) -> list[dict[str, Tensor]]:
        """The graph's inputs for each call. If any rank's batch is bad, every rank raises."""
        self.advance()
        if any(self._statuses or ()):
            raise_everywhere(self._ranks, None if self._failure is None else self._failure.error)
        if self._work is None:
            return [
                collection.inputs(each, each.messages) for collection, each in zip(self._collections, self._outgoing)
            ]
        self._work.wait()
        parts = iter(self._received.split_with_sizes(self._words.ravel().tolist()))
        by_rank = [
            [_message(collection, counts[rank], parts) for collection, counts in zip(self._collections, self._counts)]
            for rank in range(self._ranks.size)
        ]
        return [
            collection.inputs(each, messages)
            for collection, each, messages in zip(self._collections, self._outgoing, zip(*by_rank))
        ]

    def tensors(self) -> list[Tensor]:
        """Those made so far that `finish` or the graph will read."""
        data_parallel = [
            part
            for each in self._outgoing
            for m in (*each.messages, each.data_parallel)
            for field in m[1:]
            for part in field
        ]
        inputs = [tensor for each in self._outgoing for tensor in each.inputs.values()]
        return [*data_parallel, *inputs, *([] if self._alone else [self._sent, self._received])]


def _words_each(collection: ShardedCollection) -> list[int]:
    words = collection.input_dist.id_type.itemsize // 4
    return [words, words, int(collection.placement.layout.weighted)]


def _message(collection: ShardedCollection, counts: np.ndarray, parts: Any) -> Message:
    lengths, ids, weights = next(parts), next(parts), next(parts)
    if collection.input_dist.id_type != torch.int32:
        lengths, ids = (
            each.clone().view(collection.input_dist.id_type) for each in (lengths, ids)
        )  # the copy aligns them
    weighted = collection.placement.layout.weighted
    return Message(counts, [lengths] * collection.placement.pooled, [ids], [weights.view(torch.float32)] * weighted)
