// Products whose left side is largely zeros, as it is after a ReLU and in a ReLU's gradient. They skip the zeros,
// unless the right side has an infinity or a NaN, which a zero turns into NaN.
//
// A word has a bit for each nonzero among 64 steps of depth. The matching rows of `right` lie in the first cache,
// from which a core can load as fast as it multiplies.

constexpr int64_t BAND = 8 * LANES, WORD = 64;

INLINE uint64_t nonzero_bits(Eight v) {
#ifdef __AVX__
  return __builtin_ia32_movmskps256((Eight)(v != 0));
#else
  uint64_t bits = 0;
  for (int i = 0; i < 8; ++i) bits |= (v[i] != 0) << i;
  return bits;
#endif
}

// From a sample. With half zeros, skipping them measured 1.4 times as fast.
static bool has_many_zeros(const Product& p) {
  if (min(p.rows, p.depth) < 16 || p.columns < BAND * 3 / 4) return false;
  const int64_t lines = p.left.transposed ? p.depth : p.rows, length = min(p.left.transposed ? p.rows : p.depth, 64) / 8 * 8;
  int64_t nonzeros = 0;
  for (int64_t line = 0; line < 4; ++line)
    for (int64_t k = 0; k < length; k += 8)
      nonzeros += __builtin_popcountll(nonzero_bits(load<Eight>(p.left.data + lines * line / 4 * p.left.stride + k)));
  return nonzeros < 3 * length;
}

// Depth is cut evenly into layers of at most one word.
INLINE int64_t word_count(const Product& p) { return (p.depth + WORD - 1) / WORD; }
INLINE int64_t word_start(const Product& p, int64_t word, int64_t words) {
  return p.left.transposed ? p.depth * word / words : min(word * WORD, p.depth);
}

// Fills `bits[word * block's rows + row]`.
static void find_nonzeros(const Product& p, const Block& block, uint64_t* bits) {
  const int64_t rows = block.bottom - block.top, words = word_count(p), stride = p.left.stride;
  for (int64_t i = 0; i < rows; ++i)
    for (int64_t word = 0; word < words; ++word) {
      const float* from = p.left.data + (block.top + i) * stride + word * WORD;
      const int64_t depth = min(WORD, p.depth - word * WORD);
      uint64_t found = 0;
      int64_t k = 0;
      if (depth == WORD) {
        UNROLLED for (; k < WORD; k += 8) found |= nonzero_bits(load<Eight>(from + k)) << k;
      }
      for (; k + 8 <= depth; k += 8) found |= nonzero_bits(load<Eight>(from + k)) << k;
      for (; k < depth; ++k) found |= (uint64_t)(from[k] != 0) << k;
      bits[word * rows + i] = found;
    }
}

// Likewise for a transposed `left`. Also sums each of the block's rows.
static void find_transposed_nonzeros(const Product& p, const Block& block, uint64_t* bits, float* row_sums) {
  typedef uint32_t Bits __attribute__((vector_size(32)));
  const int64_t rows = block.bottom - block.top, words = word_count(p), stride = p.left.stride;
  for (int64_t word = 0; word < words; ++word) {
    const int64_t top = word_start(p, word, words), depth = word_start(p, word + 1, words) - top;
    for (int64_t row = block.top; row < block.bottom; row += 8) {
      const int64_t read = min(row, p.rows - 8);  // the last eight overlap those before
      const float* from = p.left.data + top * stride + read;
      Bits halves[2] = {};
      Eight sums = {};
      UNROLLED for (int half = 0; half < 2; ++half)
        for (int64_t k = min(depth, 32 * half + 32) - 1; k >= 32 * half; --k) {
          const Eight v = load<Eight>(from + k * stride);
          halves[half] = halves[half] + halves[half] - (Bits)(v != 0);
          sums += v;
        }
      for (int64_t i = row; i < min(row + 8, block.bottom); ++i) {
        bits[word * rows + i - block.top] = halves[0][i - read] | (uint64_t)halves[1][i - read] << 32;
        if (row_sums) row_sums[i - block.top] = sums[i - read] + (word ? row_sums[i - block.top] : 0);
      }
    }
  }
}

// One word of depth, for all of a block's rows.
struct Band {
  const uint64_t *bits, *needed;  // a row is left alone where `needed` is given and zero
  const float *left, *packed;
  int64_t rows, columns, row_step, depth_step;
  const float* start;
  int64_t start_stride;
  float* out;
  int64_t out_stride;
  const float* gate;
  int64_t gate_stride;
  bool relu, adds;
  float scale;
  const float* upcoming;  // the part of `right` that is packed next, in lines `upcoming_stride` apart
  int64_t upcoming_stride;
};

template <int FOR_WRITING = 0, int LOCALITY = 3>
INLINE void prefetch_word(const float* from) {
  UNROLLED for (int at = 0; at < WORD; at += 16) __builtin_prefetch(from + at, FOR_WRITING, LOCALITY);
}

