"""A fixture for tests of what traces. Everything runs as usual, except that the final graph is interpreted."""

import pytest
import torch

from compilepath.graph.settings import Settings


@pytest.fixture
def without_inductor(monkeypatch):
    interpret = torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr(Settings, "compile", lambda settings, graph, inputs: interpret(graph, list(inputs)))
