// Attention over jagged histories, one head of one history at a time. It holds the scores of QUERIES rows at most.
// Constants: KEY_DIM, VALUE_DIM, SOFTMAX, ZERO_IF_ALL_MASKED, CAUSAL.

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#else
#define LANES 8
#endif
#endif

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));
#define UNROLLED _Pragma("GCC unroll 16")

INLINE constexpr int64_t round_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

constexpr int64_t KEY_ROW = round_up(KEY_DIM, LANES), VALUE_ROW = round_up(VALUE_DIM, LANES), TILE = QUERIES * KEYS;

// Waking other threads costs about as much as this many cells.
constexpr int64_t PARALLEL_CELLS = 1 << 12;

// Every tensor is contiguous: [rows, heads, dim], or [rows, heads]. The results arrive as zeros.
struct Attention {
  const float *query, *key, *value;
  const int64_t* offsets;
  int64_t rows, samples, heads, padded_length;
  const Operand* operands;
  const int64_t* sizes;
  int64_t operands_are_finite;
  float *out, *log_sums;
};

struct Gradients {
  const float* of_out;
  float *of_query, *of_key, *of_value;
  double* of_operands;  // [threads, operand_elements]
  int64_t operand_elements;
};

// out[rows, COLUMNS] = left * right[depth, COLUMNS], where left(i, k) is at `left[i * ROW + k * STEP]`.
// It computes whole groups of eight rows.
template <int64_t COLUMNS, int64_t ROW, int64_t STEP, bool ADDS>
static void multiply(const float* left, const float* right, float* out, int64_t rows, int64_t depth) {
  constexpr int ALL = COLUMNS / LANES;
  constexpr int VECTORS = LANES == 16 && ALL % 4 == 0 ? 4 : LANES == 16 && ALL % 3 == 0 ? 3 : ALL % 2 == 0 ? 2 : 1;
  constexpr int ROWS = VECTORS * 8 <= LANES ? 8 : 4;
#define EACH_SUM UNROLLED for (int i = 0; i < ROWS; ++i) UNROLLED for (int v = 0; v < VECTORS; ++v)
  for (int64_t column = 0; column < COLUMNS; column += VECTORS * LANES)
    for (int64_t row = 0; row < rows; row += ROWS) {
      Floats sums[ROWS][VECTORS];
      EACH_SUM sums[i][v] = Floats{};
      for (int64_t k = 0; k < depth; ++k)
        EACH_SUM sums[i][v] += left[(row + i) * ROW + k * STEP] * ((const Floats*)(right + k * COLUMNS + column))[v];
      EACH_SUM {
        Floats& to = ((Floats*)(out + (row + i) * COLUMNS + column))[v];
        to = ADDS ? to + sums[i][v] : sums[i][v];
      }
    }
}

static bool are_finite(const float* numbers, int64_t count) {
  int finite = true;
  for (int64_t i = 0; i < count; ++i) finite &= abs_of(numbers[i]) < INF;
  return finite;
}

// One head of one history.
struct History {
  int64_t sample, head, heads, start, length;
  int64_t count;  // the rows and columns to compute
  bool skips;

  History(const Attention& a, int64_t task) : sample(task / a.heads), head(task % a.heads), heads(a.heads) {
    start = min(max(a.offsets[sample], 0), a.rows);
    count = length = min(min(max(a.offsets[sample + 1], start), a.rows) - start, a.padded_length);
    skips = CAUSAL;
  }

  int64_t at(int64_t row) const { return (start + row) * heads + head; }

  bool is_finite(const float* tensor, int64_t dim) const {
    bool finite = true;
    for (int64_t row = 0; row < length; ++row) finite &= are_finite(tensor + at(row) * dim, dim);
    return finite;
  }

  // Zero times infinity is NaN, so here the padded form's masked cells do count. Computing them gives its NaNs.
  void include_padding_unless_finite(const Attention& a, const float* grad) {
    const bool finite = is_finite(a.query, KEY_DIM) && is_finite(a.key, KEY_DIM) && is_finite(a.value, VALUE_DIM);
    if (finite && a.operands_are_finite && (!grad || is_finite(grad, VALUE_DIM))) return;
    count = a.padded_length;
    skips = false;
  }

  int64_t keys_for(int64_t end_of_queries) const { return skips ? end_of_queries : count; }

  // `to` holds zeros. This and the next two round each row up to whole vectors.
  template <int64_t DIM>
  void read(const float* tensor, float* to) const {
    for (int64_t row = 0; row < length; ++row) memcpy(to + row * round_up(DIM, LANES), tensor + at(row) * DIM, DIM * 4);
  }

