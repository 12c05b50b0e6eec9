"""Models on quantised tables."""

import torch
from export_models import ROWS, Net, bag_config
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen
from torchrec import EmbeddingBagCollection, EmbeddingCollection, EmbeddingConfig, PoolingType
from torchrec.inference.modules import quantize_inference_model

MIXED = {"x": torch.qint8, "y": torch.quint4x2, "z": torch.float16}


def float_bags(weighted=False):
    """TorchRec puts the table with a mean last."""
    pooling = PoolingType.SUM if weighted else PoolingType.MEAN
    configs = [bag_config("x", "ca", 20), bag_config("y", "a", 8, pooling=pooling), bag_config("z", "b", 4)]
    return Net(lambda net, features: net.tables(features), tables=EmbeddingBagCollection(configs, weighted))


def float_sequences():
    def run(net, features):
        found = net.tables(features)
        return {name: (each.values(), each.weights(), each.lengths()) for name, each in found.items()}, [
            each.to_padded_dense(3) for each in found.values()
        ]

    configs = [EmbeddingConfig(ROWS, 8, name, feature_names=[key]) for name, key in zip("xyz", "cab")]
    return Net(run, tables=EmbeddingCollection(configs, need_indices=True))


def quantised(model, types=MIXED, **options):
    return quantize_inference_model(model.eval(), per_table_weight_dtype=types, **options)


def int_n_bit(types=(SparseType.INT8, SparseType.INT4), dims=(8, 12), **options):
    specs = [(f"t{i}", ROWS, dim, kind, EmbeddingLocation.HOST) for i, (dim, kind) in enumerate(zip(dims, types))]
    tables = IntNBitTableBatchedEmbeddingBagsCodegen(specs, [0, 1, 0], device="cpu", **options)
    tables.initialize_weights()
    for (codes, numbers), dim, kind in zip(tables.split_embedding_weights(), dims, types):
        values = torch.randn(ROWS, dim)
        if numbers is None:
            codes.copy_(values.to(kind.as_dtype()).view(torch.uint8))
        else:
            rows = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(values, kind.bit_rate())
            codes.copy_(rows[:, :-4]), numbers.copy_(rows[:, -4:])
    return tables


def flat_batch(samples, longest, weighted=False):
    """Some ids are -1, FBGEMM's mark of a pruned row."""
    generator = torch.Generator().manual_seed(samples)
    lengths = torch.randint(longest + 1, (3 * samples,), generator=generator)
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()
    ids = torch.randint(-1, ROWS, (int(offsets[-1]),), generator=generator, dtype=torch.int32)
    return (ids, offsets, torch.rand(len(ids), generator=generator)) if weighted else (ids, offsets)
