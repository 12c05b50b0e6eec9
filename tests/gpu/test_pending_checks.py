"""Under Inductor, a bad batch trains nothing, however late the host hears of it."""

import pytest
import torch
from twins import ROWS, Plain, Twins, delay_checks, never_waiting, plain_batch

from compilepath import InvalidBatchError
from compilepath._compat.compiler import graphs_compiled


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_late_checks_leave_eagers_state(device, mode, monkeypatch):
    def optimize(model):  # both rates follow the step count, which a bad step must not advance
        dense = [*model.head.parameters(), *model.norm.parameters()]
        fused = model.head.weight.is_cuda
        return [torch.optim.Adam(dense, 0.05, fused=fused), torch.optim.SparseAdam(model.table.parameters(), 0.05)]

    if device.type == "cpu" and mode is None:
        pytest.skip("on a CPU, the first steps of the other mode run this way")
    delay_checks(monkeypatch)
    twins = Twins(device, lambda device: Plain(sparse=True).to(device), optimize, mode=mode)
    good = plain_batch(0)
    bad = good._replace(ids=good.ids.index_fill(0, torch.tensor(3), ROWS))
    twins.refuse(bad, f"step 1: feature 'input of .*' has id {ROWS}")  # the optimizers have no state yet, and get none
    twins.train(map(plain_batch, range(3)))
    twins.refuse(bad, "step 5: ")

    moved = bad.to(device)
    for seed in (3, 4):
        with never_waiting(device):
            twins.step(moved)
        twins.train([plain_batch(seed)], steady=True)
    with pytest.raises(InvalidBatchError, match=r"step 6: .*\nstep 8: .*has id"):
        twins.step.check()
    twins.check()

    twins.step(moved)
    twins.train(map(plain_batch, range(5, 8)), steady=True)
    with pytest.raises(InvalidBatchError, match="step 10: "):  # the host runs only so far ahead
        twins.step(good.to(device))
    twins.train_twin(good)  # the call that raised has trained its own batch
    twins.step.check()
    torch.testing.assert_close(twins.state(0), twins.state(1), rtol=1e-3, atol=1e-4, check_device=False)
    assert graphs_compiled() == 1


def test_the_route_for_hooks_masks_a_bad_batch_too(device):
    def build(device):
        model = Plain().to(device)
        model.head.weight.register_hook(lambda grad: grad / 2)
        return model

    twins, good = Twins(device, build), plain_batch(0)
    twins.train([good])
    twins.refuse(good._replace(ids=good.ids - ROWS), "step 2: feature 'input of .*' has id -")
    twins.train([plain_batch(1)], steady=True)
    twins.check()
