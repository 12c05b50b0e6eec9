"""`launch.Kernels` in plain torch operators: what the GPU kernels are checked against, and what stands in for them.

No size here depends on data and nothing is read back, so a step still masks a bad batch, never waits for its device,
and can be replayed. The price is that every feature makes a pass over all of the batch's ids.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from compilepath.embedding.batch import Bags, Call
from compilepath.embedding.launch.aten_check import between, positions
from compilepath.embedding.launch.aten_check import check as check
from compilepath.embedding.quantised import decode
from compilepath.embedding.tables import TableSet
from compilepath.embedding.targets import PenaltyArgs, Sweep, TargetGroup, Targets, TargetTable, UpdateArgs
from compilepath.kernels import clock, transfers
from compilepath.kernels.formula import MAX_STATES
from compilepath.kernels.rounding import round_stochastically
from compilepath.kernels.variant import STATES, Action, Decay

LANGUAGE = "aten"


def _rows(tensor: Tensor, offset: int, rows: int, dim: int) -> Tensor:
    """Like the kernels, this writes behind autograd's back."""
    return tensor.data.view(-1)[offset : offset + rows * dim].view(rows, dim)


def _sum_into(count: int, index: Tensor, rows: Tensor, wanted: Tensor) -> Tensor:
    """Unlike `index_add_`, this repeats exactly on a GPU. Unwanted rows are zeros, and spread so that none is hot."""
    index = torch.where(wanted, index, positions(len(index), index) % (count + 1))
    sums = rows.new_zeros((count + 1, rows.size(1)))
    return sums.index_put_((index,), torch.where(wanted[:, None], rows, 0), accumulate=True)


class _FeatureOfCall(NamedTuple):
    """One feature of a call. `own`, `ids` and `bags` have an element for each of the call's ids."""

    own: Tensor
    ids: Tensor  # 0 where the id is another feature's
    bags: Tensor  # counted from the feature's first
    divisors: Tensor  # per bag, for a mean
    bag_count: Tensor
    place: Tensor

    @classmethod
    def of(cls, bags: Bags, index: int, mean: int) -> "_FeatureOfCall":
        first, count, place = bags.extents[index]
        # After its last bag come empty ones.
        offsets = bags.offsets[first + positions(len(bags.offsets) + 1, first).clamp(max=count)]
        own = between(len(bags.ids), offsets[0], offsets[-1])
        of_ids = torch.searchsorted(offsets, positions(len(own), own), right=True) - 1
        divisors = offsets.diff().clamp(1, None if mean else 1)[:, None]
        return cls(own, torch.where(own, bags.ids, 0).long(), torch.where(own, of_ids, 0), divisors, count, place)

    def bags_of_samples(self, inverse: Tensor | None, samples: int) -> tuple[Tensor, Tensor]:
        """With which of them exist."""
        bags = positions(samples, self.own) if inverse is None else inverse[self.place[None]][0]
        exists = (bags >= 0) & (bags < self.bag_count)
        return torch.where(exists, bags, 0), exists


def pool(tables: TableSet, bags: Bags, out: Tensor) -> None:
    for index, (_, table, column, mean) in enumerate(tables.layout.features):
        spec, weight, feature = tables.layout.tables[table], tables.weights[table], _FeatureOfCall.of(bags, index, mean)
        dim, stored = spec.dim, spec.rows_in(weight)
        stored = stored[feature.ids] if spec.rows else stored.new_zeros((len(bags.ids), stored.size(1)))
        values = decode(stored, spec.storage, dim) if spec.storage else stored.float()
        values = values if bags.weights is None else values * bags.weights[:, None]
        pooled = _sum_into(len(bags.offsets) - 1, feature.bags, values, feature.own) / feature.divisors
        pooled = pooled.to(spec.output_type or spec.value_type(weight)).to(out.dtype)
        if out.dim() == 1:
            elements = positions(len(out), out) - feature.place
            own = (elements >= 0) & (elements < feature.bag_count * dim)
            out.copy_(torch.where(own, pooled.flatten()[torch.where(own, elements, 0)], out))
        else:
            own_bags, exists = feature.bags_of_samples(bags.inverse, len(out))
            out[:, column : column + dim].copy_(torch.where(exists[:, None], pooled[own_bags], 0))


