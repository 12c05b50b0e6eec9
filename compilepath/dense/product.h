// Matrix products of the sizes that recommendation models have, where a BLAS spends much of its time on packing,
// and where the bias, the ReLU and their gradients would each be another pass over memory.
//
// Every element is summed in the same order, whatever the number of threads.

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#else
#define LANES 8
#endif
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef float Eight __attribute__((vector_size(32)));

constexpr int TILE_ROWS = 6, PANEL = 2 * LANES;  // twelve sums in registers
constexpr int64_t DEPTH = 256;                   // a tile's rows stay in the first cache
constexpr int64_t WIDEST = 128;                  // and this many packed columns in the second

#define UNROLLED _Pragma("GCC unroll 16")
#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
typedef int32_t Places __attribute__((vector_size(32)));
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Places{__VA_ARGS__})
#endif

template <typename V = Floats>
INLINE V load(const float* from) {
  V v;
  memcpy(&v, from, sizeof v);
  return v;
}
template <typename V>
INLINE void store(float* to, V v) { memcpy(to, &v, sizeof v); }

// Element (i, j) is at `data[i * stride + j]`, or if `transposed`, at `data[j * stride + i]`.
struct Matrix {
  const float* data;
  int64_t stride;
  bool transposed;
};

// out = left * right, and then whichever of the rest is set.
struct Product {
  int64_t rows, columns, depth;
  Matrix left, right;
  float* out;
  int64_t out_stride;
  const float* bias;  // per column
  bool relu;
  const float* gate;  // of the output's shape, contiguous: zero the output wherever this is not positive
  float* row_sums;    // of `left`, which must be transposed
  bool adds;          // `out` and `row_sums` keep what they hold, and gain these multiples of the whole sums
  float scale = 1, row_scale = 1;
};

