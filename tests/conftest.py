import logging
import os

import pytest
import torch
import torch._dynamo
from without_inductor import without_inductor  # noqa: F401

# Workers already use every core.
if os.environ.get("PYTEST_XDIST_WORKER"):
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch.set_num_threads(1)

# pytest puts a handler on every logger that does not propagate, and with one here torch dumps every graph it makes.
logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    torch.manual_seed(0)
