"""A table's lazy `.grad` beside a real one: whatever works on the real one gives the same, or raises."""

import copy
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import direct
import numpy
import pytest
import torch
import torch.distributed as dist
from support import CLOSE, ROWS, bag_tables, jagged, training_state
from torch import nn, optim
from torch.utils import dlpack

from compilepath.optim import lazy_gradient

SHAPE = (ROWS, 8)


class Side:
    """One table, whose lookups are ours or eager's."""

    def __init__(self, lazy, kind=optim.Adagrad, **options):
        self.lazy, self.tables = lazy, bag_tables((8,))
        (self.table,) = self.tables.parameters()
        self.table.data.copy_(filled())
        self.optimizer = kind([self.table], lr=0.1, **options)
        self.tables.embedding_bags["table0"].sparse = kind is optim.SparseAdam and not lazy

    def loss(self, features):
        return (direct.pooled(self.tables, features) if self.lazy else self.tables(features).values()).sin().sum()

    def backward(self, seed=0):
        self.loss(jagged(seed)).backward()
        return self

    @property
    def grad(self):
        return self.table.grad

    def state(self):
        return training_state(self.tables, self.optimizer)


def filled():
    return torch.linspace(-1, 1, ROWS * 8).view(SHAPE)


def plain(value):
    if isinstance(value, numpy.ndarray):
        return torch.from_numpy(value.copy())
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense().data.to("cpu", copy=True)
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value if isinstance(value, bool | int | float | complex) else None


def assert_acts_alike(use, **options):
    """`use(side)` runs between a backward pass and the step. A second step then adds to the gradient."""
    seen = []
    for lazy in (True, False):
        side = Side(lazy, **options).backward()
        assert (type(side.grad) is lazy_gradient.LazyGradient) == lazy
        result = plain(use(side))
        side.optimizer.step()
        between = plain(side.grad)
        side.backward(1).optimizer.step()
        seen.append((result, between, side.state()))
    torch.testing.assert_close(*seen, equal_nan=True, **CLOSE)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def write_later(take):
    def use(side):
        alias = take(side.grad)
        side.backward(2)
        alias[:3] = 0.5
        side.grad.mul_(2)
        return alias

    return use


def set_data(tensor, value):
    tensor.data = value
    return tensor


def replace_data_beside_an_alias(side):
    alias = side.grad.detach()
    side.grad.data = filled()
    side.grad.zero_()
    return alias


def read_in_inference_mode(side):
    with torch.inference_mode():
        norm = side.grad.norm()
    return norm, side.grad.mul_(2)


def swap(side):
    grad, other = side.grad, filled()
    side.table.grad = None
    torch.utils.swap_tensors(grad, other)
    side.table.grad = other
    return grad, other.mul_(2)


def unscale(side):
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    side.optimizer.zero_grad()
    scaler.scale(side.loss(jagged(3))).backward()
    scaler.step(side.optimizer)
    return scaler.update(), scaler.get_scale()


def refill_the_batch(side):
    features = jagged(5)
    side.loss(features).backward()
    features.values().fill_(10**9), features.lengths().zero_()


def step_that_raises(side):
    other = nn.Parameter(torch.ones(2))
    other.grad = torch.ones(2).to_sparse()
    side.optimizer.param_groups.insert(0, {**side.optimizer.param_groups[0], "params": [other], "weight_decay": 0.1})
    with pytest.raises((KeyError, RuntimeError)):  # a sparse gradient cannot have weight decay
        side.optimizer.step()
    del side.optimizer.param_groups[0]
    side.optimizer.state.pop(other, None)
    assert torch.equal(side.table, filled())


