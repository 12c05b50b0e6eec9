"""What the table kernels cost: scratch memory, sorts, and rows moved."""

import weakref
from collections import Counter

import pytest
import torch
from kernel_cases import Case, raw_batch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import interpreter_builder
from twins import CLOSE, Twins, plain_batch

import compilepath
from compilepath.embedding.batch import Bags, Call
from compilepath.embedding.launch.triton import launch
from compilepath.embedding.spec import Feature, Layout, TableSpec
from compilepath.embedding.tables import TableSet, of_batch
from compilepath.embedding.targets import Target, UpdateArgs, group_targets
from compilepath.kernels.variant import Action

ROWS = 50


class Allocations(TorchDispatchMode):
    """The most bytes that operators' results held at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._held = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            for each in tree_leaves(results):
                self._held[each.untyped_storage()] = each.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self._held.values()))
        return results


def tables_of(widths, device):
    weights = [torch.zeros(ROWS, width, device=device) for width in widths]
    features = tuple(Feature(str(index), index, sum(widths[:index]), False) for index in range(len(widths)))
    return TableSet(Layout(tuple(TableSpec("", ROWS, width) for width in widths), features, False), weights, launch)


def descend(called, calls):
    """Returns the bytes of scratch memory."""
    weights = called[0].weights
    step = UpdateArgs(calls[0].grad.new_tensor([1, 0, 0, 0, 1] * len(weights)))
    with Allocations() as allocations:
        launch.merge(group_targets(called, [Target(id(each), Action.SGD, each) for each in weights]), calls, step)
    return allocations.peak


def equal_shares(ids, features, width):
    """One id in each bag, and as many bags for each feature. The gradient is flat, and all ones."""
    share = len(ids) // features
    extents = ids.new_tensor([[index * share, share, index * share * width] for index in range(features)])
    bags = Bags(ids, torch.arange(len(ids) + 1, device=ids.device), extents, None, None)
    return Call(bags, torch.ones(len(ids) * width, device=ids.device))


def test_scratch_memory_does_not_grow_with_the_ranks(device):
    ids, peaks = torch.randint(ROWS, (512,)), []
    for ranks in (1, 64):
        tables = tables_of([4], device)
        # As a rank looks up its shard: the same feature once for each source.
        peaks.append(descend([tables.select([0] * ranks)], [equal_shares(ids.to(device), ranks, 4)]))
        assert torch.equal(tables.weights[0][:, 0].cpu(), -ids.bincount(minlength=ROWS).float())
    assert peaks[1] < 1.25 * peaks[0]


def test_scratch_memory_does_not_grow_with_the_widths_and_holds_no_gradient(device, monkeypatch):
    monkeypatch.setattr(launch, "run_kernel", lambda *arguments, **options: None)
    ids = torch.randint(ROWS, (60_000,), device=device)
    call = equal_shares(ids, 6, 256)
    one, several = (descend([tables_of(widths, device)], [call]) for widths in ([256] * 6, [256, 128, 64, 32, 16, 8]))
    assert several < 1.05 * one and one < call.grad.nbytes / 8


@pytest.fixture
def sorts(monkeypatch):
    """The size of each one that the Triton kernels' launcher makes."""
    sizes, sort = [], torch.sort
    monkeypatch.setattr(torch, "sort", lambda keys, **options: sizes.append(keys.numel()) or sort(keys, **options))
    return sizes


def test_lookups_share_their_entries_only_if_they_share_a_batch_and_no_key(device, sorts):
    ids = torch.arange(8, device=device)
    whole = equal_shares(ids, 1, 4)
    halves = equal_shares(ids, 2, 4)
    halves = [Call(halves.bags._replace(extents=each[None]), halves.grad) for each in halves.bags.extents]
    other_ids = Call(whole.bags._replace(ids=ids.clone()), whole.grad)
    for selections, calls, entries, moved in [
        ([of_batch([0], 1), of_batch([1], 1)], halves, 8, [4, 4]),
        ([of_batch([0], 1), of_batch([1], 2)], [whole, whole], 16, [8, 8]),
        ([of_batch([0], 1), of_batch([0], 1)], [whole, whole], 16, [16, 0]),
        ([of_batch([0], 1), of_batch([1], 1)], [whole, other_ids], 16, [8, 8]),
        ([[0], [1]], [whole, whole], 16, [8, 8]),
    ]:
        tables = tables_of([4, 4], device)
        descend(list(map(tables.select, selections)), calls)
        assert sorts[-1] == entries + 1 and [-each[:, 0].sum() for each in tables.weights] == moved


