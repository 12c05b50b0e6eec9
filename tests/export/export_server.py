"""Runs both files of an export where only torch can be imported: `python export_server.py FOLDER`."""

import json
import sys
from pathlib import Path

sys.modules.update(dict.fromkeys(["compilepath", "torchrec", "fbgemm_gpu"]))

import torch  # noqa: E402
import torch._inductor.codecache  # noqa: E402

torch.set_num_threads(2)  # a failed check inside a parallel loop would end the process
folder = Path(sys.argv[1])
cases = torch.load(folder / "cases.pt")
package = torch._inductor.aoti_load_package(str(folder / "package.pt2"))
assert json.loads(package.get_metadata()["inputs.json"]) == cases["inputs"]


def assert_rejects(run, inputs):
    try:
        run(*inputs)
    except (RuntimeError, AssertionError):
        return
    raise SystemExit(f"{run} accepted {inputs}")


for inputs in cases["unlike"]:
    assert_rejects(package, inputs)
for run in (torch.export.load(folder / "model.pt2").module(), package):
    for inputs in cases["bad"]:
        assert_rejects(run, inputs)
    for inputs, expected in cases["good"]:
        torch.testing.assert_close(run(*inputs), expected, rtol=1e-4, atol=1e-5)
