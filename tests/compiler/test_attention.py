"""The rewrite of pad, attend, unpad, against eager."""

import copy

import attention_models as models
import pytest
import torch
from attention_models import LEFT_PADDED, REWRITTEN, Model, make_batch
from torchrec import JaggedTensor
from without_inductor import slow

import compilepath
from compilepath._compat.compiler import graphs_compiled
from compilepath.dense.attention import launch_cpp

pytestmark = pytest.mark.filterwarnings("error::compilepath.errors.SlowPathWarning")

LENGTHS = [[5, 0, 70, 33, 90], [1, 66, 0, 7], [2, 3], [0, 0, 0]]  # empty, full and longer than the padded length
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture
def launches(monkeypatch):
    seen, forward = [], launch_cpp.forward
    monkeypatch.setattr(launch_cpp, "forward", lambda call: seen.append(call) or forward(call))
    return seen


class Twins:
    def __init__(self, attend, compile_step=compilepath.compile_step, **options):
        self.eager = Model(attend)
        self.ours = copy.deepcopy(self.eager)
        self.optimizers = [torch.optim.SGD(each.parameters(), 0.05, momentum=0.5) for each in (self.ours, self.eager)]
        self.steps = compile_step(self.ours, self.optimizers[0], **options), plain_step(self.eager, self.optimizers[1])

    def train(self, all_lengths):
        for seed, lengths in enumerate(all_lengths):
            outputs = []
            for step in self.steps:
                torch.manual_seed(seed)
                outputs.append(step(*make_batch(lengths, seed)))
            torch.testing.assert_close(*outputs, **CLOSE)
        self.check()

    def check(self):
        torch.testing.assert_close(self.ours.state_dict(), self.eager.state_dict(), **CLOSE)
        torch.testing.assert_close(*(each.state_dict()["state"] for each in self.optimizers), **CLOSE)


def plain_step(model, optimizer):
    def step(*batch):
        optimizer.zero_grad()
        loss, rows = model(*batch)
        loss.backward()
        optimizer.step()
        return loss.detach(), rows

    return step


def with_jagged_tensors(model, x, offsets, times):
    lengths = offsets.diff().int()
    padded = (JaggedTensor(each, lengths=lengths).to_padded_dense(70) for each in model.project(x).chunk(3, 1))
    query, key, value = padded
    is_padding = torch.arange(70) >= lengths.clamp(max=70)[:, None]
    scores = (query @ key.mT).masked_fill(is_padding[:, None], torch.finfo(x.dtype).min)
    return (scores.softmax(-1) @ value)[~is_padding]


def padded_to_the_longest(model, x, offsets, times):
    query, key, value = (JaggedTensor(each, offsets=offsets).to_padded_dense() for each in model.project(x).chunk(3, 1))
    longest = query.size(1)
    weights = (query @ key.mT).tanh() * torch.ones(longest, longest).tril() / longest
    return torch.ops.fbgemm.dense_to_jagged(weights @ value, [offsets], x.size(0))[0]


SPELLINGS = (*REWRITTEN, with_jagged_tensors, padded_to_the_longest)
QUICK = (models.einsum_by_time, with_jagged_tensors)


@pytest.mark.parametrize("attend", [each if each in QUICK else pytest.param(each, marks=slow) for each in SPELLINGS])
def test_each_spelling_trains_as_eager_in_one_graph(attend, launches, without_inductor):
    Twins(attend).train(LENGTHS[:3])
    assert len(launches) == 3 and graphs_compiled() == 1


@slow
@pytest.mark.parametrize("attend", [models.einsum_by_time, models.causal_sdpa])
def test_under_inductor_and_bad_offsets_train_nothing(attend, launches):
    twins = Twins(attend)
    twins.train(LENGTHS[:3])
    ids, _, times = make_batch([4, 9, 2])
    for bad in ([0, 9, 4, 15], [0, 4, 13, 16], [-1, 4, 13, 15], [0, 4, 2**62, 15]):
        with pytest.raises(compilepath.InvalidBatchError, match="offsets fall or point past the values"):
            twins.steps[0](ids, torch.tensor(bad), times)
    twins.check()
    assert len(launches) == 3 and graphs_compiled() == 1


@slow
def test_no_items_and_one_sample(without_inductor):
    Twins(models.silu_by_distance).train([LENGTHS[0], LENGTHS[3], [1], [71]])


@slow
@pytest.mark.parametrize("wrap", [compilepath.compile, lambda model: torch.compile(model, backend="compilepath")])
def test_a_compiled_forward_pass_is_rewritten_too(wrap, launches, without_inductor):
    twins = Twins(models.einsum_by_time, lambda model, optimizer: plain_step(wrap(model), optimizer))
    twins.train(LENGTHS[:2])
    assert len(launches) == 2


@slow
def test_the_option_turns_it_off(launches, without_inductor):
    Twins(models.causal_sdpa, options={"dense_kernels": False}).train(LENGTHS[:1])
    assert not launches


@pytest.mark.parametrize(
    "attend", [each if each is models.unmasked_softmax else pytest.param(each, marks=slow) for each in LEFT_PADDED]
)
def test_what_padding_may_reach_runs_as_written_and_explain_says_why(attend, launches):
    model = Model(attend)
    report = compilepath.explain(model, make_batch(LENGTHS[0]), torch.optim.SGD(model.parameters(), 0.1))
    (fallback,) = report.fallbacks
    assert "attention_models.py" in fallback.subject and LEFT_PADDED[attend] in fallback.reason and not launches


@slow
def test_a_mask_in_a_buffer_is_proven_again_when_it_changes(launches, without_inductor):
    twins = Twins(models.bmm_in_place)
    twins.train(LENGTHS[:1])
    for model in (twins.ours, twins.eager):
        model.future.data[0, -1] = False  # the first item now attends to the last position
    twins.train(LENGTHS[:2])
    assert len(launches) == 1


@slow
@pytest.mark.parametrize("poisoned", ["items.weight", "by_distance"])
@pytest.mark.parametrize("number", [torch.inf, torch.nan])
def test_infinities_and_nans_spread_as_in_eager(poisoned, number, without_inductor):
    model, batch = Model(models.silu_by_distance), make_batch([5, 40, 3])
    with torch.no_grad():
        model.get_parameter(poisoned)[batch[0][3] if poisoned == "items.weight" else 60] = number
        expected = model(*batch)[1]
        assert expected.isnan().any()
        torch.testing.assert_close(compilepath.compile(model)(*batch)[1], expected, equal_nan=True, **CLOSE)


@slow
def test_it_exports():
    model = Model(models.silu_by_distance).eval()
    exported = compilepath.export(model, make_batch(LENGTHS[0])).program.module()
    for lengths in LENGTHS[1:]:
        torch.testing.assert_close(exported(*make_batch(lengths)), model(*make_batch(lengths)), **CLOSE)
