import logging
import os
import signal

import pytest
import torch
import torch._dynamo
from without_inductor import without_inductor  # noqa: F401

from compilepath.dense import launch as dense_kernels
from compilepath.kernels.cpp import build

# Workers already use every core.
if os.environ.get("PYTEST_XDIST_WORKER"):
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch.set_num_threads(1)

# A shell's background job starts with Ctrl-C ignored, and some tests raise it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# pytest puts a handler on every logger that does not propagate, and with one here torch dumps every graph it makes.
logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    torch.manual_seed(0)


@pytest.fixture(params=[8, 16])
def lanes(request, monkeypatch):
    """Both register widths, whichever this CPU has."""
    render = build.render
    monkeypatch.setattr(build, "render", lambda names, constants: render(names, {"LANES": request.param}))
    dense_kernels._kernel.cache_clear()
    yield
    dense_kernels._kernel.cache_clear()
