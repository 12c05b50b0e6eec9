from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import pytest
import torch

from compilepath import batches


@dataclass(frozen=True, slots=True)
class Frozen:
    ids: object


@dataclass(frozen=True, slots=True)
class Derived(Frozen):
    name: str = "clicks"


class Plain:
    def __init__(self, ids):
        self.ids, self.itself = ids, self


HOLDERS = [
    lambda ids: [ids],
    lambda ids: {"ids": ids},
    lambda ids: UserDict(ids=ids),
    lambda ids: SimpleNamespace(ids=ids),
    namedtuple("Named", "ids"),
    Derived,
    Plain,
]


@pytest.mark.parametrize("hold", HOLDERS)
def test_tensors_are_replaced_in_a_copy_of_the_same_class(hold):
    ids = torch.arange(3)
    batch = hold(ids)
    mapped = batches.map_tensors(torch.neg, batch, reach=1)
    assert type(mapped) is type(batch)
    assert batches.find(mapped, reach=1)[0].tolist() == [0, -1, -2]
    assert list(map(id, batches.find(batch, reach=1))) == [id(ids)]
    assert batches.map_tensors(lambda tensor: tensor, batch, reach=1) is batch


def test_modules_and_objects_out_of_reach_stay_closed():
    near, far = torch.zeros(1), torch.ones(1)
    batch = MappingProxyType({"near": near, "data_set": Plain(far), "model": torch.nn.Linear(1, 1)})
    assert batches.find(batch) == [near]
    assert batches.find(batch, reach=1) == [near, far]