class Sequences(nn.Module):
    KEYS = ("a", "b", "c", "d")

    def __init__(self, torchrec):
        super().__init__()
        configs = [torchrec.EmbeddingConfig(ROWS, 4, name=key, feature_names=[key]) for key in self.KEYS]
        self.tables = torchrec.EmbeddingCollection(configs)

    def forward(self, features):
        return (sum(each.to_padded_dense(2).sin().sum() for each in self.tables(features).values()),)


def test_each_id_of_a_collections_sequences_has_one_entry(device, graphs, sorts):
    torchrec = pytest.importorskip("torchrec")
    twins = Twins(device, lambda device: Sequences(torchrec).to(device))
    for _ in range(2):
        lengths = torch.randint(5, (len(Sequences.KEYS) * 3,))
        ids = torch.randint(ROWS, (int(lengths.sum()),))
        twins.train([torchrec.KeyedJaggedTensor(list(Sequences.KEYS), ids, lengths=lengths)])
        assert sorts[-1] == len(ids) + 1
    twins.check()


def test_sequences_that_are_kept_for_later_still_share_their_entries(device, graphs, sorts):
    torchrec = pytest.importorskip("torchrec")
    twins = Twins(device, lambda device: Sequences(torchrec).to(device), accumulation_steps=2)
    lengths = torch.full((len(Sequences.KEYS) * 2,), 3)
    batches = [
        torchrec.KeyedJaggedTensor(list(Sequences.KEYS), ids, lengths=lengths) for ids in torch.randint(ROWS, (3, 24))
    ]
    twins.train(batches[:2])
    assert sorts[-1] == 2 * 24 + 1
    twins.check()
    compilepath.compile(twins.models[0], kernels="triton")(batches[2].to(device))[0].backward()
    twins.optimizers[0][0].step()
    assert sorts[-1] == 24 + 1
    twins.models[1](batches[2])[0].backward()
    twins.optimizers[1][0].step()
    twins.check()


class TwoWidths(nn.Module):
    def __init__(self):
        super().__init__()
        self.narrow, self.wide = nn.EmbeddingBag(ROWS, 4, mode="sum"), nn.EmbeddingBag(ROWS, 8, mode="mean")

    def forward(self, batch):
        # The second gradient is a broadcast number.
        return (self.narrow(batch.ids, batch.offsets).sin().sum() + self.wide(batch.ids, batch.offsets).sum(),)


@pytest.mark.parametrize("options", [{"mode": "reduce-overhead"}, {"accumulation_steps": 2}], ids=["plain", "windows"])
def test_a_clipped_step_sorts_once(device, sorts, options):
    twins = Twins(device, lambda device: TwoWidths().to(device), max_grad_norm=0.5, **options)
    steps = options.get("accumulation_steps", 1)
    twins.train(map(plain_batch, range(steps)))
    sorts.clear()
    twins.train(map(plain_batch, range(steps, 2 * steps)))
    assert len(sorts) == 1
    twins.train(map(plain_batch, range(4, 8)))
    twins.check()


def test_a_variable_batch_of_two_widths_sorts_once(device, sorts):
    Case(device, widths=(4, 8)).train([raw_batch(0, variable=True)], 7, CLOSE)
    assert len(sorts) == 1


@pytest.fixture
def loads(monkeypatch):
    """The addresses that the interpreter has read, with how often."""
    counts, load = Counter(), interpreter_builder.create_masked_load

    def counted(pointers, mask, *rest):
        counts.update(pointers.data[(mask.data & (pointers.data > 0)).astype(bool)].tolist())
        return load(pointers, mask, *rest)

    monkeypatch.setattr(interpreter_builder, "create_masked_load", counted)
    return counts


def rows_read(loads, tensors, width):
    spans = [range(each.data_ptr(), each.data_ptr() + each.nbytes) for each in tensors]
    return sum(count for address, count in loads.items() if any(address in span for span in spans)) / width


def test_a_shared_bag_is_pooled_once_and_spare_capacity_moves_no_row(loads):
    case, raw = Case(torch.device("cpu")), raw_batch(3, 30, variable=True)
    padded = raw._replace(ids=torch.nn.functional.pad(raw.ids, (0, 100)))
    bags, _ = case.check(padded, 30, torch.tensor([len(raw.ids), -1]))
    own = [raw.ids[bags.offsets[first] : bags.offsets[first + count]] for first, count, _ in bags.extents]
    grad = case.pool(bags, 30)
    assert rows_read(loads, case.weights, 8) == sum(map(len, own))
    loads.clear()
    case.merge([Call(bags, grad)])
    assert rows_read(loads, [grad], 8) == 3 * 30
    assert rows_read(loads, case.weights, 8) == len(torch.cat(own[:2]).unique()) + len(own[2].unique())
