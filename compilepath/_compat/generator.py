"""The state of torch's CPU generator, a Mersenne Twister. Torch gives it as bytes whose layout is private.

Whoever relies on this layout compares its numbers with torch's first.
"""

import ctypes

from compilepath._compat.probe import require


def inductor_keeps_draws_in_order() -> bool:
    """Torch 2.11 may move one random operator past another to save memory. Which it moves depends on the graph."""
    return hasattr(require("torch._inductor.fx_passes.post_grad"), "_chain_random_ops_for_ordering")


class TwisterState(ctypes.Structure):
    """The start of `torch.get_rng_state()`."""

    _fields_ = (
        ("seed", ctypes.c_uint64),
        ("left", ctypes.c_int32),  # one more than the words not yet used
        ("seeded", ctypes.c_int32),
        ("next", ctypes.c_uint64),
        ("words", ctypes.c_uint64 * 624),
    )
