import pytest
import torch

from compilepath.embedding.ops.gather import add_rows, gather_rows


@pytest.mark.parametrize(("samples", "count", "rows"), [(0, 3, 0), (5, 1, 40), (301, 20, 900)])
def test_picking_rows_matches_indexing(samples, count, rows):
    table, index = torch.randn(rows, 12, requires_grad=True), torch.randint(0, max(rows, 1), (samples, count))
    grad = torch.randn(samples, 12 * count + 5)[:, 5:]
    picked, expected = gather_rows(table, index, rows // 2, 4), table[index].flatten(1)
    assert torch.equal(picked, expected)
    (ours,), (theirs,) = (torch.autograd.grad(each, table, grad) for each in (picked, expected))
    theirs[: rows // 2] /= 4
    torch.testing.assert_close(ours, theirs)


def test_the_operators_pass_opcheck():
    index = torch.randint(0, 7, (5, 3))
    torch.library.opcheck(gather_rows, (torch.randn(7, 4, requires_grad=True), index, 3, 2))
    torch.library.opcheck(add_rows, (torch.randn(5, 12), index, 7, 3, 2))
