// Stochastic rounding of a row to the table's type. `kernels/rounding.py` explains it, and gives the same bits.
constexpr uint32_t GOLDEN = 0x9e3779b9;

INLINE uint32_t mixed(uint32_t x) {
  x = (x ^ x >> 16) * 0x7feb352d;
  x = (x ^ x >> 15) * 0x846ca68b;
  return x ^ x >> 16;
}

// The result is exact in the table's type.
INLINE void round_stochastically(Row& row, uint32_t seed, uint32_t count, uint32_t key) {
  constexpr int DROPPED = TABLE_TYPE == FLOAT16 ? 13 : 16;
  const uint32_t of_row = mixed(mixed(seed + count * GOLDEN) + key);
  Words lanes;
  for (int i = 0; i < LANES; ++i) lanes[i] = i * GOLDEN;
  EACH_PIECE(p) {
    const Floats v = row.piece[p];
    const Words noise = (lanes + (of_row + offset_of(p) * GOLDEN)) >> (32 - DROPPED), bits = (Words)v;
    Floats shift = {};
    if (TABLE_TYPE == FLOAT16) shift = (Floats)(((bits & 0x80000000) | 0x38800000) & (Words)((bits & 0x7fffffff) < 0x38800000));
    const Floats result = (Floats)(((Words)(v + shift) + noise) >> DROPPED << DROPPED) - shift;
    row.piece[p] = v == v ? result : v;
  }
}
