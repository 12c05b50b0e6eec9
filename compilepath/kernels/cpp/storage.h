// Reads a stored row: floats, or FBGEMM's quantised row-wise format. See `Storage`.
constexpr int SCALE_AND_BIAS_BYTES = 4;
constexpr int USED_BYTES = CODE_BITS ? SCALE_AND_BIAS_BYTES + (DIM * CODE_BITS + 7) / 8 : DIM * sizeof(Element);

INLINE const uint8_t* row_at(const Element* table, int64_t id) { return (const uint8_t*)table + id * ROW_BYTES; }

INLINE void prefetch_stored(const uint8_t* row) {
  _Pragma("GCC unroll 16") for (int at = 0; at < USED_BYTES; at += 64) prefetch(row + at);
  if (ROW_BYTES % 64 && 64 % ROW_BYTES) prefetch(row + USED_BYTES - 1);
}

#if CODE_BITS
typedef int32_t Codes __attribute__((vector_size(4 * LANES)));

// The codes of the LANES elements from `first` on.
INLINE Codes load_codes(const uint8_t* codes, int first) {
  Codes wide;
#if CODE_BITS == 8
  // Left to itself, GCC widens a vector of bytes in several steps.
#if defined(__F16C__) && defined(__AVX512F__) && DIM >= 16
  wide = (Codes)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)(codes + first)));
#elif defined(__F16C__) && defined(__AVX2__) && DIM >= 8
  wide = (Codes)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)(codes + first)));
#else
  for (int i = 0; i < LANES; ++i) wide[i] = codes[first + i];
#endif
  return wide;
#else
  constexpr int BYTES = (LANES * CODE_BITS + 7) / 8;
  const uint8_t* from = codes + first * CODE_BITS / 8;
  const int skipped = first * CODE_BITS % 8;  // the last piece may begin inside a byte
  uint64_t packed = 0;
  memcpy(&packed, from, BYTES);
  packed >>= skipped;
  if (skipped + LANES * CODE_BITS > 8 * BYTES) packed |= (uint64_t)from[BYTES] << (8 * BYTES - skipped);
  Codes bit;
  for (int i = 0; i < LANES; ++i) bit[i] = i * CODE_BITS;
  wide = bit < 32 ? Codes{} + (int32_t)packed : Codes{} + (int32_t)(packed >> 32);
  return (wide >> (bit & 31)) & ((1 << CODE_BITS) - 1);
#endif
}

INLINE void add_stored(Row& sum, const uint8_t* row, float factor) {
  uint16_t halves[2];
  memcpy(halves, row, sizeof halves);
#if defined(__F16C__)
  int32_t both;
  memcpy(&both, halves, sizeof both);
  const __m128 numbers = _mm_cvtph_ps(_mm_cvtsi32_si128(both));
#else
  const float numbers[] = {widen<FLOAT16>(Halves{halves[0]})[0], widen<FLOAT16>(Halves{halves[1]})[0]};
#endif
  const float scale = numbers[0] * factor, bias = numbers[1] * factor;
  EACH_PIECE(p) {
    const Codes codes = load_codes(row + SCALE_AND_BIAS_BYTES, offset_of(p));
    sum.piece[p] += __builtin_convertvector(codes, Floats) * scale + bias;
  }
}
#else
INLINE void add_stored(Row& sum, const uint8_t* row, float factor) { add_scaled(sum, (const Element*)row, factor); }
#endif