// The last two pieces overlap those before them as far as the columns require, so no access needs a mask.
template <int PIECES>
static void multiply_band(const Band& band) {
  const Band b = band;
  int64_t at[PIECES];
  UNROLLED for (int p = 0; p < PIECES; ++p) at[p] = p < PIECES - 2 ? p * LANES : min(p * LANES, b.columns - LANES);
#define EACH_PIECE UNROLLED for (int p = 0; p < PIECES; ++p)
  for (int64_t i = 0; i < b.rows; ++i) {
    if (i < WORD) prefetch_word<0, 2>(b.upcoming + i * b.upcoming_stride);
    if (b.needed && !b.needed[i]) continue;
    const float* left = b.left + i * b.row_step;
    float* out = b.out + i * b.out_stride;
    Floats sums[PIECES];
    EACH_PIECE sums[p] = Floats{};  // one running sum through all the words would gather more rounding than a BLAS
    if (b.depth_step == 1) prefetch_word(left + 2 * b.row_step);
    if (b.gate) prefetch_word(b.gate + (i + 2) * b.gate_stride);
    prefetch_word<1>(b.adds ? out : out + 3 * b.out_stride);
    for (uint64_t bits = b.bits[i]; bits; bits &= bits - 1) {
      const int64_t k = __builtin_ctzll(bits);
      const float factor = left[k * b.depth_step], *row = b.packed + k * BAND;
      EACH_PIECE sums[p] += factor * load(row + at[p]);
    }
    EACH_PIECE sums[p] += load(b.start + i * b.start_stride + at[p]);
    if (b.adds) EACH_PIECE sums[p] = sums[p] * b.scale + load(out + at[p]);
    if (b.relu) EACH_PIECE sums[p] = sums[p] < 0 ? Floats{} : sums[p];
    if (b.gate) EACH_PIECE sums[p] = load(b.gate + i * b.gate_stride + at[p]) <= 0 ? Floats{} : sums[p];
    EACH_PIECE store(out + at[p], sums[p]);
  }
}

static void (*const MULTIPLY_BAND[])(const Band&) = {multiply_band<2>, multiply_band<4>, multiply_band<6>,
                                                     multiply_band<8>};

// A sum is finite only if every term is.
static bool is_finite_band(const float* packed, int64_t depth) {
  Floats sums[8] = {};
  for (int64_t k = 0; k < depth; ++k) UNROLLED for (int p = 0; p < 8; ++p) sums[p] += load(packed + k * BAND + p * LANES);
  const Floats lanes = ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
  Eight eight = {};
  UNROLLED for (int at = 0; at < LANES; at += 8) eight += load<Eight>((const float*)&lanes + at);
  return !nonzero_bits(eight - eight);
}

// A thread's working memory. It keeps the bits of the rows that it multiplied last.
struct Room {
  Scratch<float> floats, span;
  Scratch<double> totals;
  Scratch<uint64_t> bits;
  const Product* bits_of = nullptr;
  int64_t bits_from = 0;
};

constexpr int64_t MAX_ROWS = 128 * TILE_ROWS;  // of a block

// The block has from LANES to BAND columns. False, with nothing written, if zeros cannot be skipped or memory has run out.
static bool multiply_sparse_block(const Product& p, const Block& block, Room& room) {
  const int64_t rows = block.bottom - block.top, columns = block.end - block.first, words = word_count(p);
  float* packed = room.floats.reserve((WORD + 1 + MAX_ROWS) * BAND + MAX_ROWS);
  uint64_t* bits = room.bits.reserve((words + 1) * rows);
  if (!packed || !bits || !is_finite(p.scale)) return false;
  float *first_sums = packed + WORD * BAND, *sums = first_sums + BAND;
  float* row_sums = block.first == 0 && p.row_sums ? sums + MAX_ROWS * BAND : nullptr;
  if (room.bits_of != &p || room.bits_from != block.top || row_sums) {
    p.left.transposed ? find_transposed_nonzeros(p, block, bits, row_sums) : find_nonzeros(p, block, bits);
    for (int64_t i = 0; i < rows && p.adds; ++i) {  // a unit that was off for the whole batch takes no step
      uint64_t any = 0;
      for (int64_t word = 0; word < words; ++word) any |= bits[word * rows + i];
      bits[words * rows + i] = any;
    }
    room.bits_of = &p;
    room.bits_from = block.top;
  }
  memset(first_sums, 0, BAND * sizeof(float));
  if (p.bias) memcpy(first_sums, p.bias + block.first, columns * sizeof(float));

  const int64_t row_step = p.left.transposed ? 1 : p.left.stride, depth_step = p.left.transposed ? p.left.stride : 1;
  float* out = p.out + block.top * p.out_stride + block.first;
  const float* gate = p.gate ? p.gate + block.top * p.columns + block.first : nullptr;
  for (int64_t word = 0; word < words; ++word) {
    const int64_t top = word_start(p, word, words), end = word_start(p, word + 1, words);
    const bool last = word == words - 1;
    pack<BAND>(p.right, top, end - top, block.first, columns, packed);
    if (!is_finite_band(packed, end - top)) return false;
    const float* upcoming = p.right.transposed ? p.right.data + block.first * p.right.stride + end
                                           : p.right.data + end * p.right.stride + block.first;
    MULTIPLY_BAND[(columns - 1) / (2 * LANES)](
        {bits + word * rows, p.adds ? bits + words * rows : nullptr, p.left.data + block.top * row_step + top * depth_step,
         packed, rows, columns, row_step, depth_step, word ? sums : first_sums, word ? BAND : 0, last ? out : sums,
         last ? p.out_stride : BAND, last ? gate : nullptr, p.columns, last && p.relu, last && p.adds, p.scale, upcoming,
         p.right.stride});
  }
  for (int64_t i = 0; i < rows && row_sums; ++i)
    p.row_sums[block.top + i] = row_sums[i] * p.row_scale + (p.adds ? p.row_sums[block.top + i] : 0);
  return true;
}