USES = {
    "data =": lambda s: set_data(s.grad, s.grad.data * 0.5),
    "data = unread": lambda s: set_data(s.grad, filled()),
    "data = itself": lambda s: set_data(s.grad, s.grad),
    "data = another's": lambda s: set_data(s.grad, Side(s.lazy).backward(4).grad),
    "data = beside an alias": replace_data_beside_an_alias,
    "data.mul_": lambda s: s.grad.data.mul_(3),
    "share_memory_": lambda s: (s.grad.share_memory_().is_shared(), s.grad.mul_(2)),
    "model.share_memory": lambda s: s.tables.share_memory() and s.grad.is_shared(),
    "set_": lambda s: s.grad.set_(filled()),
    "set_ from": lambda s: torch.empty(0).set_(s.grad).mul_(2),
    "storage": lambda s: s.grad.untyped_storage().fill_(0),
    "setitem": lambda s: (s.grad.__setitem__(3, 1.0), s.grad.__setitem__(s.grad > 0.5, 0)),
    "lists as indices": lambda s: (s.grad.__setitem__([0, 2], 1.0), s.backward(2).grad[[1, 2]], s.grad.new([1.0])),
    "as_tensor": lambda s: (torch.as_tensor(s.grad).mul_(2), torch.asarray(Side(s.lazy).backward().grad, copy=True)),
    "added to a plain one": lambda s: (filled() + s.grad, s.grad + filled(), filled().add_(s.grad), s.grad + 1),
    "added to others": lambda s: (filled().t().contiguous().t() + s.grad, filled().double() + s.grad),
    "isnan": lambda s: (s.grad.isnan(), (s.loss(jagged(2)) * torch.nan).backward(), s.grad.isnan()),
    "copy_": lambda s: (filled().copy_(s.grad), s.grad.copy_(filled())),
    "out=": lambda s: torch.add(filled(), s.grad, out=s.grad),
    "resized by out=": lambda s: torch.mul(filled(), 2, out=s.grad.resize_(0)),
    "t_ twice": lambda s: (plain(s.grad.t_()), s.grad.t_()),
    "foreach": lambda s: (torch._foreach_mul_([s.grad], 2), torch._foreach_norm([s.grad])),
    "clip norm": lambda s: nn.utils.clip_grad_norm_([s.table], 0.1),
    "clip norm by foreach": lambda s: nn.utils.clip_grad_norm_([s.table], 0.1, foreach=True),
    "clip value": lambda s: nn.utils.clip_grad_value_([s.table], 0.1),
    "GradScaler": unscale,
    "to": lambda s: s.tables.to("cpu") and s.grad,
    "half and back": lambda s: plain(s.tables.half() and s.grad.dtype == torch.half) and s.tables.float() and s.grad,
    "double and back": lambda s: (plain(s.tables.double() and s.grad), s.tables.float() and None),
    "save": lambda s: saved_and_loaded(s.grad),
    "copies": lambda s: (pickle.loads(pickle.dumps(s.grad)), copy.deepcopy(s.grad).zero_(), copy.copy(s.grad).mul_(2)),
    "text": lambda s: f"{s.grad}" == str(s.grad) == repr(s.grad.data),
    "apply_": lambda s: s.grad.apply_(abs),
    "swap_tensors": swap,
    "zero_grad": lambda s: s.optimizer.zero_grad(set_to_none=False),
    "zero_grad after a read": lambda s: (s.grad.sum(), s.tables.zero_grad(set_to_none=False), s.backward(6)),
    "inference mode": read_in_inference_mode,
    "refilled batch": refill_the_batch,
    "step that raises": step_that_raises,
    "closure": lambda s: s.optimizer.step(lambda: s.backward(7).grad.sum()),
    "written view": write_later(lambda grad: grad.view(-1, 4)[1:]),
    "written detach": write_later(torch.Tensor.detach),
    "written data": write_later(lambda grad: grad.data),
    "written as another's data": write_later(lambda grad: set_data(filled(), grad)),
    "written clone": write_later(torch.clone),
    "written array": write_later(numpy.asarray),
    "written dlpack": write_later(torch.from_dlpack),
    "written parameter": write_later(lambda grad: nn.Parameter(grad, requires_grad=False)),
    "compiled": lambda s: torch.compile(lambda p: p.grad.data.mul_(2) + p.grad, backend="aot_eager")(s.table),
    "compiled step": lambda s: torch.compile(s.optimizer.step, backend="eager")(),
}


