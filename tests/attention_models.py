"""Spellings of pad, attend, unpad."""

import math

import fbgemm_gpu  # noqa: F401
import torch
from torch import nn
from torch.nn import functional as F

LONGEST, HEADS, WIDTH, ITEMS = 70, 2, 12, 50
fbgemm = torch.ops.fbgemm


def make_batch(lengths, seed=0):
    generator, lengths = torch.Generator().manual_seed(seed), torch.tensor(lengths)
    ids = torch.randint(ITEMS, (int(lengths.sum()),), generator=generator)
    times = torch.randint(5000, (len(lengths), LONGEST), generator=generator).cumsum(1) + 1_700_000_000
    return ids, F.pad(lengths.cumsum(0), (1, 0)), times


class Model(nn.Module):
    """`attend(model, x, offsets, times)` gives a row for each item, or for each sample."""

    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.items, self.project = nn.Embedding(ITEMS, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.by_distance = nn.Parameter(torch.randn(2 * LONGEST - 1))
        self.by_time, self.positions = nn.Embedding(16, HEADS), nn.Parameter(torch.randn(LONGEST, WIDTH))
        self.register_buffer("future", torch.ones(LONGEST, LONGEST, dtype=torch.bool).triu(1))
        self.layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 16, dropout=0.2, batch_first=True)
        self.layer.self_attn.dropout = 0.0

    def forward(self, ids, offsets, times):
        rows = self.attend(self, self.items(ids), offsets, times)
        return (rows - 0.3).square().sum() / 200, rows.detach()

    def heads(self, x, offsets, padding=0.0):
        """The queries, keys and values, as [samples, heads, positions, dim]."""
        padded = (pad(each.contiguous(), offsets, padding) for each in self.project(x).chunk(3, 1))
        return [each.view(-1, LONGEST, HEADS, WIDTH // HEADS).transpose(1, 2) for each in padded]


def pad(values, offsets, padding=0.0):
    return fbgemm.jagged_to_padded_dense(values, [offsets], [LONGEST], padding)


def merged(attended):
    return attended.transpose(1, 2).flatten(2)


def unpad(attended, x, offsets):
    return fbgemm.dense_to_jagged(merged(attended), [offsets], x.size(0))[0]


def distances(like):
    position = torch.arange(LONGEST, device=like.device)
    return position[:, None] - position


def is_real(offsets):
    return torch.arange(LONGEST, device=offsets.device) < offsets.diff()[:, None]


def silu_by_distance(model, x, offsets, times):
    query, key, value = model.heads(x, offsets)
    scores = query @ key.transpose(2, 3) + model.by_distance[distances(x).abs()]
    return unpad((F.silu(scores) / LONGEST * (distances(x) >= 0)) @ value, x, offsets)


def einsum_by_time(model, x, offsets, times):
    """With diagonals made by repeating a row, a mask in a buffer, and a total that is read from the data."""
    n = LONGEST
    query, key, value = (each.transpose(1, 2) for each in model.heads(x, offsets))
    diagonals = F.pad(model.by_distance, [0, n]).repeat(n)[:-n].reshape(1, n, 3 * n - 2)[..., n - 1 : 1 - n]
    following = torch.cat([times[:, 1:], times[:, -1:]], 1)
    buckets = ((following[:, :, None] - times[:, None]).abs().clamp(min=1).log() / 0.7).long().clamp(0, 15)
    scores = torch.einsum("bnhd,bmhd->bhnm", query, key) + diagonals + model.by_time(buckets).permute(0, 3, 1, 2)
    attended = torch.einsum("bhnm,bmhd->bnhd", F.silu(scores) / n * (1.0 - model.future.float()), value)
    return fbgemm.dense_to_jagged(attended.reshape(offsets.size(0) - 1, n, WIDTH), [offsets])[0]


def bmm_in_place(model, x, offsets, times):
    query, key, value = (each.transpose(0, 1).flatten(0, 1) for each in model.heads(x, offsets))
    scores = torch.bmm(key, query.mT).mT.clone()
    scores /= math.sqrt(query.size(-1))
    scores.masked_fill_(model.future, -1e9)
    attended = torch.bmm(scores.softmax(-1), value).unflatten(0, (HEADS, -1))
    return unpad(attended.transpose(0, 1), x, offsets)


def unmasked_relu(model, x, offsets, times):
    query, key, value = (fbgemm.jagged_2d_to_dense(each, offsets, LONGEST) for each in model.project(x).chunk(3, 1))
    return (torch.relu(query @ key.mT + 0.1).square() / 30 @ value)[is_real(offsets)]


def causal_sdpa(model, x, offsets, times):
    return unpad(F.scaled_dot_product_attention(*model.heads(x, offsets, 1.5), is_causal=True), x, offsets)


def sdpa_with_key_mask(model, x, offsets, times):
    attended = F.scaled_dot_product_attention(*model.heads(x, offsets), attn_mask=is_real(offsets)[:, None, None])
    return merged(attended).flatten(0, 1).index_select(0, is_real(offsets).flatten().nonzero().squeeze(1))


def encoder_layer(model, x, offsets, times):
    """Every step of the layer is padded, and the result is pooled under a mask."""
    padded = model.layer(pad(x, offsets) + model.positions, model.future, is_causal=True)
    return (padded * is_real(offsets)[..., None]).sum(1) / 10


def unmasked_softmax(model, x, offsets, times):
    return unpad(F.scaled_dot_product_attention(*model.heads(x, offsets)), x, offsets)


def nonzero_padding(model, x, offsets, times):
    query, key, value = model.heads(x, offsets, 0.5)
    return unpad((query @ key.mT).sigmoid() @ value / 30, x, offsets)


def dropped_scores(model, x, offsets, times):
    query, key, value = model.heads(x, offsets)
    return unpad(F.dropout((query @ key.mT).tanh(), 0.5) @ value / 30, x, offsets)


def scores_read_twice(model, x, offsets, times):
    query, key, value = model.heads(x, offsets)
    weights = (query @ key.mT).sigmoid()
    return unpad(weights @ value / 30, x, offsets) + weights.mean()


def pooled_with_padding(model, x, offsets, times):
    return merged(F.scaled_dot_product_attention(*model.heads(x, offsets), is_causal=True)).mean(1)


def first_row_all_masked(model, x, offsets, times):
    """The first query then spreads its weight evenly, over the padding too."""
    query, key, value = model.heads(x, offsets)
    return unpad((query @ key.mT).masked_fill(distances(x) <= 0, -1e9).softmax(-1) @ value, x, offsets)


REWRITTEN = [
    silu_by_distance,
    einsum_by_time,
    bmm_in_place,
    unmasked_relu,
    causal_sdpa,
    sdpa_with_key_mask,
    encoder_layer,
]
LEFT_PADDED = {
    unmasked_softmax: "padded keys may take part in its softmax",
    first_row_all_masked: "padded keys may take part in its softmax",
    nonzero_padding: "padded keys may add to the result",
    dropped_scores: "dropout draws a number for every cell",
    scores_read_twice: "also read elsewhere",
    pooled_with_padding: "its padded rows are not dropped",
}