def _gradient_of_ids(call: Call, feature: _FeatureOfCall, column: int, dim: int, rounding: torch.dtype) -> Tensor:
    """Before their weights. The rows of other features' ids mean nothing."""
    bags, grad = call
    if not grad.numel():
        return grad.new_zeros((len(bags.ids), dim))
    if grad.dim() == 1:
        elements = feature.place + feature.bags[:, None] * dim + positions(dim, grad)
        rows = grad[elements.clamp(max=len(grad) - 1)]
    else:
        own_bags, exists = feature.bags_of_samples(bags.inverse, len(grad))
        rows = _sum_into(len(bags.offsets) - 1, own_bags, grad[:, column : column + dim], exists)[feature.bags]
    return rows.to(rounding).float() / feature.divisors[feature.bags]


def weight_gradient(tables: TableSet, call: Call) -> Tensor:
    total = call.grad.new_zeros(call.bags.ids.shape)
    for index, (_, table, column, mean) in enumerate(tables.layout.features):
        _, rows, dim, offset, *_, output_type = tables.layout.tables[table]
        if rows:
            weight, feature = _rows(tables.weights[table], offset, rows, dim), _FeatureOfCall.of(call.bags, index, mean)
            products = (
                _gradient_of_ids(call, feature, column, dim, output_type or weight.dtype) * weight[feature.ids].float()
            )
            total += torch.where(feature.own, products.sum(1), 0)
    return total


class _Merged(NamedTuple):
    """A table's distinct ids come first, in order, each with its gradient. The rest is not `real`."""

    table: TargetTable
    numbers: Tensor  # its target's coefficients
    ids: Tensor
    grads: Tensor
    real: Tensor


def _merged(targets: Targets, calls: Sequence[Call], step: UpdateArgs) -> Iterator[_Merged]:
    for table in targets.tables:
        (_, rows, dim, *_), rounding = table.table, table.table.output_type or table.target.destination.dtype
        uses = [
            (use, _FeatureOfCall.of(calls[use.call].bags, use.feature, use.mean)) for use in targets.uses[table.uses]
        ]
        listed: dict[tuple[int, int], Tensor] = {}  # the uses of one call and copy have different ids
        for use, feature in uses:
            listed[use.call, use.copy] = torch.where(feature.own, feature.ids, listed.get((use.call, use.copy), rows))
        ids = torch.cat(list(listed.values())).sort().values
        ids = torch.cat([ids[:1], torch.where(ids[1:] != ids[:-1], ids[1:], rows)]).sort().values[:rows].contiguous()
        if not len(ids):
            continue
        grads = step.coefficients.new_zeros((len(ids), dim))
        for use, feature in uses:
            call = calls[use.call]
            own = _gradient_of_ids(call, feature, use.column, dim, rounding)
            own = own if call.bags.weights is None else own * call.bags.weights[:, None]
            grads += _sum_into(len(ids), torch.searchsorted(ids, feature.ids), own, feature.own)[:-1]
        numbers = step.coefficients.flatten()[5 * table.target_index :]
        grads = grads * numbers[4] if step.scale is None else grads * numbers[4] * step.scale
        yield _Merged(table, numbers, ids, grads.to(rounding).float(), ids < rows)


def squared_norm(targets: Targets, calls: Sequence[Call], step: UpdateArgs) -> tuple[Tensor, None]:
    squares = (each.grads.square().sum() for each in _merged(targets, calls, step))
    return sum(squares, step.coefficients.new_zeros(())), None


def merge(targets: Targets, calls: Sequence[Call], step: UpdateArgs, entries: object = None) -> None:
    for table, numbers, ids, grads, real in _merged(targets, calls, step):
        target, (_, rows, dim, offset, *_) = table.target, table.table
        tensors = [_rows(target.destination, offset, rows, dim)]
        tensors += [_rows(each, first, rows, columns) for each, first, columns in table.states()]
        # What is not real repeats the first row's write. If that is not real either, the last row is written as it is.
        source = torch.where(real, positions(len(ids), ids), 0)
        ids, changes = ids[source].clamp(max=rows - 1), real[0] if step.valid is None else real[0] & step.valid
        olds = [each[ids] for each in tensors]
        options, (weight, *state) = TargetGroup.of(target, table.table).options, (each.float() for each in olds)
        grad = grads[source] + numbers[5] * weight if options.decay == Decay.L2 else grads[source]
        weight = weight - numbers[5] * weight if options.decay == Decay.DECOUPLED else weight
        weight, *state = _apply(target.action, grad, numbers, weight, *state)
        if options.limits_norm:
            norms = weight.norm(dim=1, keepdim=True)
            weight = torch.where(norms > numbers[6], weight * (numbers[6] / norms), weight)
        if options.stochastic:
            weight = round_stochastically(weight, olds[0].dtype, numbers[7], numbers[8], table.first_key + ids)
        for tensor, old, new in zip(tensors, olds, (weight, *state)):
            tensor.index_put_((ids,), torch.where(changes, new.to(old.dtype), old))


