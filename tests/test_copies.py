"""Steps and compiled models, copied, pickled and wrapped as trainers do."""

import copy
import functools
import io
import pickle
import types

import pytest
import torch
from plain import Scorer, is_one_graph, sample, samples, scorers
from support import CLOSE, Pair, Ranker, batch, in_backward
from torch import nn

import compilepath
from compilepath.compiler.settings import Settings

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")
copying = pytest.mark.parametrize("copied", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])


@copying
def test_a_copied_step_trains_the_copied_model(copied):
    pair = Pair(Scorer, lambda model: torch.optim.Adam(model.parameters(), eps=1e-3)).train(samples(9))
    original, before = pair.model, copy.deepcopy(pair.model.state_dict())
    original.held = pair.optimizer, pair.step  # as a module that trains itself holds them
    pair.models[0] = copied(copied(original))
    pair.optimizers[0], pair.step = pair.models[0].held
    pair.train(samples(7, 12))
    torch.testing.assert_close(original.state_dict(), before, rtol=0, atol=0)


@pytest.mark.usefixtures("without_inductor")
def test_a_copy_that_would_train_differently_refuses_to():
    with pytest.raises(RuntimeError, match="in-backward optimizers"):
        copy.deepcopy(Pair(lambda: in_backward(Ranker())).step)(batch(0))
    step = Pair(Scorer, accumulation_steps=2).step
    step(*sample(9))
    with pytest.raises(RuntimeError, match="accumulation window"):
        copy.deepcopy(step)(*sample(9))


def doubling(forward):
    @functools.wraps(forward)
    def wrapper(*arguments):
        return 2 * forward(*arguments)

    return wrapper


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: doubling(model.forward),
        lambda model: types.MethodType(doubling(model.forward.__func__), model),
    ],
    ids=["bound", "rebound"],
)
def test_a_trainer_may_wrap_forward(wrap):
    pair = scorers(route="wrapper")
    for model in (pair.compiled, pair.reference):
        model.register_forward_hook(lambda module, inputs, output: output + 1)
        model.forward = wrap(model)
    pair.train(samples(9, 7))
    assert is_one_graph(pair.compiled, *sample(9))
    for model in (pair.model, pair.compiled.forward):
        expected = (pair.reference if model is pair.model else pair.reference.forward)(*sample(9))
        torch.testing.assert_close(model(*sample(9)), expected, **CLOSE)


@copying
@pytest.mark.usefixtures("without_inductor")
def test_a_compiled_model_is_copied_with_a_trainer_that_refers_to_it(copied):
    model = Scorer()
    model.trainer = types.SimpleNamespace(model=compilepath.compile(model))
    for twin in (copied(model).trainer.model, copied(model.trainer.model)):
        assert twin.head is twin.trainer.model.head and twin.head is not model.head
        torch.testing.assert_close(twin(*sample(9)), model(*sample(9)))


def test_modules_that_torch_makes_from_a_compiled_one_work():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)), torch.randn(2, 3)
    compiled = compilepath.compile(model)
    for part in (compiled[:2], copy.deepcopy(compiled[:2])):
        torch.testing.assert_close(part(x), model[:2](x))
    torch.testing.assert_close(compiled._replicate_for_data_parallel()(x), model(x))


@pytest.mark.usefixtures("without_inductor")
def test_a_module_that_release_0_1_0_pickled_still_loads():
    class Released(pickle.Pickler):
        def reducer_override(self, value):
            if not isinstance(value, Settings):
                return NotImplemented
            return object.__new__, (Settings,), {"kernels": value.kernels, "inductor": value.inductor}

    model, stream = Scorer(), io.BytesIO()
    Released(stream, protocol=2).dump(compilepath.compile(model))
    old = stream.getvalue().replace(b"compilepath.compiler.settings", b"compilepath.graph.settings")
    assert old != stream.getvalue()
    torch.testing.assert_close(pickle.loads(old)(*sample(9)), model(*sample(9)))
