// Steps whole tables by a formula, a line of DIM elements at a time, with no gradient of a table's size.

constexpr int64_t TASK_LINES_WHEN_ALL_MOVE = 4096;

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
    const int64_t end = lines_of(tables[t]), size = rests(tables[t]) ? TASK_LINES : TASK_LINES_WHEN_ALL_MOVE;
#pragma omp for schedule(dynamic) nowait
    for (int64_t begin = 0; begin < end; begin += size) act(t, begin, min(begin + size, end));
  }
}

EXPORT int64_t sweep(const Table* tables, int64_t table_count, const Collected* collected, const float* coefficients,
                     const float* scale, const float* penalties, const Element* const* penalised, int64_t threads) {
  share_out(tables, table_count, threads, [&](int64_t t, int64_t begin, int64_t end) {
    const Table& table = tables[t];
    Numbers numbers = {{}, scale ? *scale : 1.0f, 0.0f, nullptr};
    if (penalties) numbers.penalty = penalties[table.index], numbers.penalised = penalised[table.index];
    memcpy(numbers.coefficients, coefficients + table.first_coefficient, sizeof numbers.coefficients);
    const auto step = rests(table) ? step_moving : step_all;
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
