import copy
import io

import pytest
import torch
from torch import nn

import compilepath
from compilepath._compat import buffers

LARGE = 1 << 19  # floats


@pytest.fixture(autouse=True)
def blocks(monkeypatch):
    monkeypatch.setattr(buffers, "_blocks", kept := [])
    return kept


def new(count):
    return buffers.recycled(torch.empty(count))


@pytest.mark.parametrize(
    "hold", [lambda t: t, lambda t: t[5:], torch.Tensor.numpy, torch.Tensor.untyped_storage, torch.Tensor.__dlpack__]
)
def test_memory_is_given_out_again_only_when_nothing_reaches_it(hold):
    first = new(LARGE)
    address, held = first.data_ptr(), hold(first)
    del first
    other = new(LARGE)
    assert other.data_ptr() != address
    del held
    assert new(LARGE + 100).data_ptr() == address


def test_a_tensor_keeps_its_layout_and_saves_only_its_own_bytes():
    new(2 * LARGE - 8)
    tensor = buffers.recycled(torch.empty_strided((512, 1024), (1, 512))).fill_(3)
    assert tensor.stride() == (1, 512)
    torch.save(tensor, file := io.BytesIO())
    assert file.tell() < 1.01 * tensor.nbytes


def test_a_tensor_that_moved_to_shared_memory_is_not_overwritten():
    shared = new(LARGE).fill_(1).share_memory_()
    new(LARGE).fill_(2)
    assert shared.eq(1).all()


def test_growing_batches_leave_no_trail_and_the_total_is_bounded(blocks, monkeypatch):
    for count in range(LARGE, 8 * LARGE, LARGE // 3):
        new(count)
    assert len(blocks) == 1
    monkeypatch.setattr(buffers, "_MAX_KEPT_BYTES", 20 * LARGE)
    held = [new(LARGE).fill_(index) for index in range(10)] + [new(6 * LARGE).fill_(10)]
    assert sum(map(len, blocks)) <= 20 * LARGE
    assert [each.unique().tolist() for each in held] == [[index] for index in range(11)]


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4096, 128)

    def forward(self, ids):
        return self.table(ids).tanh() * self.table.weight.square().mean()


def test_outputs_and_gradients_that_the_user_keeps_stay_valid(blocks):
    eager = Wide()
    kept = []
    for model in (eager, compilepath.compile(copy.deepcopy(eager))):
        kept.append([])
        for seed in range(3):
            model.zero_grad()
            output = model(torch.randint(4096, (4096 + seed,), generator=torch.Generator().manual_seed(seed)))
            output.square().mean().backward()
            kept[-1] += [output, model.table.weight.grad]
    torch.testing.assert_close(*kept)
    assert any(block.data_ptr() == output.data_ptr() for block in blocks)
    assert len(blocks) < 15
