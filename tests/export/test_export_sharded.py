"""The recipe under "Sharded checkpoints" in docs/export.md."""

import os
import subprocess
import sys

import export_sharded
import torch
import torch.distributed.checkpoint as checkpoint
from export_models import jagged

import compilepath


def test_a_sharded_checkpoint_exports_in_one_process(tmp_path):
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = [
        subprocess.Popen([sys.executable, export_sharded.__file__, tmp_path, str(rank)], env=loopback)
        for rank in range(export_sharded.RANKS)
    ]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0] * len(ranks)
    finally:
        for rank in ranks:
            rank.kill()

    model = export_sharded.build_model("cpu")
    state = model.state_dict()
    checkpoint.load(state, checkpoint_id=tmp_path / "checkpoint")
    model.load_state_dict(state)
    exported = compilepath.export(model, (jagged(4),))

    scores = exported.program.module()(*exported.flatten(jagged(9)))
    torch.testing.assert_close(scores, torch.load(tmp_path / "scores_0.pt"))
