"""The GPU benchmark's own logic. Nothing here depends on a time."""

from dataclasses import replace

import pytest
import torch

import compilepath
from scripts import import_script

benchmark = import_script("benchmarks/gpu.py")
CPU = torch.device("cpu")
TINY = benchmark["Workload"](features=2, rows=50, width=4, samples=3, bag=2, user_features=1, user_bag=3)


@pytest.mark.parametrize("w", [TINY, replace(TINY, user_features=0, dlrm=True)], ids=["variable", "dlrm"])
def test_each_plain_feature_reads_its_own_stretch_of_the_table(w):
    models = benchmark["plain_models"]
    model, batch = models.build_model(w, CPU), models.build_batch(w, 0)
    _, lengths, inverse = benchmark["draw_bags"](w, w.samples, torch.Generator().manual_seed(0))
    model.tables.weight.data[: w.rows], model.tables.weight.data[w.rows :] = 1, 100
    pooled = []
    model.head.register_forward_pre_hook(lambda module, arguments: pooled.append(arguments[1][:, :, 0].tolist()))
    model(batch)
    assert pooled == [torch.stack([lengths[0][inverse[0]], 100 * lengths[1]], 1).tolist()]


def test_a_report_names_its_baseline_and_its_targets(monkeypatch, capsys):
    def eager_step(model, optimizers, **options):
        step = benchmark["loop"](model, optimizers)
        step.check = lambda: None
        return step

    monkeypatch.setattr(torch, "compile", lambda module, **options: module)
    monkeypatch.setattr(compilepath, "compile_step", eager_step)
    field = benchmark["plain_field"](TINY, CPU, {benchmark["REPLAY"]: None})
    benchmark["measure"]("ranking", field, TINY, CPU, benchmark["copy_bandwidth"](CPU), rehearse=True)
    report = capsys.readouterr().out
    assert "3 samples; the baseline is: nn.EmbeddingBag" in report and "24 samples" in report
    assert (
        report.count("target 3") == 1
        and report.count("GB/s") == 4
        and report.count("backward") == 2
        and "stock" not in report
    )

    with pytest.raises(AssertionError, match="b learns otherwise"):
        benchmark["require_same_losses"]({"a": lambda _: [1.0], "b": lambda _: [1.1]}, [torch.zeros(1)], CPU)
