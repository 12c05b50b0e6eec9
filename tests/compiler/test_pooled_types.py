"""Under autocast, a lookup writes its rows in the type that reads them, where that changes no result."""

import pytest
import torch
from support import Pair, Ranker, batch, graphs_compiled

from compilepath.embedding.launch import cpp


class AlsoInFloat32(Ranker):
    def forward(self, batch):
        pooled = self.pooled(batch.features)
        scores = self.head(torch.cat([batch.dense, pooled], dim=1))[:, 0]
        return (scores - batch.labels).pow(2).mean() + pooled.pow(2).mean(), scores


@pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")
@pytest.mark.parametrize(
    ("build", "route", "dtype"),
    [(Ranker, "step", torch.bfloat16), (Ranker, "wrapper", torch.bfloat16), (AlsoInFloat32, "step", torch.float32)],
)
def test_pooled_rows_arrive_in_the_type_that_is_read(monkeypatch, build, route, dtype):
    written, pool = set(), cpp.pool
    monkeypatch.setattr(cpp, "pool", lambda tables, bags, out: (written.add(out.dtype), pool(tables, bags, out)))
    pair = Pair(build, route=route, close={"rtol": 2e-2, "atol": 5e-3})
    for seed in range(3):
        with torch.autocast("cpu", torch.bfloat16):
            pair.train([batch(seed, variable=True)])
    assert written == {dtype} and graphs_compiled() == 1
