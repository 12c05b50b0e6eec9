"""How a table's rows lie in a buffer of bytes, as they do for serving."""

from typing import NamedTuple

import torch

# The quantised types. torch's stubs lack the last two.
INT8, INT4, INT2 = torch.uint8, torch.uint4, torch.uint2  # type: ignore[attr-defined]
CODE_BITS = {INT8: 8, INT4: 4, INT2: 2}
SCALE_AND_BIAS_BYTES = 4


class Storage(NamedTuple):
    """FBGEMM's row-wise format. A quantised row is a float16 scale, a float16 bias, and a code for each element.

    The element is `code * scale + bias`. Of the codes that share a byte, the first is in the lowest bits.
    """

    dtype: torch.dtype  # a float type, or one of `CODE_BITS`
    row_bytes: int  # from one row to the next, so with any padding

    @classmethod
    def unpadded(cls, dtype: torch.dtype, dim: int) -> "Storage":
        if dtype in CODE_BITS:
            return cls(dtype, SCALE_AND_BIAS_BYTES + (dim * CODE_BITS[dtype] + 7) // 8)
        return cls(dtype, dim * dtype.itemsize)

    @property
    def code_bits(self) -> int:
        """0 for rows of floats."""
        return CODE_BITS.get(self.dtype, 0)

    @property
    def value_type(self) -> torch.dtype:
        """Of the elements that a row stands for."""
        return torch.float32 if self.code_bits else self.dtype
