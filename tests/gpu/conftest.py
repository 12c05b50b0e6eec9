"""Each test that takes `device` runs in Triton's interpreter, and again on a GPU if there is one, real or simulated.

This folder needs only torch and Triton. Its tests of TorchRec models are skipped where that is missing.
"""

import importlib.util

import pytest
import torch
import torch.distributed as dist

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(params=[pytest.param("cuda", marks=needs_gpu)])
def gpu():
    """For what only CUDA can show: a real GPU, or the simulated one."""
    return torch.device("cuda", 0)


@pytest.fixture
def one_rank(gpu, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def graphs(device, monkeypatch):
    """Counts CUDA graphs and their replays. Without a GPU, a tape stands in for them."""
    from tape import count_graphs, stand_in_for_graphs

    if device.type == "cpu":
        stand_in_for_graphs(monkeypatch)
    return count_graphs(monkeypatch)
