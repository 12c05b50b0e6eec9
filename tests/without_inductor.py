"""A fixture for tests of what traces. Everything runs as usual, except that the final graph is interpreted."""

import os

import pytest
import torch

from compilepath._compat import compiler

# Either switch puts the support table's rows and the sharded cases under Inductor. CI may set the second.
EVERY_ENTRY = os.environ.get("COMPILEPATH_TEST_ALL") == "1"
UNDER_INDUCTOR = os.environ.get("COMPILEPATH_TEST_INDUCTOR") == "1" or EVERY_ENTRY
slow = pytest.mark.skipif(not UNDER_INDUCTOR, reason="slow; set COMPILEPATH_TEST_INDUCTOR=1")


def interpret(graph, inputs, *settings):
    return torch._dynamo.lookup_backend("aot_eager")(graph, list(inputs))


@pytest.fixture
def without_inductor(monkeypatch):
    monkeypatch.setattr(compiler, "run_inductor", interpret)
