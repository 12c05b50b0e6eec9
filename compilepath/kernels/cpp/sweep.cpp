// Steps whole tables by a formula, a line of DIM elements at a time, with no gradient of a table's size.
//
// A table with a `Clock` skips the lines that have come to rest, and writes a line's state only when it has a gradient.

// See kernels/clock.py.
struct Clock {
  double is_on, shrink, headroom, step_decays[MAX_STATES], steps, decay[][MAX_STATES];
};

// A row of `Targets.sweep_descriptor`.
struct Table {
  Element *weights, *state[MAX_STATES];
  int64_t rows, dim, first_coefficient, index, first_key;
  const Clock* clock;
  uint16_t* written;  // for each line, the step that last wrote its state
  uint64_t* moving;   // a bit for each line
};

constexpr int64_t TASK_LINES = 4096;
constexpr int LINES_IN_FLIGHT = 32;
constexpr int STEPS_BETWEEN_TRIES = 8;  // a try costs as much arithmetic as a step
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

  __attribute__((always_inline)) Line(const Table& table, int64_t line, const double* decay)
      : table(table), at(line * DIM), count(elements_of(table) - at), weights(load_line(table.weights + at, count)) {
    for (int s = 0; s < STATES; ++s) {
      const Row stored = load_line(table.state[s] + at, count);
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

static void step_all(const Table table, Gradient gradient, int64_t begin, int64_t end, const Numbers numbers) {
  for (int64_t index = begin; index < end; ++index) {
    Line line(table, index, nullptr);
    Row grad = gradient.reaches(index) ? gradient.take(index) : zeros();
    if (numbers.penalty != 0) {
      const Row penalised = load_line(numbers.penalised + line.at, line.count);
      EACH_PIECE(p) grad.piece[p] += penalised.piece[p] * numbers.penalty;
    }
    multiply(grad, numbers.scale);
    line.step(grad, numbers.coefficients);
    line.store_state();
  }
}

static void step_moving(const Table table, Gradient gradient, int64_t begin, int64_t end, const Numbers numbers) {
  for (int64_t row = gradient.next; gradient.first_line(row) < end; ++row)
    for (int64_t index = max(gradient.first_line(row), begin); index <= min(gradient.last_line(row), end - 1); ++index)
      table.moving[index / 64] |= 1ull << index % 64;

  const Clock& clock = *table.clock;
  const float shrink = clock.shrink, headroom = clock.headroom;
  const bool tries_to_rest = ((int64_t)clock.steps + begin / TASK_LINES) % STEPS_BETWEEN_TRIES == 0;
  uint16_t moving[TASK_LINES];
  int64_t count = 0;
  for (int64_t word = begin; word < end; word += 64)
    for (uint64_t bits = table.moving[word / 64]; bits; bits &= bits - 1)
      if (word + __builtin_ctzll(bits) < end) moving[count++] = word - begin + __builtin_ctzll(bits);

  const auto prefetch_line = [&](int64_t k) __attribute__((always_inline)) {
    const int64_t index = begin + moving[k];
    prefetch(table.weights + index * DIM);
    for (int s = 0; s < STATES; ++s) prefetch(table.state[s] + index * DIM);
    prefetch(table.written + index);
  };
  int64_t shrunk = begin;
  const auto shrink_up_to = [&](int64_t index) __attribute__((always_inline)) {
    for (; shrink != 1 && shrunk < index; ++shrunk) {
      const int64_t at = shrunk * DIM, left = elements_of(table) - at;
      Row weights = load_line(table.weights + at, left);
      multiply(weights, shrink);
      store_line(table.weights + at, weights, left);
    }
    shrunk = index + 1;
  };

  for (int64_t k = 0; k < min(LINES_IN_FLIGHT, count); ++k) prefetch_line(k);
  for (int64_t k = 0; k < count; ++k) {
    prefetch_line(min(k + LINES_IN_FLIGHT, count - 1));
    const int64_t index = begin + moving[k];
    shrink_up_to(index);
    Line line(table, index, clock.decay[table.written[index]]);
    if (gradient.reaches(index)) {
      Row grad = gradient.take(index);
      multiply(grad, numbers.scale);
      line.step(grad, numbers.coefficients);
      line.store_state();
      table.written[index] = clock.steps + 1;
    } else {
      const bool moves = !tries_to_rest || line.moves(numbers.coefficients, headroom);
      line.step(zeros(), numbers.coefficients);
      if (!moves) table.moving[index / 64] &= ~(1ull << index % 64);
    }
  }
  shrink_up_to(end);
}

// A moment that decays ends up subnormal, where Intel's CPUs take a hundred times as long. Zero serves as well.
struct WithoutSubnormals {
#ifdef __SSE__
  const unsigned before = __builtin_ia32_stmxcsr();
  WithoutSubnormals() { __builtin_ia32_ldmxcsr(before | 0x8040); }
  ~WithoutSubnormals() { __builtin_ia32_ldmxcsr(before); }
#endif
};

// Calls `act(table's position, first line, end)` for every part of every table.
template <typename Act>
static void share_out(const Table* tables, int64_t table_count, int64_t threads, const Act& act) {
  int64_t lines = 0;
  for (int64_t t = 0; t < table_count; ++t) lines += lines_of(tables[t]);
#pragma omp parallel num_threads(lines < PARALLEL_WORK ? 1 : threads)
  for (int64_t t = 0; t < table_count; ++t) {
    const WithoutSubnormals here;
    const int64_t end = lines_of(tables[t]);
#pragma omp for schedule(dynamic) nowait
    for (int64_t begin = 0; begin < end; begin += TASK_LINES) act(t, begin, min(begin + TASK_LINES, end));
  }
}

EXPORT int64_t sweep(const Table* tables, int64_t table_count, const Collected* collected, const float* coefficients,
                     const float* scale, const float* penalties, const Element* const* penalised, int64_t threads) {
  share_out(tables, table_count, threads, [&](int64_t t, int64_t begin, int64_t end) {
    const Table& table = tables[t];
    Numbers numbers = {{}, scale ? *scale : 1.0f, 0.0f, nullptr};
    if (penalties) numbers.penalty = penalties[table.index], numbers.penalised = penalised[table.index];
    memcpy(numbers.coefficients, coefficients + table.first_coefficient, sizeof numbers.coefficients);
    const auto step = table.clock && table.clock->is_on ? step_moving : step_all;
    step(table, Gradient(collected[t], table.dim, begin), begin, end, numbers);
  });
  return OK;
}

// Applies the decay that each line's state has missed.
EXPORT int64_t catch_up(const Table* tables, int64_t table_count, int64_t threads) {
  share_out(tables, table_count, threads, [&](int64_t t, int64_t begin, int64_t end) {
    const Table table = tables[t];
    for (int64_t index = begin; index < end; ++index) {
      const int64_t at = index * DIM, left = elements_of(table) - at;
      for (int s = 0; s < STATES; ++s) {
        Row state = load_line(table.state[s] + at, left);
        multiply(state, table.clock->decay[table.written[index]][s]);
        store_line(table.state[s] + at, state, left);
      }
    }
  });
  return OK;
}