  // As [tiles, DIM, KEYS].
  template <int64_t DIM>
  void read_transposed(const float* tensor, float* to) const {
    for (int64_t row = 0; row < length; ++row)
      for (int64_t d = 0; d < DIM; ++d) to[(row / KEYS * DIM + d) * KEYS + row % KEYS] = tensor[at(row) * DIM + d];
  }

  template <int64_t DIM>
  void write(const float* from, float* tensor) const {
    for (int64_t row = 0; row < length; ++row) memcpy(tensor + at(row) * DIM, from + row * round_up(DIM, LANES), DIM * 4);
  }
};

// A thread's working memory: matrices of zeros with a row for each of a history's.
struct Matrices {
  int64_t rows;
  float* next;

  Matrices(const History& history, int64_t columns) : rows(round_up(history.count, KEYS)) {
    static thread_local Scratch<float> scratch;
    if ((next = scratch.reserve(rows * columns))) memset(next, 0, rows * columns * sizeof(float));
  }

  float* take(int64_t columns) { return (next += rows * columns) - rows * columns; }
};

// Turns one row's logits, which lie TILE apart in runs of KEYS, into weights. Returns the logarithm of their sum.
static float softmax(float* logits, int64_t keys) {
  const int64_t tiles = (keys + KEYS - 1) / KEYS;
  for (int64_t key = keys; key < tiles * KEYS; ++key) logits[(tiles - 1) * TILE + key % KEYS] = -INF;
  float lanes[KEYS];
  EACH_KEY lanes[lane] = -INF;
  for (float* run = logits; run < logits + tiles * TILE; run += TILE) EACH_KEY lanes[lane] = max_of(lanes[lane], run[lane]);
  UNROLLED for (int half = KEYS / 2; half; half /= 2)
    for (int lane = 0; lane < half; ++lane) lanes[lane] = max_of(lanes[lane], lanes[lane + half]);
  const bool is_empty = ZERO_IF_ALL_MASKED && lanes[0] == -INF;
  const float largest = is_empty ? 0 : lanes[0];
  EACH_KEY lanes[lane] = 0;
  for (float* run = logits; run < logits + tiles * TILE; run += TILE) EACH_KEY lanes[lane] += run[lane] = exp_of(run[lane] - largest);
  if (is_empty) return INF;
  UNROLLED for (int half = KEYS / 2; half; half /= 2)
    for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  const float scale = 1 / lanes[0];
  for (float* run = logits; run < logits + tiles * TILE; run += TILE) EACH_KEY run[lane] *= scale;
  return largest + __builtin_logf(lanes[0]);
}

static bool attend(const Attention& a, History h) {
  h.include_padding_unless_finite(a, nullptr);
  Matrices room(h, 2 * KEY_ROW + 2 * VALUE_ROW + QUERIES);
  if (!room.next) return false;
  float *query = room.take(KEY_ROW), *key_tiles = room.take(KEY_ROW), *value = room.take(VALUE_ROW);
  float *out = room.take(VALUE_ROW), *weights = room.take(QUERIES);
  h.read<KEY_DIM>(a.query, query);
  h.read_transposed<KEY_DIM>(a.key, key_tiles);
  h.read<VALUE_DIM>(a.value, value);
  for (int64_t i = 0; i < h.length; i += QUERIES) {
    const int64_t queries = min(QUERIES, h.length - i), keys = h.keys_for(i + queries);
    for (int64_t j = 0; j < keys; j += KEYS) {
      multiply<KEYS, KEY_ROW, 1, false>(query + i * KEY_ROW, key_tiles + j * KEY_DIM, weights + j * QUERIES, queries, KEY_DIM);
      weigh({a.operands, a.sizes, h.sample, h.head, i, queries, j, min(KEYS, keys - j)}, weights + j * QUERIES);
    }
    for (int64_t row = 0; SOFTMAX && row < queries; ++row) a.log_sums[h.at(i + row)] = softmax(weights + row * KEYS, keys);
    for (int64_t j = 0; j < keys; j += KEYS)
      multiply<VALUE_ROW, KEYS, 1, true>(weights + j * QUERIES, value + j * VALUE_ROW, out + i * VALUE_ROW, queries, min(KEYS, keys - j));
  }
  h.write<VALUE_DIM>(out, a.out);
  return true;
}

