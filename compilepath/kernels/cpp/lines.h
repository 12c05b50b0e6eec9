// A table as lines of DIM elements, and the step of one line by a formula.

// See kernels/clock.py.
struct Clock {
  double is_on, shrink, headroom, step_decays[MAX_STATES], steps, decay[][MAX_STATES];
};

struct Pack;

// A row of `Targets.sweep_descriptor`.
struct Table {
  Element *weights, *state[MAX_STATES];
  int64_t rows, dim, first_coefficient, index, first_key;
  const Clock* clock;
  uint16_t* written;  // for each line, the step that last wrote its state
  uint64_t* moving;   // a bit for each line that moves and is in no pack
  Pack* packs;        // one for each whole task
};

constexpr float HALF_SPACING = 0x1p-25f;  // a float that gains less than this share of itself stays as it is
constexpr int STATE_ROOM = max(STATES, 1);

INLINE Floats spread(Floats v) { return v; }
INLINE Floats spread(float number) { return Floats{} + number; }
template <typename A, typename B>
INLINE Floats maximum(A first, B second) {
  const Floats a = spread(first), b = spread(second);
  return (a > b) | (a != a) ? a : b;
}
INLINE Floats sign(Floats v) { return v > 0 ? spread(1) : v < 0 ? spread(-1) : spread(0); }
INLINE Floats absolute(Floats v) { return (Floats)((Words)v & 0x7fffffff); }

INLINE Floats stepped(Floats weight, Floats grad, Floats* state, const float* coefficients) { FORMULA }

INLINE int64_t elements_of(const Table& table) { return table.rows * table.dim; }
INLINE int64_t lines_of(const Table& table) { return (elements_of(table) + DIM - 1) / DIM; }

// `count` is short of DIM only on a table's last line.
INLINE Row load_line(const Element* from, int64_t count) {
  if (__builtin_expect(count >= DIM, 1)) return load(from);
  Element padded[DIM] = {};
  memcpy(padded, from, count * sizeof(Element));
  return load(padded);
}

INLINE void store_line(Element* to, const Row& line, int64_t count) {
  if (__builtin_expect(count >= DIM, 1)) return store(to, line);
  Element padded[DIM];
  store(padded, line);
  memcpy(to, padded, count * sizeof(Element));
}

// Gives the gradient of lines that are asked for in rising order.
struct Gradient {
  const Collected rows;
  const int64_t dim;
  int64_t next = 0, next_line = 0;  // the first row that does not end before the lines to come, and its first line

  Gradient(const Collected& collected, int64_t dim, int64_t line) : rows(collected), dim(dim) {
    for (int64_t end = rows.count; next < end;) {
      const int64_t middle = (next + end) / 2;
      if ((rows.ids[middle] + 1) * dim <= line * DIM) next = middle + 1;
      else end = middle;
    }
    next_line = first_line(next);
  }

  int64_t first_line(int64_t row) const { return row < rows.count ? rows.ids[row] * dim / DIM : INT64_MAX; }
  int64_t last_line(int64_t row) const { return ((rows.ids[row] + 1) * dim - 1) / DIM; }
  bool reaches(int64_t line) const { return line >= next_line; }

  Row take(int64_t line) {
    float grad[DIM] = {};
    for (; reaches(line); next_line = first_line(++next)) {
      const int64_t start = rows.ids[next] * dim - line * DIM, begin = max(start, 0), end = min(start + dim, DIM);
      const float* sums = rows.sums + next * dim - start;
      if (end - begin == DIM) memcpy(grad, sums, sizeof grad);
      else for (int64_t i = begin; i < end; ++i) grad[i] = sums[i];
      if (start + dim > DIM) break;
    }
    return load(grad);
  }
};

struct Line {
  const Table& table;
  const int64_t at, count;
  Row weights;
  Floats state[PIECES][STATE_ROOM];

  __attribute__((always_inline)) Line(const Table& table, int64_t line, const double* decay, const Element* packed = 0)
      : table(table), at(line * DIM), count(elements_of(table) - at), weights(load_line(table.weights + at, count)) {
    for (int s = 0; s < STATES; ++s) {
      const Row stored = load_line(packed ? packed + s * DIM : table.state[s] + at, count);
      EACH_PIECE(p) state[p][s] = decay ? stored.piece[p] * (float)decay[s] : stored.piece[p];
    }
  }

  __attribute__((always_inline)) void store_state() const {
    for (int s = 0; s < STATES; ++s) {
      Row row;
      EACH_PIECE(p) row.piece[p] = state[p][s];
      store_line(table.state[s] + at, row, count);
    }
  }

  __attribute__((always_inline)) void step(const Row& grad, const float* coefficients) {
    EACH_PIECE(p) weights.piece[p] = stepped(weights.piece[p], grad.piece[p], state[p], coefficients);
    store_line(table.weights + at, weights, count);
  }

  // Whether a step with no gradient, at the highest rate, could still change a weight. Later steps are smaller.
  __attribute__((always_inline)) bool moves(const float* coefficients, float headroom) const {
    Words moving = {};
    EACH_PIECE(p) {
      Floats copy[STATE_ROOM];
      for (int s = 0; s < STATES; ++s) copy[s] = state[p][s];
      const Floats move = stepped(Floats{}, Floats{}, copy, coefficients);
      moving |= ~(Words)(absolute(move) * headroom <= absolute(weights.piece[p]) * HALF_SPACING);
    }
    uint64_t words[LANES / 2], any = 0;
    memcpy(words, &moving, sizeof words);
    for (uint64_t word : words) any |= word;
    return any;
  }
};

struct Numbers {
  float coefficients[COEFFICIENTS], scale, penalty;
  const Element* penalised;  // the weights that `penalty` multiplies
};
