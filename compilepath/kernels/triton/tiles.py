"""The shapes that a table kernel's tile may have.

The candidates differ only in how many rows a thread holds and has in flight. The order of every sum is the same for
all, so the choice cannot change a result.
"""

from typing import NamedTuple

from compilepath.kernels.variant import Action, Variant

_WARP = 32


class Tile(NamedTuple):
    rows_per_thread: int
    at_once: int  # loads in flight for each of them


class Build(NamedTuple):
    """All that the kernels of one group are compiled for."""

    variant: Variant
    tile: Tile

    @property
    def warps(self) -> int:
        return _warps(self.variant)

    @property
    def rows(self) -> int:
        side_by_side = _WARP * self.warps * _vector(self.variant) // _lanes(self.variant)
        # The compiler makes a scalar of a single row's address, and then fails on its alignment hint.
        return max(2, max(1, side_by_side) * self.tile.rows_per_thread)

    def constants(self) -> dict[str, int]:
        variant = self.variant
        return {
            **variant.constants(),
            "FLAT": variant.flat,
            "ALIGNMENT": variant.alignment,
            "POOLED_ALIGNMENT": variant.pooled_alignment,
            "LANES": _lanes(variant),
            "ROWS": self.rows,
            "AT_ONCE": self.tile.at_once,
        }


def candidates(variant: Variant) -> tuple[Tile, ...]:
    """The first is for devices on which nothing can be timed. With more rows, a thread would run out of registers."""
    if variant.action == Action.POOL:
        return Tile(2, 2), Tile(1, 4), Tile(4 if _vector(variant) <= 4 else 2, 1)
    moves_rows_in_pieces = variant.alignment < _vector(variant) * variant.table_type.itemsize
    return Tile(1 if moves_rows_in_pieces else 2, 1), Tile(1, 2), Tile(1, 4)


def untuned(variant: Variant) -> Build:
    return Build(variant, candidates(variant)[0])


def _lanes(variant: Variant) -> int:
    return 1 << (variant.dim - 1).bit_length()


def _vector(variant: Variant) -> int:
    """The elements of a row that a thread moves with its widest access."""
    of_pooled = variant.pooled_alignment // variant.pooled_type.itemsize
    return max(variant.alignment // variant.table_type.itemsize, of_pooled)


def _warps(variant: Variant) -> int:
    return min(max(_lanes(variant) // (4 * _WARP), 4), 16)
