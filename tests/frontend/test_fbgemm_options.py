"""FBGEMM's half-precision tables, options and Adams on the generated kernels."""

import pytest
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import OptimType, PoolingMode, SparseType, WeightDecayMode
from fbgemm_models import DECAYING, ROWS, Model, dense_tables, inputs, split_tables, with_adam
from support import CLOSE, Pair
from torch import nn
from torch.nn.functional import embedding_bag

import compilepath

pytestmark = [
    pytest.mark.filterwarnings("error::compilepath.SlowPathWarning"),
    pytest.mark.usefixtures("without_inductor"),
]

FP16 = {"weights_precision": SparseType.FP16, "stochastic_rounding": False}
DECOUPLED = {"weight_decay": 0.5, "weight_decay_mode": WeightDecayMode.DECOUPLE}
HALF_CLOSE = {"rtol": 2e-3, "atol": 2e-3}
# The first table has two features and the second one, which FBGEMM's CPU kernel treats differently.
OPTIONS = {
    "l2": DECAYING,
    "decoupled": DECOUPLED,
    "decoupled, unpooled": {**DECOUPLED, "widths": (8, 8), "pooling_mode": PoolingMode.NONE},
    "decoupled, half output": {**DECOUPLED, "output_dtype": SparseType.FP16},
    "clipping and max_norm": {"gradient_clipping": True, "max_gradient": 0.01, "max_norm": 0.5},
    "sgd has no decay": {**DECOUPLED, "optimizer": OptimType.EXACT_SGD},
    "fp16, l2": {**FP16, **DECAYING},
    "fp16, adagrad": {**FP16, "optimizer": OptimType.EXACT_ADAGRAD},
}


def assert_generated(call):
    with torch.profiler.profile() as profile:
        call()
    assert not [event.name for event in profile.events() if "split_embedding" in event.name]


@pytest.mark.parametrize(("name", "route"), [*((name, "step") for name in OPTIONS), ("fp16, l2", "wrapper")])
def test_options_give_fbgemms_weights_and_state(name, route):
    options = OPTIONS[name]
    is_half = SparseType.FP16 in options.values()
    pair = Pair(lambda: Model(split_tables(**options)), route=route, close=HALF_CLOSE if is_half else CLOSE)
    pair.train([lambda seed=seed: inputs(seed, weighted=True) for seed in range(5)])
    # Small gradients would vanish from state, or from sums, in half precision.
    states = [model.tables.momentum1_host for model in pair.models]
    torch.testing.assert_close(*states, rtol=2e-2 if is_half else 1e-4, atol=1e-9)
    assert_generated(lambda: pair.step(*inputs(0, weighted=True)))


def test_a_dense_half_precision_module_sums_in_float32():
    tables, batch = dense_tables(weights_precision=SparseType.FP16), inputs(3)[:2]
    with torch.no_grad():
        torch.testing.assert_close(compilepath.compile(tables)(*batch), tables(*batch))


class Twice(Model):
    def forward(self, ids, offsets):
        return (self.tables(ids, offsets) * self.tables(ids.flip(0), offsets) * self.gain - 1).pow(2).mean()


class Formulas(nn.Module):
    """`adam` and `partial_rowwise_adam` of FBGEMM's codegen/genscript/optimizers.py, on one table with one feature."""

    def __init__(self, tables):
        super().__init__()
        self.weight, self.args, self.iter = tables.split_embedding_weights()[0].clone(), tables.optimizer_args, 0
        self.first = torch.zeros_like(self.weight)
        self.second = torch.zeros(ROWS, 8 if tables.optimizer == OptimType.ADAM else 1)

    def forward(self, ids, offsets):
        self.iter += 1
        weight = self.weight.clone().requires_grad_()
        weight.register_hook(lambda grad, count=self.iter: self.update(ids.unique(), grad[ids.unique()], count))
        return embedding_bag(ids, weight, offsets, mode="sum", include_last_offset=True)

    def update(self, rows, grad, count):
        args, squares = self.args, grad**2 if self.second.size(1) > 1 else (grad**2).mean(1, keepdim=True)
        first = self.first[rows] = args.beta1 * self.first[rows] + (1 - args.beta1) * grad
        second = self.second[rows] = args.beta2 * self.second[rows] + (1 - args.beta2) * squares
        move = first / (1 - args.beta1**count) / ((second / (1 - args.beta2**count)).sqrt() + args.eps)
        self.weight[rows] -= 0.1 * (move + args.weight_decay * self.weight[rows])


@pytest.mark.parametrize(
    ("optimizer", "decay", "kernels"),
    [(OptimType.ADAM, 0.0, "cpp"), (OptimType.PARTIAL_ROWWISE_ADAM, 0.2, "cpp"), (OptimType.ADAM, 0.2, "triton")],
)
def test_adams_follow_fbgemms_formulas(optimizer, decay, kernels):
    if kernels == "triton":
        pytest.importorskip("triton")
    tables = with_adam(split_tables((8,), tables_of_features=(0,), weight_decay=decay, beta2=0.9), optimizer)
    model, formulas = Twice(tables), Formulas(tables)
    step = compilepath.compile_step(model, torch.optim.SGD([model.gain], 0.0), kernels=kernels)
    for batch in (inputs(seed)[:2] for seed in range(4)):
        expected = Twice(formulas)(*batch)
        expected.backward()
        torch.testing.assert_close(step(*batch), expected, **CLOSE)
    ours = (tables.weights_host, tables.momentum1_host, tables.momentum2_host)
    torch.testing.assert_close(
        ours, [each.flatten() for each in (formulas.weight, formulas.first, formulas.second)], **CLOSE
    )
    assert tables.iter == formulas.iter


class Summed(Model):
    def forward(self, ids, offsets):
        return self.tables(ids, offsets).sum() * self.gain


def descend(precision, start, rate, seed=0, stochastic=True):
    """Each element takes 100 steps of `rate`."""
    torch.manual_seed(seed)
    options = {"weights_precision": precision, "stochastic_rounding": stochastic}
    model = Summed(split_tables((36,), OptimType.EXACT_SGD, (0,), **options))
    model.tables.weights_host.data.fill_(start)
    model.tables.set_learning_rate(rate)
    step, generator = compilepath.compile_step(model, torch.optim.SGD([model.gain], 0.0)), torch.get_rng_state()
    for _ in range(100):
        step(torch.arange(ROWS), torch.arange(ROWS + 1))
    assert torch.equal(generator, torch.get_rng_state())
    return model.tables.weights_host.data.double()


@pytest.mark.parametrize(
    ("precision", "start", "rate"),
    [(SparseType.FP16, 0.75, 5e-5), (SparseType.FP16, 0.0, 6e-9), (SparseType.BF16, -0.75, 4e-4)],
    ids=["fp16", "subnormal", "bf16"],
)
def test_stochastic_rounding_keeps_updates_of_a_tenth_of_the_spacing(precision, start, rate):
    moved = (start - descend(precision, start, rate)).view(ROWS, -1) / (100 * rate)
    assert moved.mean() == pytest.approx(1, abs=0.03)
    assert all((moved.mean(dim) - 1).abs().max() < 0.25 for dim in (0, 1))


def test_rounding_follows_the_seed_and_the_modules_choice():
    first, again, other = (descend(SparseType.FP16, 0.75, 5e-5, seed) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert (descend(SparseType.FP16, 0.75, 5e-5, stochastic=False) == 0.75).all()