@pytest.mark.parametrize("use", USES)
def test_a_use_acts_as_on_a_real_gradient(use):
    assert_acts_alike(USES[use], eps=1e-3)


# Their results are addresses or undefined, or they move to a device or act on the process.
_INCOMPARABLE = {"data_ptr", "const_data_ptr", "new", "new_empty", "new_empty_strided", "cuda", "xpu", "pin_memory"}


@pytest.mark.filterwarnings("ignore")
def test_every_tensor_method_acts_as_on_a_real_gradient():
    contents, compared = Side(True).backward().grad.contents, 0
    real = copy.copy(contents).compute()
    names = [name for name in dir(torch.Tensor) if not name.startswith("_") and name not in _INCOMPARABLE]
    for name in [*names, "__array__", "__iadd__", "__imul__", "__neg__", "__len__", "__reversed__"]:
        for arguments in ((), (0,), (1, 0), (filled(),), (filled(), filled()), (0, torch.arange(3))):

            def run(grad, name=name, arguments=arguments):
                torch.manual_seed(0)
                member = getattr(grad, name)
                return plain(member(*copy.deepcopy(arguments)) if callable(member) else member), plain(grad)

            try:
                theirs = run(real.clone())
            except Exception:
                continue
            ours = run(lazy_gradient._wrap(copy.copy(contents)))
            torch.testing.assert_close(ours, theirs, equal_nan=True, msg=lambda text, name=name: f"{name}: {text}")
            compared += 1
    assert compared > 600


def test_code_that_takes_the_memory_unseen_raises():
    with pytest.raises(RuntimeError, match="data pointer"):
        dlpack.to_dlpack(Side(True).backward().grad)


def test_collectives_read_and_write_it():
    def communicate(side):
        gathered, scattered = [torch.empty(SHAPE)], Side(side.lazy).backward(2).grad
        dist.all_gather(gathered, Side(side.lazy).backward(1).grad)
        dist.scatter(scattered, [filled()])
        dist.all_reduce(side.grad, async_op=True).wait()
        dist.broadcast(side.grad, 0)
        return gathered, scattered

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert_acts_alike(communicate, eps=1e-3)
    finally:
        dist.destroy_process_group()


def test_sparse_adam_sees_a_write_outside_the_batchs_rows():
    ours, eager = (Side(lazy, optim.SparseAdam).backward() for lazy in (True, False))
    assert not ours.grad[-1].any()
    ours.grad[-1] = 1
    eager.table.grad = eager.grad + ours.grad.data.index_fill(0, torch.arange(ROWS - 1), 0).to_sparse(1)
    ours.optimizer.step(), eager.optimizer.step()
    torch.testing.assert_close(ours.state(), eager.state(), **CLOSE)
    assert not ours.grad.is_sparse


def test_an_unread_gradient_gets_no_memory_from_a_step():
    side = Side(True)
    for seed in range(3):
        side.optimizer.zero_grad(set_to_none=False)
        side.backward(seed).backward(seed + 1).optimizer.step()
    assert side.grad.shape == SHAPE and side.grad.contents.dense is None and not torch.equal(side.table, filled())


def test_a_table_that_shrinks_before_its_update_raises():
    side = Side(True, optim.SGD).backward()
    side.table.data = torch.ones(2, 8)
    with pytest.raises(RuntimeError, match="size"):
        side.optimizer.step()
    side = Side(True, optim.SGD)
    loss = side.loss(jagged(0))
    side.table.data = torch.ones(2, 8)
    with pytest.raises(RuntimeError, match="changed its shape"):
        loss.backward()


def test_threads_train_their_own_tables():
    together = threading.Barrier(2)

    def train(side):
        together.wait()
        for seed in range(30):
            side.optimizer.zero_grad()
            side.backward(seed).optimizer.step()
        return side.state()

    with ThreadPoolExecutor(2) as pool:
        ours, eager = (list(pool.map(train, [Side(lazy, eps=1e-3) for _ in range(2)])) for lazy in (True, False))
    torch.testing.assert_close(ours, eager, **CLOSE)
