"""Converts rows to and from a `Storage`, in torch operators."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from compilepath.kernels.storage import SCALE_AND_BIAS_BYTES, Storage


def encode(values: Tensor, storage: Storage) -> Tensor:
    """A row of bytes for each row of `values`. The arithmetic is FBGEMM's, so the codes are too."""
    if bits := storage.code_bits:
        values, top = values.float(), 2**bits - 1
        bias = values.amin(1, keepdim=True).half()
        scale = ((values.amax(1, keepdim=True) - bias) / top).half()
        scale.masked_fill_(scale == 0, 1)
        codes = (values - bias).mul_(scale.float().reciprocal()).round_().clamp_(0, top).to(torch.uint8)
        if bits < 8:
            by_byte = pad(codes, (0, -codes.size(1) % (8 // bits))).unflatten(1, (-1, 8 // bits))
            codes = (by_byte << _shifts(bits, codes)).sum(2, dtype=torch.uint8)
        rows = torch.cat([scale.view(torch.uint8), bias.view(torch.uint8), codes], 1)
    else:
        rows = values.to(storage.dtype).contiguous().view(torch.uint8)
    return pad(rows, (0, storage.row_bytes - rows.size(1)))


def decode(rows: Tensor, storage: Storage, dim: int) -> Tensor:
    """float32 [..., dim], from bytes [..., row_bytes]."""
    if not storage.code_bits:
        return _floats(rows[..., : dim * storage.dtype.itemsize], storage.dtype)
    scale, bias = _floats(rows[..., :SCALE_AND_BIAS_BYTES], torch.float16).split(1, dim=-1)
    codes = rows[..., SCALE_AND_BIAS_BYTES:]
    if (bits := storage.code_bits) < 8:
        codes = ((codes[..., None] >> _shifts(bits, codes)) & (2**bits - 1)).flatten(-2)
    return torch.addcmul(bias, codes[..., :dim].float(), scale)


def _shifts(bits: int, like: Tensor) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=like.device)


def _floats(columns: Tensor, dtype: torch.dtype) -> Tensor:
    """The copy aligns them."""
    return columns.clone(memory_format=torch.contiguous_format).view(dtype).float()
