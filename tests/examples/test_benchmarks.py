"""The benchmarks' own arithmetic and checks. Nothing here depends on a time."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from scripts import import_script

contenders = import_script("benchmarks/contenders.py")
TINY = contenders["Workload"](features=2, rows=50, width=4, samples=16, bag=2, user_features=1, user_bag=5)


@pytest.mark.parametrize(
    "script", ["sweep", "scaling", "compile_time", "sequence", "precision", "collisions", "many_ranks"]
)
def test_the_scripts_import(script):
    assert callable(import_script(f"benchmarks/{script}.py")["main"])


def test_the_floor_counts_three_products_a_layer_and_only_the_rows_in_use():
    count_work = import_script("benchmarks/floor.py")["count_work"]
    assert count_work(TINY).flops == 3 * 2 * 16 * ((13 + 2 * 4) * 64 + 64)
    one_hot = replace(TINY, bag=1, user_features=0, skewed=False)
    one_row, all_differ = (count_work(replace(one_hot, rows=rows)).bytes for rows in (1, 10**9))
    assert all_differ - one_row == 2 * (2 * 15) * 4 * (4 + 1)


def test_a_trainer_that_learns_something_else_is_refused():
    trainers = {name: contenders["Trainer"](lambda batch, loss=loss: (loss,)) for name, loss in (("a", 1), ("b", 1.01))}
    with pytest.raises(AssertionError, match="b has the losses"):
        contenders["warm_up"](TINY, trainers)


def test_a_race_from_start_to_chart(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # spares stock's two compilations
    try:
        trainers = contenders["stock"](TINY)
        monkeypatch.undo()
        trainers["compile_step"] = contenders["ours"](TINY)
        contenders["warm_up"](TINY, trainers)
        milliseconds = contenders["race"](TINY, trainers, rounds=1)
    finally:
        dist.destroy_process_group()
    assert milliseconds.keys() == trainers.keys() and len(trainers) == 4
    import_script("benchmarks/chart.py")["draw"]({"tiny": milliseconds}, "a machine", tmp_path / "chart.svg")
    assert f"{milliseconds['compile_step']:.1f} ms" in (tmp_path / "chart.svg").read_text()
