"""Keeps docs/support.md and docs/adapters.md true."""

import importlib
import re
import warnings
from pathlib import Path

import pytest
import torch
from fbgemm_models import DRIFTED
from support import Pair, batches, graphs_compiled
from supported import CASES, Reading, adagrad
from torch import nn
from torchrec.models import deepfm, dlrm
from torchrec.models.experimental import transformerdlrm
from without_inductor import EVERY_ENTRY, UNDER_INDUCTOR

import compilepath
from compilepath import frontend
from compilepath._compat import patches
from compilepath._compat import torchrec as private_torchrec
from compilepath.frontend.shim import REDIRECTED

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "support.md").read_text()
ROWS = {case: claims for case, *claims in re.findall(r"^\| (.+) \| (One|Split) \| (\w+) \|$", PAGE, re.MULTILINE)}


@pytest.mark.parametrize("route", ["step", "wrapper", "backend", "pipeline"] if EVERY_ENTRY else ["step"])
@pytest.mark.parametrize("row", ROWS)
def test_a_row(row, route, request):
    if not UNDER_INDUCTOR:
        request.getfixturevalue("without_inductor")
    (graph, kernels), case = ROWS[row], CASES[row]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", compilepath.SlowPathWarning)
        pair = Pair(case.build, case.optimize, route, case.close).train(case.batches)
    slow = any(each.category is compilepath.SlowPathWarning for each in caught)
    if graph == "One":
        assert (not slow or (route == "pipeline" and "no length" in row)) and not torch._dynamo.utils.counters[
            "graph_break"
        ]
        assert graphs_compiled() <= {"backend": 3, "pipeline": 2}.get(route, 1)
    else:
        assert slow or route != "step"

    last = case.batches[-1]() if callable(case.batches[-1]) else case.batches[-1]
    with torch.profiler.profile() as profile:
        pair.step(*(last if type(last) is tuple else (last,)))
    called = {event.name for event in profile.events()}
    used = {"compilepath::pool": "Generated", "compilepath::fbgemm_lookup": "FBGEMM"}
    assert ([name for operator, name in used.items() if operator in called] or ["torch"]) == [kernels]
    assert called.isdisjoint(f"fbgemm::{name}" for name in DRIFTED)


def test_the_page_leaves_nothing_out():
    frontend.install()
    assert ROWS.keys() == CASES.keys()
    models = [each for module in (dlrm, deepfm, transformerdlrm) for each in vars(module).values()]
    models = [cls for cls in models if isinstance(cls, type) and issubclass(cls, nn.Module)]
    names = [cls.__name__ for cls in models if cls.__module__.startswith("torchrec.models.")]
    names += [cls.__name__ for cls in REDIRECTED if cls.__module__.startswith(("torchrec.modules.", "fbgemm_gpu."))]
    assert [name for name in (*names, *DRIFTED) if f"`{name}`" not in PAGE and not name.endswith("Arch")] == []


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")
def test_the_example_adapter(tmp_path, monkeypatch):
    script = tmp_path / "looped.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", (DOCS / "adapters.md").read_text(), re.DOTALL)))
    monkeypatch.syspath_prepend(tmp_path)
    example = importlib.import_module("looped")

    def read(tables, batch):
        return [tables(batch.features.values(), batch.features.lengths())]

    monkeypatch.delattr(compilepath.optim.rows, "dense_gradients")
    Pair(lambda: Reading(read, example.LoopedBags(40, 4)), adagrad).train(batches())
    assert graphs_compiled() == 1
    tables, batch = example.LoopedBags(40, 4), (torch.tensor([7, 39, 0]), torch.tensor([1, 0, 2]))
    program = compilepath.export(tables, (torch.arange(9), torch.tensor([2, 3, 0, 4]))).program
    torch.testing.assert_close(program.module()(*batch), tables(*batch))


def test_every_patched_class_is_listed():
    frontend.install()
    patched = {name.split(".")[-2] for name in patches.APPLIED if name.startswith(("torchrec.", "fbgemm_gpu."))}
    page = (DOCS / "adapters.md").read_text()
    assert patched and [name for name in patched if f"`{name}`" not in page] == []


def test_a_private_attribute_that_has_gone_is_named(monkeypatch):
    monkeypatch.setattr(private_torchrec, "_unprobed", [])
    private_torchrec.private("torchrec:KeyedJaggedTensor", "_gone")
    with pytest.raises(ImportError, match=r"KeyedJaggedTensor\._gone"):
        private_torchrec.probe()
