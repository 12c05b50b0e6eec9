"""A fixture for tests of what traces. Everything runs as usual, except that the final graph is interpreted."""

import pytest
import torch

from compilepath._compat import compiler


@pytest.fixture
def without_inductor(monkeypatch):
    interpret = torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr(compiler, "run_inductor", lambda graph, inputs, *settings: interpret(graph, list(inputs)))
