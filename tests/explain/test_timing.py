"""`explain(timed=True)`, and what a user sees of a long compilation."""

import logging
import time

import pytest
import torch
from support import Ranker, batch, training_state
from torch.utils._pytree import tree_map

import compilepath
from compilepath.compiler import progress


def test_timing_names_the_parts_and_trains_nothing():
    model = Ranker()
    optimizer = torch.optim.Adam(model.parameters())
    before = tree_map(torch.clone, training_state(model, optimizer))
    report = compilepath.explain(model, [batch(0), batch(1)], optimizer, timed=True)
    parts = {each.part for each in report.timings if each.milliseconds > 0}
    assert parts >= {"looking up rows", "updating tables", "dense layers and their optimizers", "outside any graph"}
    assert "Time of a step" in str(report)
    torch.testing.assert_close(training_state(model, optimizer), before, rtol=0, atol=0)
    with pytest.raises(ValueError, match="needs its optimizer"):
        compilepath.explain(model, batch(0), timed=True)


def test_a_long_compilation_names_its_stage(monkeypatch, caplog):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0.01)
    monkeypatch.setattr("sys.stderr.isatty", lambda: False)
    with caplog.at_level(logging.INFO, "compilepath"), progress.reporting():
        while not caplog.records:
            time.sleep(0.01)
    assert "now tracing the model" in caplog.text