static bool attend_backward(const Attention& a, const Gradients& g, History h, double* operand_grads) {
  h.include_padding_unless_finite(a, g.of_out);
  Matrices room(h, 5 * KEY_ROW + 3 * VALUE_ROW + 2);
  if (!room.next) return false;
  float *query = room.take(KEY_ROW), *key = room.take(KEY_ROW), *key_tiles = room.take(KEY_ROW);
  float *value_tiles = room.take(VALUE_ROW), *out_grad = room.take(VALUE_ROW);
  float *query_grad = room.take(KEY_ROW), *key_grad = room.take(KEY_ROW), *value_grad = room.take(VALUE_ROW);
  float *log_sums = room.take(1), *row_grads = room.take(1);
  h.read<KEY_DIM>(a.query, query);
  h.read<KEY_DIM>(a.key, key);
  h.read_transposed<KEY_DIM>(a.key, key_tiles);
  h.read_transposed<VALUE_DIM>(a.value, value_tiles);
  h.read<VALUE_DIM>(g.of_out, out_grad);
  for (int64_t row = 0; SOFTMAX && row < h.count; ++row) {
    log_sums[row] = row < h.length ? a.log_sums[h.at(row)] : INF;
    for (int64_t d = 0; row < h.length && d < VALUE_DIM; ++d)
      row_grads[row] += out_grad[row * VALUE_ROW + d] * a.out[h.at(row) * VALUE_DIM + d];
  }
  alignas(64) float weights[TILE], grads[TILE];
  for (int64_t i = 0; i < h.count; i += QUERIES) {
    const int64_t queries = min(QUERIES, h.count - i), all_keys = h.keys_for(i + queries);
    for (int64_t j = 0; j < all_keys; j += KEYS) {
      const int64_t keys = min(KEYS, all_keys - j);
      multiply<KEYS, KEY_ROW, 1, false>(query + i * KEY_ROW, key_tiles + j * KEY_DIM, weights, queries, KEY_DIM);
      multiply<KEYS, VALUE_ROW, 1, false>(out_grad + i * VALUE_ROW, value_tiles + j * VALUE_DIM, grads, queries, VALUE_DIM);
      const Tile tile = {a.operands, a.sizes, h.sample, h.head, i, queries, j, keys, log_sums + i, row_grads + i, operand_grads};
      differentiate(tile, weights, grads);
      // `keys` is a multiple of eight unless the history ends here, so no real row gains from a lane beyond it.
      multiply<VALUE_ROW, 1, KEYS, true>(weights, out_grad + i * VALUE_ROW, value_grad + j * VALUE_ROW, keys, queries);
      multiply<KEY_ROW, 1, KEYS, true>(grads, query + i * KEY_ROW, key_grad + j * KEY_ROW, keys, queries);
      multiply<KEY_ROW, KEYS, 1, true>(grads, key + j * KEY_ROW, query_grad + i * KEY_ROW, queries, keys);
    }
  }
  h.write<KEY_DIM>(query_grad, g.of_query);
  h.write<KEY_DIM>(key_grad, g.of_key);
  h.write<VALUE_DIM>(value_grad, g.of_value);
  return true;
}

struct Task {
  int64_t cells, number, share;
};

// Calls `work(history, share)`. The longest goes first, to the share that has least. The shares depend on nothing but
// the lengths and the number of threads, so sums over a share repeat exactly.
template <typename Work>
static int64_t each_history(const Attention& a, int64_t threads, Work work) {
  static thread_local Scratch<Task> task_room;
  static thread_local Scratch<int64_t> load_room;
  Task* tasks = task_room.reserve(a.samples * a.heads);
  int64_t *loads = load_room.reserve(threads), count = 0, cells = 0;
  if (!tasks || !loads) return OUT_OF_MEMORY;
  for (int64_t number = 0; number < a.samples * a.heads; ++number)
    if (const int64_t length = History(a, number).length) {
      tasks[count] = {length * (length + 2 * KEYS), number, 0};
      cells += tasks[count++].cells;
    }
  if (cells < PARALLEL_CELLS) threads = 1;
  qsort(tasks, count, sizeof(Task), [](const void* left, const void* right) {
    const Task &x = *(const Task*)left, &y = *(const Task*)right;
    return (x.cells != y.cells ? x.cells > y.cells : x.number < y.number) ? -1 : 1;
  });
  memset(loads, 0, threads * sizeof(int64_t));
  for (Task* task = tasks; task < tasks + count; ++task) {
    for (int64_t share = 1; share < threads; ++share)
      if (loads[share] < loads[task->share]) task->share = share;
    loads[task->share] += task->cells;
  }
  bool enough_memory = true;
#pragma omp parallel for num_threads(threads) reduction(&& : enough_memory)
  for (int64_t share = 0; share < threads; ++share)
    for (const Task* task = tasks; task < tasks + count; ++task)
      if (task->share == share) enough_memory = enough_memory && work(History(a, task->number), share);
  return enough_memory ? OK : OUT_OF_MEMORY;
}

EXPORT int64_t forward(const Attention* a, int64_t threads) {
  return each_history(*a, threads, [=](const History& history, int64_t) { return attend(*a, history); });
}

EXPORT int64_t backward(const Attention* a, const Gradients* g, int64_t threads) {
  return each_history(*a, threads, [=](const History& history, int64_t share) {
    return attend_backward(*a, *g, history, g->of_operands + share * g->operand_elements);
  });
}
