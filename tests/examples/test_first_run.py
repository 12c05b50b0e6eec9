"""What a newcomer runs first: the demo, the quick start and the README's code."""

import importlib.util
import re

import pytest
import torch.distributed as dist
from support import graphs_compiled

from compilepath import doctor
from compilepath.__main__ import main
from scripts import ROOT, run_script

pytestmark = pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")


@pytest.fixture(autouse=True)
def no_process_group_left():
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def losses_in(printed):
    return [float(loss) for loss in re.findall(r"loss (\d\.\d+)", printed)]


@pytest.mark.parametrize(("absent", "title"), [(None, "DLRM"), ("torchrec", "FBGEMM")])
def test_the_demo(absent, title, capsys, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == absent else find_spec(name, *rest)
    )
    monkeypatch.setattr(doctor, "obstacles_to_demo", list)  # tested with the doctor
    assert main(["demo", "--steps", "100"]) == 0
    printed = capsys.readouterr().out
    losses = losses_in(printed)
    assert len(losses) == 11 and losses[-1] < 0.9 * losses[0]
    assert all(part in printed for part in (title, "compiled in", "graphs compiled: 1\n", "stock fused tables: "))


def test_the_quick_start(capsys):
    run_script("examples/dlrm.py")
    losses = losses_in(capsys.readouterr().out)
    assert losses[-1] < 0.2 * losses[0] and graphs_compiled() == 1


def test_the_readmes_code_runs_as_one_script(tmp_path, monkeypatch):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)
    (tmp_path / "readme.py").write_text("\n".join(blocks))
    monkeypatch.chdir(tmp_path)
    run_script(tmp_path / "readme.py")
    assert graphs_compiled() >= 1


def test_the_example_that_exports_and_serves(capfd):
    run_script("examples/export_and_serve.py")
    served, eager = (re.findall(r"-?\d+\.\d+", line) for line in capfd.readouterr().out.splitlines()[-2:])
    assert len(served) == 2 and list(map(float, served)) == pytest.approx(list(map(float, eager)), abs=1e-3)
