"""Every `torch.ops.fbgemm` operator that TorchRec calls in training has a fake kernel that matches the real one."""

import re
from pathlib import Path

import fbgemm_gpu
import pytest
import torch
import torchrec
from fbgemm_models import DRIFTED
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from compilepath import frontend
from compilepath._compat.operators import has_fake_kernel, has_kernel
from compilepath.frontend.fbgemm import fakes as fbgemm_fakes

frontend.install()
CPU = torch.device("cpu")
NOT_TRAINING = re.compile(r"test|quant|infer|benchmark")


def called_operators():
    root, own = Path(torchrec.__file__).parent, Path(fbgemm_gpu.__file__).parent
    files = [path for part in ("sparse", "modules", "distributed") for path in (root / part).rglob("*.py")]
    files = [path for path in files if not NOT_TRAINING.search(str(path.relative_to(root)))]
    files += own.glob("permute_pooled_embedding_modules*.py")  # modules that TorchRec builds on
    names = {name for path in files for name in re.findall(r"torch\.ops\.fbgemm\.(\w+)", path.read_text())}
    return sorted(name for name in names | fbgemm_fakes.FAKES.keys() if hasattr(torch.ops.fbgemm, name))


def ints(*values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype)


def samples():
    lengths, offsets, ids = ints(2, 0, 1, 3), ints(0, 2, 2, 3, 6), ints(5, 1, 1, 7, 0, 3)
    weights, order, pooled = torch.rand(6), ints(1, 0, dtype=torch.int32), torch.rand(3, 12)
    bucketize = (lengths, ids, True, True, ints(4, 4), 2)
    regroup = ([["a", "b"]], [[4, 8]], [["b"], ["a"]])
    permutation = (pooled, ints(0, 4, 12), ints(1, 0), ints(0, 8, 12), ints(1, 0))
    identities, _ = torch.ops.fbgemm.create_zch_buffer(8, device=CPU)
    return {
        "all_to_one_device": ([pooled], CPU),
        "asynchronous_complete_cumsum": (lengths,),
        "asynchronous_exclusive_cumsum": (lengths,),
        "asynchronous_inclusive_cumsum": (lengths,),
        "batch_index_select_dim0": (torch.rand(20), ints(0, 1, 2, 0), [2, 2], [2, 3], [4, 4], True),
        "block_bucketize_sparse_features": (*bucketize, weights),
        "block_bucketize_sparse_features_2d_weights": (*bucketize, torch.rand(6, 2), 2),
        "block_bucketize_sparse_features_inference": (*bucketize, weights, None, -1, None, True),
        "create_zch_buffer": (8, True, CPU),
        "expand_into_jagged_permute": (ints(1, 0), ints(0, 2, 6), ints(0, 4, 6), 6),
        "get_unique_indices": (ids, 8, True),
        "get_unique_indices_with_inverse": (ids, 8, True, True),
        "group_index_select_dim0": ([pooled, torch.rand(2, 4)], [ints(0, 2, 2), ints(1, 1, 0)]),
        "invert_permute": (order,),
        "is_uvm_tensor": (pooled,),
        "jagged_index_select_2d_forward_v2": (torch.rand(6, 4), ints(3, 0), offsets[1:], ints(3, 5)),
        "jagged_to_padded_dense": (torch.rand(6, 4), [offsets], [2], 0.5),
        "jagged_unique_indices": (ints(0, 8, 16), ints(0, 1, 2), offsets, ids),
        "keyed_jagged_index_select_dim1": (ids, lengths, offsets, ints(1, 0), 2, weights, 6),
        "kt_regroup_arguments": (pooled, *regroup),
        "merge_pooled_embeddings": ([pooled, pooled + 1], 3, CPU, 1),
        "new_unified_tensor": (pooled, [2, 3], False),
        "offsets_range": (offsets[:-1], 6),
        "permute_1D_sparse_data": (ints(3, 0, 1, 2, dtype=torch.int32), lengths, ids, weights, 6),
        "permute_2D_sparse_data": (order, lengths.view(2, 2), ids, weights, 6),
        "permute_2D_sparse_data_input1D": (order, lengths, ids, 2, weights, 6),
        "permute_multi_embedding": ([pooled], *torch.ops.fbgemm.kt_regroup_arguments(pooled, *regroup)),
        "permute_pooled_embs_auto_grad": permutation,
        "permute_pooled_embs_auto_grad_split": permutation,
        "permute_pooled_embs_split": permutation,
        "regroup_keyed_tensor": ([pooled], *regroup),
        "segment_sum_csr": (1, offsets.int(), weights),
        "sum_reduce_to_one": ([pooled, pooled + 1], CPU),
        "zero_collision_hash": (ids, identities, 4, True, -1, True),
    }


def runs_on_a_cpu(name):
    keys = ("CPU", "AutogradCPU", "CompositeImplicitAutograd", "CompositeExplicitAutograd")
    return any(has_kernel(f"fbgemm::{name}", key) for key in keys)


@pytest.mark.parametrize("name", called_operators())
def test_the_fake_kernel_matches_the_real_one(name):
    operator, arguments = getattr(torch.ops.fbgemm, name).default, samples()[name]
    assert has_fake_kernel(f"fbgemm::{name}")
    if runs_on_a_cpu(name):
        result = torch.library.opcheck(operator, arguments, test_utils="test_faketensor", raise_exception=False)
        if result["test_faketensor"] != "SUCCESS" and name in DRIFTED:
            pytest.xfail(DRIFTED[name])
        assert result["test_faketensor"] == "SUCCESS"
    else:
        with FakeTensorMode(shape_env=ShapeEnv()) as mode:
            results = operator(*(mode.from_tensor(each) if torch.is_tensor(each) else each for each in arguments))
        assert all(result.dim() == 1 for result in results)


def test_an_existing_fake_kernel_is_never_replaced(monkeypatch):
    def wrong(*arguments):
        raise AssertionError

    monkeypatch.setattr(fbgemm_fakes, "FAKES", {"invert_permute": wrong, "offsets_range": wrong, "gone": wrong})
    fbgemm_fakes.install()
    for name in ("invert_permute", "offsets_range"):
        test_the_fake_kernel_matches_the_real_one(name)
