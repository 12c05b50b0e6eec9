"""The state of torch's CPU generator, a Mersenne Twister. Torch gives it as bytes whose layout is private.

Whoever relies on this layout compares its numbers with torch's first.
"""

import ctypes


class TwisterState(ctypes.Structure):
    """The start of `torch.get_rng_state()`."""

    _fields_ = (
        ("seed", ctypes.c_uint64),
        ("left", ctypes.c_int32),  # one more than the words not yet used
        ("seeded", ctypes.c_int32),
        ("next", ctypes.c_uint64),
        ("words", ctypes.c_uint64 * 624),
    )
