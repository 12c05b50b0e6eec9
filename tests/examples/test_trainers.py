"""The tables keep their row updates inside a library's own loop."""

import copy
import importlib
import pickle
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import CLOSE, graphs_compiled
from torch import nn

import compilepath

with mock.patch.object(sys, "path", [str(Path(__file__).parents[2] / "examples"), *sys.path]):
    example = vars(importlib.import_module("trainers"))  # Dynamo must be able to import a model's module


@pytest.fixture
def no_dense_gradient(monkeypatch):
    monkeypatch.delattr(compilepath.optim.rows, "dense_gradients")


@pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")
@pytest.mark.parametrize("library", example["TRAINERS"])
def test_the_recipes_train_as_eager_does(library, monkeypatch):
    pytest.importorskip(library)
    made, make = [], compilepath.optim.rows.dense_gradients
    monkeypatch.setattr(compilepath.optim.rows, "dense_gradients", lambda *given: made.append(1) or make(*given))
    model, loader = example["BPR"](), example["random_triples"](1100)
    reference = copy.deepcopy(model)
    example["TRAINERS"][library](model, loader)
    example["TRAINERS"][library](reference, loader, compile=lambda model: model)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-4)
    assert graphs_compiled() == 1
    assert len(made) == (2 if library == "lightning" else 0)  # it ends by moving the model, with its last gradients


class Library(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(30, 4), nn.Linear(4, 1)

    def forward(self, ids):
        return self.head(self.table(ids))

    def vectors(self, ids):
        return self.table(ids)

    def calculate_loss(self, ids):
        return self.forward(ids).square().mean() + self.vectors(ids + 1).sin().mean()

    def describe(self):
        return f"{len(self.table.weight)} rows"

    def fit(self, all_ids, closes):
        optimizer = torch.optim.Adam(self.parameters(), 0.01, eps=1e-3)

        def closure():
            optimizer.zero_grad()
            self.calculate_loss(ids).backward()

        for ids in all_ids.split(7):  # noqa: B007
            optimizer.step(closure) if closes else (closure(), optimizer.step())
        return optimizer.state_dict()


@pytest.mark.parametrize("closes", [False, True])
def test_a_models_own_loop_uses_its_compiled_loss(closes, no_dense_gradient, without_inductor):
    model, ids = Library(), torch.randint(29, (40,))
    reference, compiled = copy.deepcopy(model), pickle.loads(pickle.dumps(compilepath.compile(model)))
    torch.testing.assert_close(compiled.fit(ids, closes)["state"], reference.fit(ids, closes)["state"], **CLOSE)
    torch.testing.assert_close(compiled.state_dict(), reference.state_dict(), **CLOSE)
    assert compiled.describe() == "30 rows" and graphs_compiled() == 1


class Penalised(Library):
    def get_regularization_loss(self):
        return sum(0.01 * each.square().sum() for each in self.parameters())


def test_a_penalty_of_its_own_is_compiled_and_stepped_by_the_fused_kernel(no_dense_gradient, without_inductor):
    reference, ids = Penalised(), torch.randint(29, (40,))
    models, names = [reference, compilepath.compile(copy.deepcopy(reference))], []
    for model in models:
        optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)
        for each in ids.split(7):
            optimizer.zero_grad()
            (model(each).square().mean() + model.get_regularization_loss()).backward()
            with torch.profiler.profile() as profile:
                optimizer.step()
        names.append({event.name for event in profile.events()})
    torch.testing.assert_close(*(model.state_dict() for model in models), **CLOSE)
    assert graphs_compiled() == 2 and ["aten::_fused_adam_" in each for each in names] == [False, True]
