"""Schemas and fake kernels agree with the real operators."""

import direct
import pytest
import torch
from support import Ranker, bag_tables, batch, jagged
from torch.library import opcheck
from torch.utils._python_dispatch import TorchDispatchMode

import compilepath
from compilepath.embedding.ops import lookup
from compilepath.optim import ops as update

each_kind = pytest.mark.parametrize(("weighted", "variable"), [(False, False), (True, True)], ids=["plain", "weighted"])


@each_kind
def test_lookup_operators(weighted, variable):
    tables = bag_tables(weighted=weighted).requires_grad_(False)
    owner, features = direct.lookup_of(tables), jagged(0, weighted=weighted, variable=variable)
    opcheck(lookup.check_bags, direct.check_arguments(owner, features))
    if weighted:
        features.weights().requires_grad_()
    arguments = direct.pool_arguments(owner, features)
    opcheck(lookup.pool, arguments)
    handle, *bags = (each if each is None else each.detach() for each in arguments[:6])
    grad = torch.randn(features.stride(), owner.tables.dim)
    leaf = torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: opcheck(lookup.hand_over, (handle, grad, *bags, [], 0)) and None)
    leaf.backward()  # it runs only within a backward pass
    if weighted:
        opcheck(lookup.weight_gradient, (handle, grad, *bags, []))


def test_update_operators():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "compilepath":
                seen[func] = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.detach().clone(), args)
            return func(*args, **(kwargs or {}))

        @classmethod
        def ignore_compile_internals(cls):
            return True

    model, seen = Ranker(), {}
    by_row, dense, *_ = model.parameters()
    optimizers = [torch.optim.SGD([by_row], lr=0.1), torch.optim.Rprop([dense])]
    step = compilepath.compile_step(model, optimizers, max_grad_norm=1.0)
    with Recorder():
        step(batch(0))
    for operator in (update.update_tables, update.dense_gradients, update.squared_norm):
        opcheck(operator, seen[operator])
