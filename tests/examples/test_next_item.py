"""The next-item example, on made-up ratings."""

import re

import pytest
import torch
from made_up import made_up_ratings
from support import graphs_compiled

from scripts import import_script, run_script

SCRIPT = "examples/movielens/next_item.py"


@pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")
def test_eager_and_compiled_learn_the_same(tmp_path, capsys, without_inductor):
    ratings = made_up_ratings(users=32)
    ratings["movie"] = (5 * ratings.user + ratings.time) % 150  # each movie follows the one before it
    ratings.to_csv(tmp_path / "u.data", sep="\t", header=False, index=False)
    run_script(SCRIPT, tmp_path, "--epochs", 3, "--seeds", 2)
    *by_seed, popularity, eager, compiled = map(float, re.findall(r"NDCG@10 ([\d.]+)", capsys.readouterr().out))
    assert popularity < 0.1 and eager > 0.3 and compiled == pytest.approx(eager, abs=0.01)
    assert by_seed[1::2] == pytest.approx(by_seed[::2], abs=0.01) and by_seed[0] != by_seed[2]
    assert graphs_compiled() == 1


def test_a_rank_leaves_out_rated_movies_and_loses_ties():
    scores = torch.tensor([[9.0, 5, 5, 7] + [0] * 12, [1.0] * 16])
    found = import_script(SCRIPT)["quality"](lambda batch: scores, [torch.tensor([0, 4, 1]), torch.tensor([0, 4, 1])])
    assert found == (0.5, 0.25)  # third, and fourteenth
