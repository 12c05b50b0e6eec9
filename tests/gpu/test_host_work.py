"""What a graph does on the host is found before it is recorded. Fake tensors stand in for the GPU's."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from compilepath.compiler.capacities import NotReplayable, find_roles
from compilepath.compiler.gradients import Gradients
from compilepath.compiler.passes.guard_writes import guard_writes
from compilepath.embedding.ops.lookup import check_bags, pool

GPU = torch.device("cuda", 0)


def trace(extra):
    def forward(handle, keys, strides, on_host, ids, lengths):
        offsets, extents, _ = check_bags(handle, keys, ids, lengths, None, strides, None, 4, 1)
        return [extra(pool(handle, ids, offsets, extents, None, None, [], [4, 8], 0), on_host, strides)]

    with FakeTensorMode():
        fakes = [torch.empty(1, dtype=torch.float64), torch.empty(1).long(), torch.empty(1, 1).long(), torch.empty(())]
        fakes += [torch.empty(size, dtype=torch.int64, device=GPU) for size in (9, 4)]
        return make_fx(forward)(*fakes), fakes


def roles_of(extra):
    graph, fakes = trace(extra)
    return find_roles(Gradients(graph, fakes, list(graph.graph.output_node().args[0]), {}, []), fakes, {3}, GPU)


def test_batch_sizes_per_feature_move_to_the_device_and_handles_do_not():
    assert roles_of(lambda pooled, on_host, strides: pooled).copied == [2, 4, 5]


@pytest.mark.parametrize(
    "extra",
    [
        lambda pooled, on_host, strides: pooled * on_host,
        lambda pooled, on_host, strides: pooled * torch.rand(()),
        lambda pooled, on_host, strides: pooled * strides.sum(),
        lambda pooled, on_host, strides: (on_host.add_(1), pooled)[1],
        lambda pooled, on_host, strides: strides,
    ],
    ids=["buffer", "random", "strides", "counter", "output"],
)
def test_work_on_the_host_is_not_replayed(extra):
    with pytest.raises(NotReplayable, match="a tensor on cpu"):
        roles_of(extra)


def test_state_on_the_host_is_masked_by_the_devices_flag():
    graph, _ = trace(lambda pooled, on_host, strides: (on_host.copy_(on_host + 1), pooled)[1])
    guard_writes(graph.graph)
    (write,) = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    masked = write.args[1]
    assert masked.target is torch.ops.aten.where.self and masked.args[0].meta["val"].is_cpu