template <int COLUMNS>
INLINE void turn_eight(const float* from, int64_t stride, float* to) {
  Eight a[8], b[8];
  UNROLLED for (int i = 0; i < 8; ++i) a[i] = load<Eight>(from + i * stride);
  UNROLLED for (int i = 0; i < 8; i += 2) {
    b[i] = SHUFFLE(a[i], a[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
    b[i + 1] = SHUFFLE(a[i], a[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
  }
  UNROLLED for (int i = 0; i < 4; ++i) {
    const int first = i / 2 * 4 + i % 2;
    a[2 * i] = SHUFFLE(b[first], b[first + 2], 0, 1, 8, 9, 4, 5, 12, 13);
    a[2 * i + 1] = SHUFFLE(b[first], b[first + 2], 2, 3, 10, 11, 6, 7, 14, 15);
  }
  UNROLLED for (int i = 0; i < 4; ++i) {
    store(to + i * COLUMNS, SHUFFLE(a[i], a[i + 4], 0, 1, 2, 3, 8, 9, 10, 11));
    store(to + (i + 4) * COLUMNS, SHUFFLE(a[i], a[i + 4], 4, 5, 6, 7, 12, 13, 14, 15));
  }
}

// Copies a block of `right` into panels of COLUMNS columns, with zeros after the last column.
template <int COLUMNS>
static void pack(const Matrix& right, int64_t top, int64_t depth, int64_t first, int64_t columns, float* packed) {
  const int64_t stride = right.stride, whole = columns / COLUMNS * COLUMNS;
  if (whole < columns) memset(packed + whole * depth, 0, COLUMNS * depth * sizeof(float));
  if (!right.transposed) {
    for (int64_t k = 0; k < depth; ++k) {
      const float* from = right.data + (top + k) * stride + first;
      for (int64_t j = 0; j < whole; j += COLUMNS) {
        __builtin_prefetch(from + 6 * stride + j);
        memcpy(packed + j * depth + k * COLUMNS, from + j, COLUMNS * sizeof(float));
      }
      for (int64_t j = whole; j < columns; ++j) packed[whole * depth + k * COLUMNS + j - whole] = from[j];
    }
    return;
  }
  for (int64_t j = 0; j < columns; j += 8) {
    const float* from = right.data + (first + j) * stride + top;
    float* to = packed + j / COLUMNS * COLUMNS * depth + j % COLUMNS;
    int64_t k = 0;
    for (; j + 8 <= columns && k + 8 <= depth; k += 8) {
      UNROLLED for (int i = 0; i < 4; ++i) __builtin_prefetch(from + (8 + i + (k & 8) / 2) * stride + k);
      turn_eight<COLUMNS>(from + k, stride, to + k * COLUMNS);
    }
    for (int64_t i = 0; i < min(8, columns - j); ++i)
      for (int64_t rest = k; rest < depth; ++rest) to[rest * COLUMNS + i] = from[i * stride + rest];
  }
}

// Copies a tile's rows of a transposed `left`, eight floats for each step of depth. Returns their sums.
INLINE Eight pack_strip(const Product& p, int64_t row, int64_t top, int64_t depth, float* strip) {
  const float* from = p.left.data + top * p.left.stride + row;
  Eight sums = {};
  for (int64_t k = 0; k < depth; ++k, from += p.left.stride) {
    Eight v = {};
    if (row + 8 <= p.rows) v = load<Eight>(from);
    else for (int64_t i = 0; i < p.rows - row; ++i) v[i] = from[i];
    store(strip + k * 8, v);
    sums += v;
  }
  return sums;
}

struct Tile {
  const float *left, *panel;
  int64_t left_stride, depth;
  float* out;
  int64_t out_stride;
  const float* start;  // what the sums begin from, if not zero
  int64_t start_stride;
  const float* gate;
  int64_t gate_stride;
  bool relu;
  float scale;
};

template <int ROWS, bool STRIP>
static void multiply_tile(const Tile& t) {
  Floats sums[ROWS][2];
  const float* rows[ROWS];
  UNROLLED for (int i = 0; i < ROWS; ++i) {
    rows[i] = t.left + (STRIP ? i : i * t.left_stride);
    sums[i][0] = sums[i][1] = Floats{};
  }
  if (t.depth >= 32) UNROLLED for (int i = 0; i < ROWS; ++i) {
      __builtin_prefetch(t.out + i * t.out_stride + PANEL - 1, 1);
      __builtin_prefetch(t.out + i * t.out_stride, 1);
      if (t.gate) __builtin_prefetch(t.gate + i * t.gate_stride);
    }
  const float* panel = t.panel;
  _Pragma("GCC unroll 4") for (int64_t k = 0, depth = t.depth; k < depth; ++k, panel += PANEL) {
    const Floats low = load(panel), high = load(panel + LANES);
    UNROLLED for (int i = 0; i < ROWS; ++i) {
      const float factor = rows[i][STRIP ? 8 * k : k];
      sums[i][0] += factor * low;
      sums[i][1] += factor * high;
    }
  }
#define EACH_SUM UNROLLED for (int i = 0; i < ROWS; ++i) UNROLLED for (int half = 0; half < 2; ++half)
  if (const float* start = t.start)
    EACH_SUM sums[i][half] = sums[i][half] * t.scale + load(start + i * t.start_stride + half * LANES);
  if (t.relu) EACH_SUM sums[i][half] = sums[i][half] < 0 ? Floats{} : sums[i][half];  // as in torch, a NaN goes through
  if (t.gate) EACH_SUM sums[i][half] = load(t.gate + i * t.gate_stride + half * LANES) <= 0 ? Floats{} : sums[i][half];
  float* out = t.out;
  const int64_t stride = t.out_stride;
  EACH_SUM store(out + i * stride + half * LANES, sums[i][half]);
}

typedef void Multiply(const Tile&);
static Multiply* const MULTIPLY[2][TILE_ROWS] = {
    {multiply_tile<1, 0>, multiply_tile<2, 0>, multiply_tile<3, 0>, multiply_tile<4, 0>, multiply_tile<5, 0>,
     multiply_tile<6, 0>},
    {multiply_tile<1, 1>, multiply_tile<2, 1>, multiply_tile<3, 1>, multiply_tile<4, 1>, multiply_tile<5, 1>,
     multiply_tile<6, 1>}};

// For the last columns, which do not fill a panel.
static void multiply_narrow_tile(Multiply* multiply, const Tile& t, int64_t rows, int64_t columns) {
  float out[TILE_ROWS * PANEL] = {}, gate[TILE_ROWS * PANEL] = {};
  for (int64_t i = 0; i < rows; ++i) {
    if (t.start) memcpy(out + i * PANEL, t.start + i * t.start_stride, columns * sizeof(float));
    if (t.gate) memcpy(gate + i * PANEL, t.gate + i * t.gate_stride, columns * sizeof(float));
  }
  multiply({t.left, t.panel, t.left_stride, t.depth, out, PANEL, out, PANEL, t.gate ? gate : nullptr, PANEL, t.relu,
            t.scale});
  for (int64_t i = 0; i < rows; ++i) memcpy(t.out + i * t.out_stride, out + i * PANEL, columns * sizeof(float));
}

struct Block {
  int64_t top, bottom, first, end;  // rows, then at most WIDEST columns
};

// With so few rows or columns, packing would cost more than the product.
INLINE bool is_thin(const Product& p) { return !p.left.transposed && p.right.transposed && min(p.rows, p.columns) <= 3; }

static void multiply_thin(const Product& p, const Block& block) {
  for (int64_t j = block.first; j < block.end; ++j)
    for (int64_t i = block.top; i < block.bottom; ++i) {
      const float *a = p.left.data + i * p.left.stride, *b = p.right.data + j * p.right.stride;
      Floats sums[4] = {};
      int64_t k = 0;
      for (; k + 4 * LANES <= p.depth; k += 4 * LANES)
        UNROLLED for (int n = 0; n < 4; ++n) sums[n] += load(a + k + n * LANES) * load(b + k + n * LANES);
      for (; k + LANES <= p.depth; k += LANES) sums[0] += load(a + k) * load(b + k);
      const Floats lanes = (sums[0] + sums[1]) + (sums[2] + sums[3]);
      float sum = p.bias ? p.bias[j] : 0;
      for (; k < p.depth; ++k) sum += a[k] * b[k];
      UNROLLED for (int n = 0; n < LANES; ++n) sum += lanes[n];
      p.out[i * p.out_stride + j] = p.relu && sum < 0 ? 0 : sum;
    }
}

constexpr int64_t ROOM_TO_PACK = DEPTH * (WIDEST + 8);

// A product that adds must be no deeper than DEPTH: each layer's share of a small step would be rounded away.
static void multiply_block(const Product& p, const Block& block, float* room) {
  if (is_thin(p)) return multiply_thin(p, block);
  float *packed = room, *strip = room + DEPTH * WIDEST;
  const int64_t layers = max(1, (p.depth + DEPTH - 1) / DEPTH);
  for (int64_t layer = 0; layer < layers; ++layer) {
    const int64_t top = p.depth * layer / layers, depth = p.depth * (layer + 1) / layers - top;
    const bool adds = layer || p.adds, last = layer == layers - 1;
    pack<PANEL>(p.right, top, depth, block.first, block.end - block.first, packed);
    for (int64_t row = block.top; row < block.bottom; row += TILE_ROWS) {
      const int64_t rows = min(TILE_ROWS, block.bottom - row);
      if (p.left.transposed) {
        const Eight sums = pack_strip(p, row, top, depth, strip);
        if (p.row_sums && block.first == 0)
          for (int64_t i = 0; i < rows; ++i)
            p.row_sums[row + i] = sums[i] * p.row_scale + (adds ? p.row_sums[row + i] : 0);
      }
      const float* left = p.left.transposed ? strip : p.left.data + row * p.left.stride + top;
      Multiply* multiply = MULTIPLY[p.left.transposed][rows - 1];
      for (int64_t j = block.first; j < block.end; j += PANEL) {
        float* out = p.out + row * p.out_stride + j;
        const float* start = adds ? out : p.bias ? p.bias + j : nullptr;
        const float* gate = last && p.gate ? p.gate + row * p.columns + j : nullptr;
        const Tile tile = {left, packed + (j - block.first) * depth, p.left.stride, depth, out, p.out_stride,
                           start, adds ? p.out_stride : 0, gate, p.columns, last && p.relu, p.scale};
        if (j + PANEL <= block.end) multiply(tile);
        else multiply_narrow_tile(multiply, tile, rows, block.end - j);
      }
    }
  }
}
