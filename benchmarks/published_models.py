"""Models of torch-rechub, DeepCTR-Torch and RecBole, unmodified, each with the loss and optimizer of its trainer."""

import math
import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

USERS, ITEMS, FIELDS, FIELD_ROWS, HISTORY = 500_000, 200_000, 12, 100_000, 20


class Case(NamedTuple):
    model: nn.Module
    loss: Callable[..., torch.Tensor]  # of the model and a batch
    batch: Callable[[int], tuple[Any, ...]]  # of a size
    weight_decay: float = 0.0  # of Adam


def ids(rows: int, *shape: int) -> torch.Tensor:
    """From 1 up, by a 1/rank law, scattered over the table."""
    ranks = (torch.rand(shape) * math.log(rows - 1)).exp().long() - 1
    return 1 + ranks * 2_654_435_761 % (rows - 1)


def history(size: int) -> tuple[torch.Tensor, torch.Tensor]:
    lengths = torch.randint(1, HISTORY + 1, (size,))
    return ids(ITEMS, size, HISTORY) * (torch.arange(HISTORY) < lengths[:, None]), lengths


def labels(*shape: int) -> torch.Tensor:
    return torch.randint(2, shape).float()


def rechub(name: str) -> Case:
    from torch_rechub.basic.features import SequenceFeature, SparseFeature
    from torch_rechub.models import matching, multi_task, ranking

    fields = [SparseFeature(f"field{i}", FIELD_ROWS, 16) for i in range(FIELDS)]
    user, item = [SparseFeature("user", USERS, 16)], [SparseFeature("item", ITEMS, 16)]
    mlp = {"dims": [256, 128], "dropout": 0.2}

    def sequence(key: str, pooling: str) -> list[Any]:
        return [SequenceFeature(key, ITEMS, 16, pooling=pooling, shared_with="item")]

    model = {
        "DeepFM": lambda: ranking.DeepFM(fields, fields, mlp),
        "DCN": lambda: ranking.DCN(fields, 3, mlp),
        "DIN": lambda: ranking.DIN(
            user + item, sequence("history", "concat"), item, {"dims": [64, 32]}, {"dims": [36]}
        ),
        "MMOE": lambda: multi_task.MMOE(fields, ["classification"] * 2, 4, {"dims": [64]}, [{"dims": [32]}] * 2),
        "DSSM": lambda: matching.DSSM(user + sequence("history", "mean"), item, mlp, mlp),
        "GRU4Rec": lambda: matching.GRU4Rec(
            user, sequence("history", "concat"), item, sequence("others", "concat"), {"dims": [64, 16]}
        ),
    }[name]()

    def batch(size: int) -> tuple[Any, ...]:
        features = {each.name: ids(each.vocab_size, size) for each in (*fields, *user, *item)}
        features |= {"history": history(size)[0], "others": ids(ITEMS, size, 4)}
        return features, labels(size, 2) if name == "MMOE" else labels(size)

    def loss(model: Any, features: Any, targets: torch.Tensor) -> torch.Tensor:
        scores = model(features)
        if name == "GRU4Rec":
            return F.cross_entropy(scores, torch.zeros_like(targets).long())
        return F.binary_cross_entropy(scores, targets)

    return Case(model, loss, batch, weight_decay=1e-5)


def deepctr(name: str) -> Case:
    with mock.patch("threading.Thread"):  # in which its import asks the network for a newer version
        from deepctr_torch import models
        from deepctr_torch.inputs import SparseFeat, VarLenSparseFeat

    columns = [SparseFeat(f"field{i}", FIELD_ROWS, 16) for i in range(FIELDS)]
    if name == "DIN":
        viewed = VarLenSparseFeat(SparseFeat("hist_item", ITEMS, 16, embedding_name="item"), HISTORY, length_name="n")
        model = models.DIN([SparseFeat("user", USERS, 16), SparseFeat("item", ITEMS, 16), viewed], ["item"])
    else:
        model = models.MMOE(columns) if name == "MMOE" else getattr(models, name)(columns, columns)

    def batch(size: int) -> tuple[Any, ...]:
        packed = ids(FIELD_ROWS, size, FIELDS)
        if name == "DIN":
            packed = torch.column_stack([ids(USERS, size), ids(ITEMS, size), *history(size)])
        return packed.float(), labels(size, 2 if name == "MMOE" else 1)

    def loss(model: Any, packed: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        error = F.binary_cross_entropy(model(packed), targets, reduction="sum")
        return error + model.get_regularization_loss() + model.aux_loss

    return Case(model, loss, batch)


class _RecBoleData:
    """What its models read from a dataset."""

    def num(self, field: str) -> int:
        return USERS // 5 if field == "user_id" else ITEMS

    def inter_matrix(self, form: str) -> Any:
        from scipy.sparse import coo_matrix

        users, items = ids(self.num("user_id"), 300_000).numpy(), ids(ITEMS, 300_000).numpy()
        return coo_matrix((np.ones(len(users)), (users, items)), shape=(self.num("user_id"), ITEMS))


def recbole(name: str) -> Case:
    import recbole as library
    import yaml
    from recbole.data.interaction import Interaction
    from recbole.utils import get_model
    from scipy.sparse import dok_matrix

    with open(os.path.join(library.__path__[0], "properties", "model", f"{name}.yaml")) as file:
        config = yaml.safe_load(re.sub(r"\b(\d)e-", r"\1.0e-", file.read()))  # to YAML, 1e-5 is text
    config |= {"USER_ID_FIELD": "user_id", "ITEM_ID_FIELD": "item_id", "NEG_PREFIX": "neg_", "LABEL_FIELD": "label"}
    config |= {"LIST_SUFFIX": "_list", "ITEM_LIST_LENGTH_FIELD": "length", "MAX_ITEM_LIST_LENGTH": HISTORY}
    config |= {"device": "cpu", "require_pow": False, "loss_type": "BPR"}
    with mock.patch.object(dok_matrix, "_update", lambda self, data: self._dict.update(data), create=True):
        model = get_model(name)(config, data := _RecBoleData())  # LightGCN needs that method of older SciPy
    torch.autograd.set_detect_anomaly(False)  # its import turns that on, which would slow eager down

    def batch(size: int) -> tuple[Any, ...]:
        fields = {"user_id": ids(data.num("user_id"), size), "label": labels(size)}
        fields |= {"item_id": ids(ITEMS, size), "neg_item_id": torch.randint(1, ITEMS, (size,))}
        return (Interaction(fields | dict(zip(("item_id_list", "length"), history(size)))),)

    return Case(model, lambda model, interaction: model.calculate_loss(interaction), batch)


CASES = {
    f"{library.__name__}.{name}": partial(library, name)
    for library, names in (
        (rechub, ("DeepFM", "DCN", "DIN", "MMOE", "DSSM", "GRU4Rec")),
        (deepctr, ("DeepFM", "DIN", "MMOE")),
        (recbole, ("BPR", "NeuMF", "GRU4Rec", "SASRec", "LightGCN")),
    )
    for name in names
}