def _apply(action: Action, grad: Tensor, numbers: Tensor, weight: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
    """The new weights and state."""
    rate, epsilon, first_share, second_share = numbers[:4]
    if action == Action.SGD:
        return (weight - rate * grad,)
    squares = (grad * grad).mean(1, keepdim=True) if STATES[action][-1] else grad * grad
    if len(state) == 2:
        mean, square = state[0] + (grad - state[0]) * first_share, state[1] + (squares - state[1]) * second_share
        return weight - rate * (mean / (square.sqrt() + epsilon)), mean, square
    total = state[0] + squares
    return weight - rate * (grad / (total.sqrt() + epsilon)), total


def sweep(
    targets: Targets, calls: Sequence[Call], step: UpdateArgs, penalties: PenaltyArgs | None, entries: object = None
) -> None:
    merged = {each.table.target_index: each for each in _merged(targets, calls, transfers.keep(targets.as_summed))}
    for (_, _, destination, state, how, *_), index, *_ in targets.tables:
        assert how is not None
        tensors = [each.data for each in (destination, *state)]
        weight, *olds = (each.float() for each in tensors)
        grad = torch.zeros_like(weight)
        if rows := merged.get(index):
            grad = _sum_into(len(grad), rows.ids, rows.grads, rows.real)[:-1]
        if penalties is not None:
            factor = penalties.factors[index]
            grad = torch.where(factor != 0, grad + factor * penalties.weights[index].data, grad)
        numbers = list(step.coefficients[how.first_coefficient :][: how.formula.coefficients])
        grad = grad if step.scale is None else grad * step.scale
        if how.resting:
            tensors.append(how.resting[1])
            news = _step_moving_lines(how, weight, grad, olds, numbers)
        else:
            news = how.formula.apply(weight, grad, olds, numbers)
        for tensor, new in zip(tensors, news):
            tensor.copy_(new if step.valid is None else torch.where(step.valid, new, tensor))


def _step_moving_lines(
    how: Sweep, weight: Tensor, grad: Tensor, stored: list[Tensor], numbers: list[Tensor]
) -> list[Tensor]:
    """As the Triton kernel, whose place it may take in any step. The new weights and state, then the lines' records."""
    times, written, *_ = how.resting
    is_on, shrink, headroom = times[clock.IS_ON] != 0, times[clock.SHRINK].float(), times[clock.HEADROOM].float()

    def in_line(of_elements: Tensor) -> Tensor:
        return functional.pad(of_elements.flatten(), (0, -weight.numel() % clock.LINE)).view(-1, clock.LINE).any(1)

    def spread(of_lines: Tensor) -> Tensor:
        return of_lines[:, None].expand(-1, clock.LINE).flatten()[: weight.numel()].view_as(weight)

    decays = times[clock.DECAYS :].view(-1, MAX_STATES).float()[(written % clock.AT_REST).int()]
    state = [each * spread(decay) for each, decay in zip(stored, decays.unbind(1))]
    is_written = in_line(grad != 0) | ~is_on
    new_weight, *new_state = how.formula.apply(weight, grad, state, numbers)
    move = how.formula.apply(torch.zeros_like(weight), torch.zeros_like(weight), state, numbers)[0]
    goes_on = in_line(~(move.abs() * headroom <= weight.abs() * clock.HALF_SPACING))
    now = ((times[clock.STEPS] + 1) * is_on).to(written.dtype)
    return [
        torch.where(spread(is_written | (written < clock.AT_REST)), new_weight, weight * shrink),
        *(torch.where(spread(is_written), new, old) for new, old in zip(new_state, stored)),
        torch.where(is_written, now, torch.where(goes_on, written, written | clock.AT_REST)),
    ]
